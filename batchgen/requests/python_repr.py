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
    """For text that is in neither form, raises the ValueError that says why it is not JSON."""
    try:
        return jsontext.parse(text)
    except ValueError as error:
        try:
            return jsontext.parse(_as_json(text.strip()))
        except (ValueError, SyntaxError):
            raise error from None


def _as_json(text: str) -> str:
    """`ast.literal_eval` will not do: it reads NumPy's `['a' 'b']` as `['ab']`."""
    tokens = []
    position = 0
    follows_value = False
    while position < len(text):
        match = _TOKEN.match(text, position)
        if not match:
            raise ValueError
        position = match.end()
        kind = match.lastgroup or ""
        if kind == "wrapping":  # NumPy's `array(` and `, dtype=object)`
            continue
        token = match[kind]
        starts_value = kind != "mark" or token in "[{"
        ends_value = kind != "mark" or token in "]}"
        if follows_value and starts_value:  # NumPy prints no commas
            tokens.append(",")
        follows_value = ends_value
        if kind == "text":
            token = jsontext.dumps(_unquoted(token))
        elif kind == "number":
            token = re.sub(r"\.(?!\d)", ".0", token)  # NumPy prints `1.`
        elif kind == "word":
            token = _WORDS[token]
        tokens.append(token)
    return "".join(tokens)


def _unquoted(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    with warnings.catch_warnings(action="ignore"):  # of an escape that Python does not know
        return str(jsontext.clean(ast.literal_eval(literal)))
