"""Lets an expression, which has no way to write a time, compare one with ISO 8601 text."""

import operator
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any


def parse_time(text: str) -> datetime:
    """A time with no zone is in UTC, and a date is its midnight. Raises ValueError."""
    found = datetime.fromisoformat(text.strip())
    return found if found.tzinfo else found.replace(tzinfo=UTC)


def _comparing(holds: Callable[[float, float], bool]) -> Callable[[datetime, Any], Any]:
    def compare(self: datetime, other: Any) -> Any:
        other = parse_time(other) if isinstance(other, str) else other
        if not isinstance(other, datetime):
            return NotImplemented
        return holds(self.timestamp(), other.timestamp())

    return compare


class Moment(datetime):
    __lt__, __le__ = _comparing(operator.lt), _comparing(operator.le)
    __gt__, __ge__ = _comparing(operator.gt), _comparing(operator.ge)
    __eq__, __ne__ = _comparing(operator.eq), _comparing(operator.ne)
    __hash__ = datetime.__hash__

    @classmethod
    def of(cls, time: datetime) -> "Moment":
        return cls.combine(time.date(), time.timetz())
