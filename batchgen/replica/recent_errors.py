"""Notices when many of a replica's tries fail or are turned away, so that progress can say why."""

from batchgen.secrets import redact

# The shares are over about this many of the latest tries.
_REMEMBERED = 64
_NOTABLE = 0.25
_MIN_TRIES = 4
_MAX_CHARS = 200


class RecentErrors:
    def __init__(self) -> None:
        self._tries = 0
        self._failed = self._turned_away = 0.0
        self._failure = self._overload = ""

    def count(self, failure: str | None = None, overload: str | None = None) -> None:
        self._tries += 1
        if failure or overload or self._failed or self._turned_away:
            weight = 1 / min(self._tries, _REMEMBERED)
            self._failed += (bool(failure) - self._failed) * weight
            self._turned_away += (bool(overload) - self._turned_away) * weight
            self._failure, self._overload = failure or self._failure, overload or self._overload

    def count_successes(self, count: int) -> None:
        if self._failed or self._turned_away:
            for _ in range(count):
                self.count()
        else:
            self._tries += count

    @property
    def is_throttled(self) -> bool:
        return self._tries >= _MIN_TRIES and self._turned_away >= _NOTABLE

    def describe(self, limit: int) -> str | None:
        """`limit` is how many requests the replica keeps in flight now."""
        if self._tries >= _MIN_TRIES and self._failed >= _NOTABLE:
            return f"{self._failed:.0%} of recent tries failed ({_short(self._failure)})"
        if self.is_throttled:
            return (
                f"the server turns away {self._turned_away:.0%} of tries, so a replica sends "
                f"{limit:,} at a time ({_short(self._overload)})"
            )
        return None


def _short(message: str) -> str:
    return redact(message).partition("\n")[0][:_MAX_CHARS]
