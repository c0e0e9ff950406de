"""Reads and writes JSON that keeps users' values as they wrote them: `1.10` stays `1.10`."""

import json
import re
from typing import Any

import msgspec

JsonObject = dict[str, Any]

MAX_DEPTH = 100
_AS_JSON = (list, dict, bool)
_SURROGATE = re.compile("[\ud800-\udfff]")


class WrittenFloat(float):
    """This number prints as it was written."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


class Padded(JsonObject):
    """Holds an Arrow struct, which has a null for each key that only other rows have."""


def _encode_other(value: object) -> object:
    if isinstance(value, bytes):  # msgspec writes plain bytes as base64, but no subclass
        return bytes(value)
    if isinstance(value, WrittenFloat):
        return msgspec.Raw(value.text.encode())
    return str(value)


_strict = msgspec.json.Decoder(float_hook=WrittenFloat)
# Also takes what Python and pandas write: NaN (as null), lone surrogates and raw tabs.
lenient = json.JSONDecoder(parse_float=WrittenFloat, parse_constant=lambda _: None, strict=False)
encode = msgspec.json.Encoder(enc_hook=_encode_other).encode


def dumps(value: object) -> str:
    return encode(value).decode()


def parse(text: str) -> Any:
    """Raises ValueError, with the cause, for text that is not JSON or is nested too deeply."""
    try:
        try:
            value = _strict.decode(text)
        except msgspec.DecodeError:
            return clean(lenient.decode(text))
    except RecursionError:
        raise _too_deep() from None
    # Counting brackets is far faster than walking the value, and rules out most texts.
    may_be_too_deep = text.count("[") + text.count("{") > MAX_DEPTH
    return clean(value) if may_be_too_deep else value


def clean(value: Any, depth: int = 0) -> Any:
    """Replaces lone surrogates, which UTF-8 cannot hold. Raises ValueError for deep nesting."""
    if depth > MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [clean(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {clean(key): clean(item, depth + 1) for key, item in value.items()}
    return value


def as_text(value: object) -> str:
    """Returns a field as a prompt or an id shows it. Lists, objects and booleans are JSON."""
    if isinstance(value, _AS_JSON):
        return msgspec.json.format(dumps(value), indent=0)
    return str(value)


def _too_deep() -> ValueError:
    return ValueError(f"nested more than {MAX_DEPTH} levels deep")
