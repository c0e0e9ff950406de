"""Defines records, requests and results, which every part of batchgen uses."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

import msgspec

from batchgen.jsontext import JsonObject
from batchgen.secrets import redact

LENGTH_KEYS = ("max_completion_tokens", "max_tokens")
# A cut answer's `error_message` ends in one of these. An `ok` row has the first, or no message.
CUT_BY_CONTEXT = "The context, or the server's own limit, ended it before max_tokens did."
CUT_BY_LIMIT = "Raise max_tokens."
_MAX_MESSAGE_CHARS = 2000
# The kind of a record for `request.program`. Its body holds its fields, and not a request.
PROGRAM = "program"


class Status(StrEnum):
    OK = "ok"
    INVALID = "invalid"
    FAILED = "failed"


class ErrorCode(StrEnum):
    PARSE_ERROR = "parse_error"
    MISSING_FIELD = "missing_field"
    EMPTY_PROMPT = "empty_prompt"
    CONTEXT_LENGTH = "context_length"
    BAD_REQUEST = "bad_request"
    SERVER_ERROR = "server_error"
    RATE_LIMITED = "rate_limited"
    TIMEOUT = "timeout"
    ENGINE_CRASH = "engine_crash"
    BAD_OUTPUT = "bad_output"
    PROGRAM_ERROR = "program_error"

    @property
    def status(self) -> Status:
        return Status.INVALID if self in _INVALID else Status.FAILED


_INVALID = {
    ErrorCode.PARSE_ERROR,
    ErrorCode.MISSING_FIELD,
    ErrorCode.EMPTY_PROMPT,
    ErrorCode.CONTEXT_LENGTH,
    ErrorCode.BAD_REQUEST,
}


class InvalidRecord(Exception):
    """This record cannot be run as it is. The rest of the job goes on."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.BAD_REQUEST) -> None:
        super().__init__(message)
        self.code = code


@dataclass(slots=True)
class Request:
    """Holds an OpenAI request body, and the name of its kind."""

    kind: str  # a value of `request.task`
    body: JsonObject
    # If the context lacks room for `max_tokens`, the engine must refuse, not shorten the answer.
    needs_room: bool = False


class Record(msgspec.Struct, frozen=True, gc=False):
    """Holds one input record, rendered. It has either a request body or an error."""

    id: str
    source: str
    row: int
    input: str  # the kept fields, as JSON
    kind: str  # a value of `request.task`
    body: bytes
    error_code: str | None = None
    error_message: str | None = None
    # What a cascade's embedding model reads. If it is None, only the main model may answer.
    cheap_text: str | None = None

    @property
    def size(self) -> int:
        """Estimates its bytes in memory. One emoji makes every character of a text take four."""
        bytes_per_char = 1 if self.input.isascii() else 4
        size = len(self.body) + len(self.input) * bytes_per_char
        return size + len(self.cheap_text) if self.cheap_text else size


class Result(msgspec.Struct, gc=False):
    """Says what became of a record. With the record's own columns, it makes a result row."""

    status: str
    finished_at: int  # microseconds since 1970
    text: str | None = None
    texts: list[str | None] | None = None
    reasoning: str | None = None
    finish_reason: str | None = None
    embedding: Collection[float] | None = None  # as an array, it takes an eighth of a list's memory
    error_code: str | None = None
    error_message: str | None = None
    attempts: int = 0
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    deduplicated: bool = False
    prompt_truncated: bool = False
    model: str | None = None
    response: str | None = None
    score: float | None = None
    probabilities: list[JsonObject] | None = None  # each has a `label` and its `probability`

    @classmethod
    def error(cls, code: ErrorCode, message: str, attempts: int = 0) -> "Result":
        return cls(code.status, now_micros(), attempts=attempts).with_error(code, message)

    def with_error(self, code: ErrorCode, message: str) -> "Result":
        message = redact(message)[:_MAX_MESSAGE_CHARS]
        message = message.encode(errors="replace").decode()  # UTF-8 cannot hold a lone surrogate
        return msgspec.structs.replace(
            self, status=code.status.value, error_code=code.value, error_message=message
        )


def now_micros() -> int:
    return time.time_ns() // 1000


def max_tokens(body: JsonObject) -> int | None:
    for key in LENGTH_KEYS:
        limit = body.get(key)
        if isinstance(limit, int):
            return limit
    return None


def overlay(base: JsonObject, winning: JsonObject) -> JsonObject:
    """Merges request fields. The two names for the answer's length count as one field."""
    if any(key in winning for key in LENGTH_KEYS):
        base = {key: value for key, value in base.items() if key not in LENGTH_KEYS}
    return base | winning
