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


class Verdict(NamedTuple):
    requests: int
    model: str | None
    problems: list[Problem]


class _Bad(Exception):
    """Has a problem's code, its message and its param."""


def requests_in(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Yields each line that is not blank with its number, parsed or as a `_Bad`."""
    number = 0
    while line := file.readline(MAX_RECORD_BYTES + 1):
        number += 1
        if len(line) > MAX_RECORD_BYTES:
            while line and not line.endswith(b"\n"):
                line = file.readline(BLOCK_BYTES)
            limit = f"The line is over the limit of {MAX_RECORD_BYTES >> 20} MiB."
            yield number, _Bad("line_too_long", limit, None)
            continue
        value = _Bad("invalid_json_line", "The line is not a JSON object in UTF-8.", None)
        with suppress(ValueError):
            if not (text := line.decode().strip(BLANK)):
                continue
            # A reader could take a carriage return for the end of a line.
            if "\r" not in text and isinstance(parsed := jsontext.parse(text), dict):
                value = parsed  # type: ignore[assignment]
        yield number, value


def validate(
    file: BinaryIO, endpoint: str, models: Mapping[str, Job], is_wanted: Callable[[], bool]
) -> Verdict:
    """Stops early once it is no longer wanted, or has found many problems."""
    count, first, problems = 0, None, list[Problem]()
    with scratch_database() as database:
        database.execute("CREATE TABLE ids (id PRIMARY KEY) WITHOUT ROWID")
        for count, (line, request) in enumerate(requests_in(file), 1):
            try:
                if isinstance(request, _Bad):
                    raise request
                _note_id(database, request.get("custom_id"))
                model = _model_of(request, endpoint, models)
                if models[first := first or model] is not models[model]:
                    message = f"A batch is for one model, and an earlier line has `{first}`."
                    raise _Bad("mismatched_model", message, "body.model")
            except _Bad as bad:
                problems.append(Problem(*bad.args[:3], line))  # type: ignore[call-arg]
            if len(problems) == MAX_PROBLEMS or (count % 1024 == 0 and not is_wanted()):
                break
    if not count:
        problems.append(Problem("empty_file", "The file has no requests.", "file_id"))
    return Verdict(count, first, problems)


def _note_id(database: sqlite3.Connection, id_: Any) -> None:
    if id_ in (None, ""):
        raise _missing("custom_id")
    if not isinstance(id_, str):
        raise _Bad("invalid_type", "`custom_id` must be a string.", "custom_id")
    if not database.execute("INSERT OR IGNORE INTO ids VALUES (?)", (id_.encode(),)).rowcount:
        raise _Bad("duplicate_custom_id", "An earlier line has this custom_id.", "custom_id")


def _model_of(request: dict[str, Any], endpoint: str, models: Mapping[str, Job]) -> str:
    for key in ("method", "url", "body"):
        if request.get(key) is None:
            raise _missing(key)
    if str(request["method"]).upper() != "POST":
        raise _Bad("invalid_method", "`method` must be POST.", "method")
    if request["url"] != endpoint:
        raise _Bad("invalid_url", f"`url` must be the batch's endpoint, {endpoint}.", "url")
    if not isinstance(body := request["body"], dict):
        raise _Bad("invalid_type", "`body` must be an object.", "body")
    for key in ("model", ENDPOINTS[endpoint]):
        if body.get(key) is None:
            raise _missing(f"body.{key}")
    if not isinstance(model := body["model"], str) or model not in models:
        message = (
            f"The model `{str(model)[:100]}` is not served. GET /v1/models lists those that are."
        )
        raise _Bad("model_not_found", message, "body.model")
    if body.get("stream"):
        raise _Bad("streaming_unsupported", "A batch cannot stream.", "body.stream")
    return model


def _missing(key: str) -> _Bad:
    return _Bad("missing_required_parameter", f"`{key}` is missing.", key)
