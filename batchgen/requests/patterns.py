"""Matches users' patterns in bounded time: an ordinary answer can take Python's `re` for ever."""

from functools import lru_cache

import regex
from pydantic_core import SchemaError, SchemaValidator, core_schema

MAX_S = 1.0


@lru_cache(maxsize=1024)
def problem_with(pattern: str) -> str | None:
    try:
        _linear(pattern) or regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        return str(error)
    return None


def search(pattern: str, text: str, timeout_s: float) -> bool:
    """Looks for it anywhere, as a schema's `pattern` does. Raises TimeoutError."""
    if linear := _linear(pattern):
        return linear.isinstance_python(text)
    return bool(regex.search(pattern, text, timeout=timeout_s))


def matches(pattern: str, text: str) -> bool:
    """Tells whether some grammar engine would let a model write it. Raises TimeoutError.

    To xgrammar a dot is any character, and `\\W` any but ASCII's letters. To others `\\w` is
    Unicode's.
    """
    if linear := _linear(rf"\A(?s:{pattern})\z"):
        is_match = linear.isinstance_python(text)
    else:
        is_match = bool(regex.fullmatch(pattern, text, regex.S, timeout=MAX_S))
    if is_match or text.isascii():
        return is_match
    try:
        return bool(regex.fullmatch(pattern, text, regex.S | regex.A, timeout=MAX_S))
    except (regex.error, ValueError):  # only Rust reads it, or it insists on Unicode
        return False


def may_start(pattern: str, text: str) -> bool:
    try:
        return bool(regex.fullmatch(pattern, text, regex.S, partial=True, timeout=MAX_S))
    except (regex.error, TimeoutError):
        return False


@lru_cache(maxsize=1024)
def _linear(pattern: str) -> SchemaValidator | None:
    """Rust's engine takes linear time, but has neither look-arounds nor back-references."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError:
        return None
