"""Matches users' patterns in bounded time: Python's `re` can hang on an ordinary answer."""

from functools import lru_cache

import regex
from pydantic_core import SchemaError, SchemaValidator, core_schema

MAX_S = 1.0


@lru_cache(maxsize=1024)
def problem_with(pattern: str) -> str | None:
    """Returns why neither engine can compile the pattern, or None if one can."""
    try:
        if not _linear(pattern):
            regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        return str(error)
    return None


def search(pattern: str, text: str, timeout_s: float) -> bool:
    """Looks for a match anywhere in the text, as a schema's `pattern` does. Raises TimeoutError."""
    if linear := _linear(pattern):
        return linear.isinstance_python(text)
    return bool(regex.search(pattern, text, timeout=timeout_s))


def matches(pattern: str, text: str) -> bool:
    """Tells whether some grammar engine would let a model write the text. Raises TimeoutError.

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
    """Tells whether a match can begin with the text."""
    try:
        return bool(regex.fullmatch(pattern, text, regex.S, partial=True, timeout=MAX_S))
    except (regex.error, TimeoutError):
        return False


@lru_cache(maxsize=1024)
def _linear(pattern: str) -> SchemaValidator | None:
    """Compiles for Rust's engine, which takes linear time.

    Returns None for a pattern that it cannot take, such as one with a look-around.
    """
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError:
        return None
