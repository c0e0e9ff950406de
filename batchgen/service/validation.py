"""Checks every line of a batch's input, with no model and in bounded memory."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from batchgen import jsontext
from batchgen.results.scratch import scratch_database
from batchgen.service.documents import Problem
from batchgen.sources.streams import BLOCK_BYTES, MAX_RECORD_BYTES
from batchgen.sources.text_files import BLANK
from batchgen.spec.job import Job

# Each endpoint, and what its body must have besides a model.
ENDPOINTS = {
    "/v1/chat/completions": "messages",
    "/v1/completions": "prompt",
    "/v1/embeddings": "input",
    "/v1/responses": "input",
}
MAX_PROBLEMS = 1000
_REQUESTS_BETWEEN_CHECKS = 1024  # of whether the validation is still wanted
_MAX_QUOTED_CHARS = 100


class ValidationResult(NamedTuple):
    requests: int
    model: str | None
    problems: list[Problem]


class _BadLine(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.param = param


def requests_in(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Yields each line that is not blank with its number, parsed or as a `_BadLine`."""
    number = 0
    while line := file.readline(MAX_RECORD_BYTES + 1):
        number += 1
        if len(line) > MAX_RECORD_BYTES:
            while line and not line.endswith(b"\n"):  # skips the rest of it
                line = file.readline(BLOCK_BYTES)
            message = f"The line is over the limit of {MAX_RECORD_BYTES >> 20} MiB."
            yield number, _BadLine("line_too_long", message)
            continue
        request = None
        with suppress(ValueError):
            text = line.decode().strip(BLANK)
            if not text:
                continue
            if "\r" not in text:  # a reader could take a carriage return for the end of a line
                request = jsontext.parse(text)
        if isinstance(request, dict):
            yield number, request
        else:
            yield number, _BadLine("invalid_json_line", "The line is not a JSON object in UTF-8.")


def validate(
    file: BinaryIO, endpoint: str, models: Mapping[str, Job], is_wanted: Callable[[], bool]
) -> ValidationResult:
    """Stops early once it is no longer wanted, or has found `MAX_PROBLEMS` problems."""
    count = 0
    first_model = None
    problems: list[Problem] = []
    with scratch_database() as database:
        database.execute("CREATE TABLE ids (id PRIMARY KEY) WITHOUT ROWID")
        for line, request in requests_in(file):
            count += 1
            try:
                if isinstance(request, _BadLine):
                    raise request
                _note_id(database, request.get("custom_id"))
                model = _model_of(request, endpoint, models)
                first_model = first_model or model
                if models[model] is not models[first_model]:  # one model may have several names
                    message = f"A batch is for one model, and an earlier line has `{first_model}`."
                    raise _BadLine("mismatched_model", message, "body.model")
            except _BadLine as error:
                problems.append(Problem(error.code, error.message, error.param, line))
            if len(problems) == MAX_PROBLEMS:
                break
            if count % _REQUESTS_BETWEEN_CHECKS == 0 and not is_wanted():
                break
    if not count:
        problems.append(Problem("empty_file", "The file has no requests.", "file_id"))
    return ValidationResult(count, first_model, problems)


def _note_id(database: sqlite3.Connection, id_: Any) -> None:
    if id_ in (None, ""):
        raise _missing("custom_id")
    if not isinstance(id_, str):
        raise _BadLine("invalid_type", "`custom_id` must be a string.", "custom_id")
    inserted = database.execute("INSERT OR IGNORE INTO ids VALUES (?)", (id_.encode(),)).rowcount
    if not inserted:
        raise _BadLine("duplicate_custom_id", "An earlier line has this custom_id.", "custom_id")


def _model_of(request: dict[str, Any], endpoint: str, models: Mapping[str, Job]) -> str:
    """Checks all of the request but its `custom_id`, and returns its model's name."""
    for key in ("method", "url", "body"):
        if request.get(key) is None:
            raise _missing(key)
    if str(request["method"]).upper() != "POST":
        raise _BadLine("invalid_method", "`method` must be POST.", "method")
    if request["url"] != endpoint:
        raise _BadLine("invalid_url", f"`url` must be the batch's endpoint, {endpoint}.", "url")
    body = request["body"]
    if not isinstance(body, dict):
        raise _BadLine("invalid_type", "`body` must be an object.", "body")
    for key in ("model", ENDPOINTS[endpoint]):
        if body.get(key) is None:
            raise _missing(f"body.{key}")
    model = body["model"]
    if not isinstance(model, str) or model not in models:
        quoted = str(model)[:_MAX_QUOTED_CHARS]
        message = f"The model `{quoted}` is not served. GET /v1/models lists those that are."
        raise _BadLine("model_not_found", message, "body.model")
    if body.get("stream"):
        raise _BadLine("streaming_unsupported", "A batch cannot stream.", "body.stream")
    return model


def _missing(key: str) -> _BadLine:
    return _BadLine("missing_required_parameter", f"`{key}` is missing.", key)
