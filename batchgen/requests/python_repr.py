"""Reads a list or an object that was saved as Python prints it, as pandas does in a CSV cell."""

import ast
import json
import re
from typing import Any

from batchgen import jsontext

# A table that came from Parquet holds NumPy's arrays, which print without some commas.
# Strings are matched too, so that nothing inside one is changed.
_NUMPY = re.compile(
    r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
    r"|(?P<gap>\}(?=\s+\{))|(?P<array>\barray(?=\()|,\s*+dtype=\w+)|(?P<nan>\bnan\b)"
)
_AS_PYTHON = {"gap": "},", "array": "", "nan": "None"}


def parse(text: str) -> Any:
    """Takes JSON too. Raises ValueError for any other text, and runs none of it."""
    try:
        return jsontext.parse(text)
    except ValueError as error:
        source = _NUMPY.sub(lambda found: _AS_PYTHON.get(found.lastgroup or "", found[0]), text)
        try:
            return jsontext.parse(json.dumps(ast.literal_eval(source.strip())))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise error from None
