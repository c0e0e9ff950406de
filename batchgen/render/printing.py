"""Turns a template's values into text. Lists and objects print as JSON, never as Python's."""

import json
import re
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import msgspec

from batchgen import jsontext
from batchgen.records import ErrorCode, InvalidRecord
from batchgen.render.cells import Cell

_LISTS = (list, tuple, range, Iterator, ItemsView, KeysView, ValuesView)
_STRING_OR_SEPARATOR = re.compile(r'"(?:[^"\\]++|\\.)*+"|,(?: |(?=\n))|: ')


def printed(value: Any) -> str:
    if isinstance(value, str):
        return str(value)
    if value is None:
        raise InvalidRecord("The template printed a null.", ErrorCode.MISSING_FIELD)
    return jsontext.as_text(_as_data(value))


def to_json(
    value: Any,
    indent: int | str | None = None,
    *,
    ensure_ascii: bool = False,
    sort_keys: bool = False,
    separators: tuple[str, str] | None = None,
) -> str:
    """Takes the arguments of `json.dumps`, which itself would print `1.10` as `1.1`."""
    if isinstance(value, Cell) and value.value is not None:
        value = value.value
    compact = jsontext.dumps(_as_data(value, sort_keys))
    if isinstance(indent, str):
        # msgspec indents only with spaces, so use one for each level, and then replace it.
        text = msgspec.json.format(compact, indent=1 if indent else 0)
        text = re.sub(r"(?m)^ +", lambda spaces: indent * len(spaces[0]), text)
    else:
        text = msgspec.json.format(compact, indent=indent or 0)
    if separators:
        replacements = dict(zip(",:", separators, strict=True))

        def replace_separator(match: re.Match[str]) -> str:
            token = match[0]  # a string is matched only so that it is passed over
            return replacements.get(token[0], token)

        text = _STRING_OR_SEPARATOR.sub(replace_separator, text)
    if ensure_ascii:
        text = re.sub(r"[^\x00-\x7e]+", lambda match: json.dumps(match[0]).strip('"'), text)
    return text


def _as_data(value: Any, sort_keys: bool = False) -> Any:
    if isinstance(value, dict):
        keys = sorted(value) if sort_keys else value
        return {_as_data(key): _as_data(value[key], sort_keys) for key in keys}
    if isinstance(value, _LISTS):
        return [_as_data(item, sort_keys) for item in value]
    if isinstance(value, Cell):
        return str(value)
    if callable(value):
        str(value)  # an absent field is callable too, and raises MissingField here
        raise InvalidRecord("The template printed a function. Call it, with `()`.")
    return value
