"""Defines the service's stored documents. They are a stored format: only add, with defaults."""

import re
import time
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


class Counts(Struct):
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0  # known only once the batch has ended

    def is_ahead_of(self, other: "Counts") -> bool:
        """Tells whether one count of requests is higher, and neither is lower."""
        if self.completed < other.completed or self.failed < other.failed:
            return False
        return self.completed + self.failed > other.completed + other.failed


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

    def as_json(self) -> JsonObject:
        counts = self.counts
        output_file_id, error_file_id = self.result_ids
        times = {f"{status}_at": self.reached.get(status) for status in _TIMED_STATUSES}
        problems = {"object": "list", "data": msgspec.to_builtins(self.problems)}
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
            "request_counts": {
                "total": self.total,
                "completed": counts.completed,
                "failed": counts.failed,
            },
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


class Refusal(Exception):
    """Becomes an error response."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
