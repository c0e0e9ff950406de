"""Notices when many of a replica's tries fail or are turned away, so that progress can say why."""

from batchgen.secrets import redact

# The shares are running means over about this many of the latest tries.
_REMEMBERED_TRIES = 64
_NOTABLE_SHARE = 0.25
_MIN_TRIES = 4
_MAX_CHARS = 200


class RecentErrors:
    def __init__(self) -> None:
        self._tries = 0
        self._failed_share = 0.0
        self._overloaded_share = 0.0
        self._latest_failure = ""
        self._latest_overload = ""

    def count(self, failure: str | None = None, overload: str | None = None) -> None:
        """Counts one try, with the message of its failure or its overload if it had one."""
        self._tries += 1
        if not (failure or overload or self._failed_share or self._overloaded_share):
            return
        weight = 1 / min(self._tries, _REMEMBERED_TRIES)
        failed = 1.0 if failure else 0.0
        overloaded = 1.0 if overload else 0.0
        self._failed_share += (failed - self._failed_share) * weight
        self._overloaded_share += (overloaded - self._overloaded_share) * weight
        if failure:
            self._latest_failure = failure
        if overload:
            self._latest_overload = overload

    def count_successes(self, count: int) -> None:
        if self._failed_share or self._overloaded_share:
            for _ in range(count):
                self.count()
        else:
            self._tries += count

    @property
    def is_throttled(self) -> bool:
        return self._tries >= _MIN_TRIES and self._overloaded_share >= _NOTABLE_SHARE

    def describe(self, max_in_flight: int) -> str | None:
        if self._tries >= _MIN_TRIES and self._failed_share >= _NOTABLE_SHARE:
            message = _short(self._latest_failure)
            return f"{self._failed_share:.0%} of recent tries failed ({message})"
        if self.is_throttled:
            return (
                f"the server turns away {self._overloaded_share:.0%} of tries, so a replica sends "
                f"{max_in_flight:,} at a time ({_short(self._latest_overload)})"
            )
        return None


def _short(message: str) -> str:
    first_line, _, _ = redact(message).partition("\n")
    return first_line[:_MAX_CHARS]
