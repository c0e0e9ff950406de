"""Lets an expression, which has no way to write a time, compare one with ISO 8601 text."""

import operator
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any


def parse_time(text: str) -> datetime:
    """A time with no zone is in UTC, and a date is its midnight. Raises ValueError."""
    time = datetime.fromisoformat(text.strip())
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _comparison(compare: Callable[[float, float], bool]) -> Callable[[datetime, Any], Any]:
    def method(self: datetime, other: Any) -> Any:
        if isinstance(other, str):
            other = parse_time(other)
        if not isinstance(other, datetime):
            return NotImplemented
        return compare(self.timestamp(), other.timestamp())

    return method


class ComparableTime(datetime):
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)
    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __hash__ = datetime.__hash__

    @classmethod
    def of(cls, time: datetime) -> "ComparableTime":
        return cls.combine(time.date(), time.timetz())
