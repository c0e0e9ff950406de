"""Turns what a template works out into text. Nothing of Python's own is ever printed."""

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
    width = len(indent[:1]) if isinstance(indent, str) else indent or 0
    text = msgspec.json.format(jsontext.dumps(_as_data(value, sort_keys)), indent=width)
    if isinstance(indent, str):
        text = re.sub(r"(?m)^ +", lambda found: indent * len(found[0]), text)
    if separators:
        marks = dict(zip(",:", separators, strict=True))
        text = _STRING_OR_SEPARATOR.sub(lambda found: marks.get(found[0][0], found[0]), text)
    if ensure_ascii:
        text = re.sub(r"[^\x00-\x7e]+", lambda found: json.dumps(found[0])[1:-1], text)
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
        str(value)  # an absent field is callable too, and says so here
        raise InvalidRecord("The template printed a function. Call it, with `()`.")
    return value
