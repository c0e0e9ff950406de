"""Bounds the time that checking one answer against a schema may take.

A pattern, or a schema that refers to itself, can take exponential time on an ordinary answer.
"""

import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import jsonschema
import regex
from jsonschema import _keywords, _legacy_keywords, _utils
from pydantic_core import SchemaError, SchemaValidator, core_schema

MOST_S = 1.0

_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))


def bounded(kind: Any) -> Any:
    """Returns a validator class that gives up at the deadline."""

    def timed(check: Callable[..., Any]) -> Callable[..., Any]:
        def keyword(*arguments: Any) -> Any:
            _seconds_left()
            return check(*arguments)

        return keyword

    keywords = {
        name: timed(check) for name, check in kind.VALIDATORS.items() if "ref" in name.lower()
    }
    return jsonschema.validators.extend(kind, keywords)  # type: ignore[no-untyped-call]


def first_error(errors: Iterator[Any]) -> Any:
    """Raises TimeoutError if finding it takes too long."""
    token = _deadline.set(time.thread_time() + MOST_S)
    try:
        return next(errors, None)
    finally:
        _deadline.reset(token)


def _seconds_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _search(pattern: str, text: str) -> object:
    if linear := _linear(pattern):
        return linear.isinstance_python(text)
    return regex.search(pattern, text, timeout=min(MOST_S, _seconds_left()))


@lru_cache(maxsize=1024)
def _linear(pattern: str) -> SchemaValidator | None:
    """Rust's engine takes linear time, but has neither look-arounds nor back-references."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError:
        return None


# Four of jsonschema's keywords match patterns, and none lets its caller choose the engine.
for _module in (_keywords, _legacy_keywords, _utils):
    _module.re = SimpleNamespace(search=_search)  # type: ignore[attr-defined]
