"""Defines the service's stored documents. They are a stored format: only add, with defaults."""

import re
import time
from collections import Counter
from secrets import token_hex
from typing import Literal, get_args

import msgspec
from msgspec import Struct

from batchgen.jsontext import JsonObject

# After its prefix, an id has a time in microseconds and a random number, in 14 hex digits each.
FILE_ID = re.compile(r"file-[0-9a-f]{28}")
BATCH_ID = re.compile(r"batch_[0-9a-f]{28}")
_TIME_DIGITS = 14

Ending = Literal["completed", "failed", "expired", "cancelled"]
Unended = Literal["validating", "in_progress", "finalizing", "cancelling"]
Status = Unended | Ending
# A client sees when a batch reached each of these, as in `completed_at`.
_TIMED_STATUSES = (
    "in_progress",
    "finalizing",
    "completed",
    "failed",
    "expired",
    "cancelling",
    "cancelled",
)


def new_id(prefix: str) -> str:
    """Ids sort in the order in which they were made."""
    microseconds = time.time_ns() // 1000
    return f"{prefix}{microseconds:0{_TIME_DIGITS}x}{token_hex(7)}"


class File(Struct, frozen=True):
    id: str
    bytes: int
    created_at: int
    filename: str
    purpose: str
    expires_at: int | None = None
    batch: str | None = None  # whose results it holds

    @property
    def has_expired(self) -> bool:
        if not self.expires_at:
            return False
        return self.expires_at <= time.time()

    def as_json(self) -> JsonObject:
        shown = msgspec.structs.asdict(self) | {"object": "file", "status": "processed"}
        del shown["batch"]
        return shown


class Problem(Struct, frozen=True):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


# What a request that never ran is told, if its batch was stopped. It has not failed.
NOT_RUN_BY_ENDING: dict[Status, Problem] = {
    "cancelled": Problem("batch_cancelled", "The batch was cancelled before this request ran."),
    "expired": Problem("batch_expired", "The batch expired before this request ran."),
}


class Counts(Struct):
    completed: int = 0
    failed: int = 0  # the lines of the error file
    not_run: int = 0  # of those, the requests that were still open when the batch ended
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0  # known only once the batch has ended

    def is_ahead_of(self, other: "Counts") -> bool:
        """Tells whether one count of requests is higher, and neither is lower."""
        if self.completed < other.completed or self.failed < other.failed:
            return False
        return self.completed + self.failed > other.completed + other.failed


class Cost(Struct, frozen=True):
    amount: float = 0  # in the currency of the model file's prices
    gpu_hours: float = 0


class Batch(Struct):
    id: str
    team: str
    endpoint: str
    input_file_id: str
    created_at: int
    expires_at: int
    input_bytes: int | None  # None if there was no such file
    metadata: dict[str, str] | None = None
    output_lasts_s: int | None = None
    status: Status = "validating"
    reached: dict[str, int] = {}  # the time of each status
    model: str | None = None
    total: int = 0
    counts: Counts = msgspec.field(default_factory=Counts)
    problems: list[Problem] = []
    cost: Cost | None = None  # known only once the batch has ended

    @property
    def has_ended(self) -> bool:
        return self.status in get_args(Ending)

    @property
    def created_at_us(self) -> int:
        """Returns the time in its id, which orders the batches that were made in one second."""
        return int(self.id.removeprefix("batch_")[:_TIME_DIGITS], 16)

    @property
    def result_ids(self) -> tuple[str, str]:
        """Returns the ids of its output file and its error file, whether or not they exist."""
        digits = self.id.removeprefix("batch_")[:-1]
        return f"file-{digits}0", f"file-{digits}1"

    def reach(self, status: Status) -> None:
        self.status = status
        self.reached.setdefault(status, int(time.time()))

    def as_json(self, waiting_for: Problem | None = None) -> JsonObject:
        counts = self.counts
        output_file_id, error_file_id = self.result_ids
        times = {f"{status}_at": self.reached.get(status) for status in _TIMED_STATUSES}
        problems = {"object": "list", "data": msgspec.to_builtins(self.problems)}
        wait = None
        if waiting_for:
            wait = {"code": waiting_for.code, "message": waiting_for.message}
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "input_file_id": self.input_file_id,
            "completion_window": "24h",
            "status": self.status,
            "model": self.model,
            "metadata": self.metadata,
            "output_file_id": output_file_id if counts.completed else None,
            "error_file_id": error_file_id if counts.failed else None,
            "errors": problems if self.problems else None,
            "waiting_for": wait,
            "request_counts": self._request_counts(),
            "usage": {
                "input_tokens": counts.input_tokens,
                "input_tokens_details": {"cached_tokens": counts.cached_tokens},
                "output_tokens": counts.output_tokens,
                "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
                "total_tokens": counts.input_tokens + counts.output_tokens,
            },
            "created_at": self.created_at,
            "expires_at": self.expires_at,
            **times,
        }

    def _request_counts(self) -> dict[str, int]:
        """OpenAI's clients expect an error file exactly when `failed` is above zero.

        So `failed` counts all that file's lines, and another key says how many did not fail.
        """
        counts = self.counts
        shown = {"total": self.total, "completed": counts.completed, "failed": counts.failed}
        if self.status in NOT_RUN_BY_ENDING and counts.not_run:
            shown[self.status] = counts.not_run
        return shown


class Figures(Struct, frozen=True):
    """Sums up a team's ended batches on one model."""

    team: str
    model: str
    batches: dict[str, int] = {}  # by status
    requests: dict[str, int] = {}  # by outcome
    tokens: dict[str, int] = {}  # by kind
    cost: float = 0
    gpu_hours: float = 0

    def __add__(self, other: "Figures") -> "Figures":
        return Figures(
            team=self.team,
            model=self.model,
            batches=dict(Counter(self.batches) + Counter(other.batches)),
            requests=dict(Counter(self.requests) + Counter(other.requests)),
            tokens=dict(Counter(self.tokens) + Counter(other.tokens)),
            cost=self.cost + other.cost,
            gpu_hours=self.gpu_hours + other.gpu_hours,
        )


class StoredTotals(Struct, frozen=True):
    figures: list[Figures]
    counted: set[str]  # the batches that the figures include, of those that may still be open


class Refusal(Exception):
    """Becomes an error response."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
