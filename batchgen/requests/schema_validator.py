"""Adapts `jsonschema` to answers: its time is bounded, and its numbers are decimal.

A pattern, or a schema that refers to itself, can take exponential time on an ordinary answer.
`jsonschema-rs` has no deadline, and runs out of memory as it explains such a schema's error.
"""

import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import jsonschema
from jsonschema import _keywords, _legacy_keywords, _utils

from batchgen.requests import patterns

_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))

SCHEMA_FORMATS = jsonschema.FormatChecker(formats=())


@SCHEMA_FORMATS.checks("regex")
def _is_valid_pattern(pattern: object) -> bool:
    """A schema's own patterns are judged by the engines that will match them."""
    return not (isinstance(pattern, str) and patterns.problem_with(pattern))


def adapted(draft: Any) -> Any:
    """Returns a validator class that gives up at the deadline."""

    def timed(check: Callable[..., Any]) -> Callable[..., Any]:
        def keyword(*arguments: Any) -> Any:
            _seconds_left()  # raises TimeoutError if there are none
            return check(*arguments)

        return keyword

    # A schema refers to itself through `$ref` and its like, so the clock is checked there.
    keywords = {
        name: timed(check) for name, check in draft.VALIDATORS.items() if "ref" in name.lower()
    }
    keywords["multipleOf"] = _multiple_of
    return jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def first_error(errors: Iterator[Any]) -> Any:
    """Returns the first of the errors, or None. Raises TimeoutError if that takes too long."""
    token = _deadline.set(time.thread_time() + patterns.MAX_S)
    try:
        return next(errors, None)
    finally:
        _deadline.reset(token)


def _multiple_of(validator: Any, divisor: float, value: Any, _: Any) -> Iterator[Exception]:
    """As binary floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {divisor}")


def _seconds_left() -> float:
    left = _deadline.get() - time.thread_time()
    if left <= 0:
        raise TimeoutError
    return left


def _search(pattern: str, text: str) -> bool:
    return patterns.search(pattern, text, min(patterns.MAX_S, _seconds_left()))


# Four of jsonschema's keywords match patterns, and none lets its caller choose the engine.
for _module in (_keywords, _legacy_keywords, _utils):
    _module.re = SimpleNamespace(search=_search)  # type: ignore[attr-defined]
