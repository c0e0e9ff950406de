"""Makes a batch's output file and error file from its job, as the `openai` export does."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.requests.base import usage_in
from batchgen.results import reading
from batchgen.service.documents import Batch, Counts, File, Problem
from batchgen.service.result_lines import answer_line, failure_line, unanswered_line
from batchgen.service.store import Store
from batchgen.service.validation import requests_in
from batchgen.service.vectors import Encoding, encoding_of
from batchgen.sources.streams import BLOCK_BYTES
from batchgen.state import journal
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.files import open_file

_COLUMNS = [
    "id",
    "source",
    "row",
    "status",
    "error_code",
    "error_message",
    "response",
    "embedding",
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "deduplicated",
]


def open_input(store: Store, batch: Batch) -> BinaryIO:
    size = batch.input_bytes or 0
    block_bytes = min(BLOCK_BYTES, size + 1)
    return open_file(store.storage, store.content_url(batch.input_file_id), size, block_bytes)


def lines_so_far(store: Store, batch: Batch, *, errors: bool) -> Iterator[bytes]:
    """Yields what a running batch's output file would hold now, or with `errors` its error file."""
    encodings = {} if errors else _encodings(store, batch)
    for rows in _finished_rows(store.job_output(batch.id)):
        if errors:
            chosen = [row for row in rows if row["status"] != "ok"]
        else:
            chosen = [row for row in rows if row["status"] == "ok"]
        yield b"".join(_line(row, encodings) for row in chosen)


def write_results(store: Store, batch: Batch, not_run: Problem) -> Counts:
    """Stores the two files. A request with no result gets the error `not_run`."""
    with store.scratch_file() as output_path, store.scratch_file() as error_path:
        with output_path.open("wb") as answers, error_path.open("wb") as errors:
            counts = _write_lines(store, batch, not_run, answers, errors)
        now = int(time.time())
        output_id, error_id = batch.result_ids
        _store_file(store, batch, output_id, f"{batch.id}_output.jsonl", output_path, now)
        _store_file(store, batch, error_id, f"{batch.id}_error.jsonl", error_path, now)
    return counts


def _write_lines(
    store: Store, batch: Batch, not_run: Problem, answers: BinaryIO, errors: BinaryIO
) -> Counts:
    counts = Counts()
    is_done = np.zeros(batch.total, bool)
    encodings = _encodings(store, batch)
    for rows in _finished_rows(store.job_output(batch.id)):
        for row in rows:
            is_done[row["row"]] = True
            file = answers if row["status"] == "ok" else errors
            file.write(_line(row, encodings))
            _count(counts, row)
    if not is_done.all():
        for row in _rows_not_run(store, batch, is_done, not_run):
            errors.write(unanswered_line(row))
            counts.failed += 1
            counts.not_run += 1
    return counts


def _store_file(store: Store, batch: Batch, id_: str, filename: str, path: Path, now: int) -> None:
    """An empty file is not stored."""
    size = path.stat().st_size
    if not size:
        if earlier := store.files.get(batch.team, id_):  # of a try that was killed
            store.delete_file(batch.team, earlier)
        return
    file = File(
        id=id_,
        bytes=size,
        created_at=now,
        filename=filename,
        purpose="batch_output",
        expires_at=now + batch.output_lasts_s if batch.output_lasts_s else None,
        batch=batch.id,
    )
    store.add_file(batch.team, file, path)


def _finished_rows(output: Output) -> Iterator[list[JsonObject]]:
    """Yields the rows in the parts, and then those that are only in the journal."""
    ledger = Ledger(output)
    if ledger.parts:
        for rows in reading.in_input_order(output, ledger, _COLUMNS):
            yield rows.to_pylist()
    if ledger.pending:
        for name in journal.tasks_in(output):
            if name in ledger.pending:
                yield journal.rows_in(output, ledger.pending[name]).select(_COLUMNS).to_pylist()


def _rows_not_run(
    store: Store, batch: Batch, is_done: np.ndarray, cause: Problem
) -> Iterator[JsonObject]:
    error = {"status": "failed", "error_code": cause.code, "error_message": cause.message}
    source = store.content_url(batch.input_file_id)
    for row, (_, request) in enumerate(requests_in(open_input(store, batch))):
        if not is_done[row]:
            yield error | {"id": request["custom_id"], "source": source, "row": row}


def _encodings(store: Store, batch: Batch) -> dict[int, Encoding]:
    """Returns them by row, for the requests that want their vectors as base64."""
    if batch.endpoint != "/v1/embeddings":
        return {}
    encodings = {}
    for row, (_, request) in enumerate(requests_in(open_input(store, batch))):
        if encoding := encoding_of(request["body"]):
            encodings[row] = encoding
    return encodings


def _line(row: JsonObject, encodings: dict[int, Encoding]) -> bytes:
    if row["status"] == "ok":
        return answer_line(row, encodings.get(row["row"]))
    return failure_line(row)


def _count(counts: Counts, row: JsonObject) -> None:
    if row["status"] == "ok":
        counts.completed += 1
    else:
        counts.failed += 1
    if not row["deduplicated"]:
        counts.input_tokens += row["prompt_tokens"] or 0
        counts.cached_tokens += row["cached_tokens"] or 0
        counts.output_tokens += row["completion_tokens"] or 0
        counts.reasoning_tokens += _reasoning_tokens(row["response"])


def _reasoning_tokens(response: str | None) -> int:
    """A chat and a response report them under different names."""
    usage = usage_in(jsontext.parse(response or "{}"))
    details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    tokens = details.get("reasoning_tokens") if isinstance(details, dict) else None
    return tokens if isinstance(tokens, int) else 0
