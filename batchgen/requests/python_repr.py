"""Reads a list or an object that a table holds as text: JSON, or as pandas and NumPy print it."""

import ast
import re
import warnings
from typing import Any

from batchgen import jsontext

_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<text>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
      | (?P<number>-?(?:\d++\.?\d*+(?:[eE][-+]?\d++)?))(?![\w.-])
      | (?P<word>True|False|None|nan)\b
      | (?P<wrapping>array\(|(?:,\s*+dtype=[\w'<]++)?\))
      | (?P<mark>[][{}:,])
    )""",
    re.VERBOSE,
)
_WORDS = {"True": "true", "False": "false", "None": "null", "nan": "null"}


def parse(text: str) -> Any:
    """Raises ValueError, with the cause that it is not JSON, for text that is neither."""
    try:
        return jsontext.parse(text)
    except ValueError as error:
        try:
            return jsontext.parse(_as_json(text.strip()))
        except (ValueError, SyntaxError):
            raise error from None


def _as_json(text: str) -> str:
    """`ast.literal_eval` will not do: it reads NumPy's `['a' 'b']` as `['ab']`."""
    written, at, follows_value = [], 0, False
    while at < len(text):
        if not (found := _TOKEN.match(text, at)):
            raise ValueError
        at, kind = found.end(), found.lastgroup or ""
        if kind == "wrapping":
            continue
        token = found[kind]
        if follows_value and (kind != "mark" or token in "[{"):
            written.append(",")
        follows_value = kind != "mark" or token in "]}"
        if kind == "text":
            token = jsontext.dumps(_unquoted(token))
        elif kind == "number":
            token = re.sub(r"\.(?!\d)", ".0", token)
        written.append(_WORDS.get(token, token))
    return "".join(written)


def _unquoted(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    with warnings.catch_warnings(action="ignore"):  # of an escape that Python does not know
        return str(jsontext.clean(ast.literal_eval(literal)))
