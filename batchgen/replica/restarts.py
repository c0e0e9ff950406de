"""Counts the restarts of an engine that a job has been through, and decides when it gives up."""

from batchgen.engines.base import EngineDied
from batchgen.errors import BatchgenError, Failure

# Enough to search the largest batch for a few poison records, with no answer in between.
MAX_RESTARTS_WITHOUT_ANSWER = 20
MAX_FAILED_STARTS = 3
_MAX_FAILED_FIRST_STARTS = 2


class EngineUnusable(Exception):
    """This replica's engine does not start, or keeps dying. Other replicas' may well work."""

    def __init__(self, cause: Exception) -> None:
        self.failure = Failure.of(cause)


class Restarts:
    def __init__(self) -> None:
        self.count = 0
        self.has_started = False  # an engine has answered the job's warm-up
        self._failed_starts = 0  # in a row
        self._restarts_without_answer = 0

    def note_start(self) -> None:
        self.has_started = True
        self._failed_starts = 0

    def note_answer(self) -> None:
        self._restarts_without_answer = 0

    def note_death(self, death: EngineDied, *, while_starting: bool) -> None:
        """Raises EngineUnusable if another restart is not worth trying."""
        if while_starting:
            self._failed_starts += 1
        allowed = MAX_FAILED_STARTS if self.has_started else _MAX_FAILED_FIRST_STARTS
        if self._failed_starts >= allowed:
            raise EngineUnusable(BatchgenError(f"The engine does not start. {death}"))
        if self._restarts_without_answer >= MAX_RESTARTS_WITHOUT_ANSWER:
            deaths = self._restarts_without_answer + 1
            message = f"The engine died {deaths} times with no record answered in between. {death}"
            raise EngineUnusable(BatchgenError(message))
        self.count += 1
        self._restarts_without_answer += 1
