"""Makes a batch's output file and error file from its job, as the `openai` export does."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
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

_COLUMNS = ["id", "source", "row", "status", "error_code", "error_message", "response", "embedding"]
_COLUMNS += ["prompt_tokens", "completion_tokens", "cached_tokens", "deduplicated"]


def open_input(store: Store, batch: Batch) -> BinaryIO:
    url, size = store.content_url(batch.input_file_id), batch.input_bytes or 0
    return open_file(store.storage, url, size, min(BLOCK_BYTES, size + 1))


def lines_so_far(store: Store, batch: Batch, *, errors: bool) -> Iterator[bytes]:
    encodings = {} if errors else _encodings(store, batch)
    for rows in _finished(store.job_output(batch.id)):
        chosen = (row for row in rows if (row["status"] != "ok") == errors)
        yield b"".join(_line(row, encodings) for row in chosen)


def write_results(store: Store, batch: Batch, unrun: Problem) -> Counts:
    """Stores the two files. A request with no result gets the error `unrun`."""
    counts = Counts()
    is_done = np.zeros(batch.total, bool)
    encodings = _encodings(store, batch)
    with ExitStack() as stack:
        paths = [stack.enter_context(store.scratch_file()) for _ in range(2)]
        with paths[0].open("wb") as answers, paths[1].open("wb") as errors:
            for row in (row for rows in _finished(store.job_output(batch.id)) for row in rows):
                is_done[row["row"]] = True
                lines = answers if row["status"] == "ok" else errors
                lines.write(_line(row, encodings))
                _count(counts, row)
            for row in () if is_done.all() else _unrun(store, batch, is_done, unrun):
                errors.write(unanswered_line(row))
                counts.failed += 1
        now = int(time.time())
        expiry = batch.output_lasts_s and now + batch.output_lasts_s
        for id_, path, name in zip(batch.result_ids, paths, ("output", "error"), strict=True):
            if size := path.stat().st_size:
                title = f"{batch.id}_{name}.jsonl"
                file = File(id_, size, now, title, "batch_output", expiry, batch.id)
                store.add_file(batch.team, file, path)
            elif earlier := store.files.get(batch.team, id_):  # of a try that was killed
                store.delete_file(batch.team, earlier)
    return counts


def _finished(output: Output) -> Iterator[list[JsonObject]]:
    """Yields the rows in the parts, and then those that are only in the journal."""
    ledger = Ledger(output)
    for rows in reading.in_input_order(output, ledger, _COLUMNS) if ledger.parts else ():
        yield rows.to_pylist()
    for name in journal.tasks_in(output) if ledger.pending else ():
        if name in ledger.pending:
            yield journal.rows_in(output, ledger.pending[name]).select(_COLUMNS).to_pylist()


def _unrun(store: Store, batch: Batch, is_done: np.ndarray, why: Problem) -> Iterator[JsonObject]:
    error = {"status": "failed", "error_code": why.code, "error_message": why.message}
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
    counts.completed += row["status"] == "ok"
    counts.failed += row["status"] != "ok"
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
