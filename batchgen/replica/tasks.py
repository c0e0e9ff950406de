"""Takes a task from its stored records to its part. Nothing here is asynchronous."""

import itertools
import operator
from collections.abc import Callable, Collection, KeysView, Sequence
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from batchgen import jsontext
from batchgen.errors import StorageError
from batchgen.records import PROGRAM, ErrorCode, Result, Status, overlay
from batchgen.replica import side_passes
from batchgen.replica.kept_replies import KeptReplies
from batchgen.requests.kinds import KINDS
from batchgen.state import bitmaps, dropping, media_versions, parts, replies, tables, upgrade
from batchgen.state.documents import Round, Scope, Selection, TaskRef
from batchgen.state.journal import Calls, Journal, Notes
from batchgen.state.media_versions import Files, TaskFiles
from batchgen.state.output import Output
from batchgen.state.tally import PartInfo, Tally

ANY_RETRY = Selection(truncated=True, invalid=True)
_RECORD_COLUMNS = ["id", "source", "row", "input"]
_CONTENT_COLUMNS = ["id", "input", "body", "error_message"]
# The Python objects around one request and its result take about this much.
_BYTES_PER_RESULT = 800
_BYTES_PER_FLOAT = 4

_position = operator.attrgetter("position")


class PendingRequest(msgspec.Struct, eq=False):
    """Holds one request that has no result yet. Each record makes one, so it must be cheap."""

    task: "OpenTask"
    position: int  # of its record in the task
    kind: str
    body: bytes
    duplicates: Sequence[int] = ()  # the positions of the records that will share its result
    prepared_body: bytes | None = None  # with its files in it
    attempts: int = 0
    blame: int = 0  # grows with each engine death in which it was the only suspect
    is_on_trial: bool = False
    sent_at: float = 0.0
    paced_tokens: int = 0  # that were set aside for it, under `tokens_per_minute`
    refusals: int = 0  # by an overloaded server
    first_refused_at: float = 0.0
    prompt_truncated: bool = False
    direct: bool = False  # its latest answer came by vLLM's direct path
    on_result: Callable[[Result], None] | None = None  # only a program's request has this


class JournalEntry(NamedTuple):
    results: dict[int, Result]  # by position
    notes: Notes
    calls: Calls
    files: TaskFiles


class OpenTask:
    """Holds a task that has no part yet, or whose `old_part` is to be retried."""

    def __init__(
        self, output: Output, ref: TaskRef, scope: Scope, old_part: PartInfo | None
    ) -> None:
        self._output = output
        self.ref = ref
        self._scope = scope
        self._old_part = old_part
        retry = scope.round if old_part else None
        self.round = retry.number if retry else 0

        self._journal = Journal(output, ref.name, self.round)
        self._results, self.notes = self._journal.replay()
        self._calls = self._journal.calls  # what each unfinished record's program has been told
        self.replies = KeptReplies(output, ref.name)
        self._files = self._journal.files
        self._unsaved_results: dict[int, Result] = {}
        self._unsaved_calls: Calls = {}
        self._unsaved_files: TaskFiles = {}
        self._saved_notes = self.notes

        self._records = upgrade.task_records(read_records(output, ref))
        self._wanted = dropping.kept(self._records, scope, ref.snapshot)  # a flag for each record
        if side_pass := scope.side_pass:
            self._wanted = side_passes.wanted(side_pass, ref)
            self._records = side_passes.records_for(side_pass, self._records)
        self._retry_params: jsontext.JsonObject = {}
        if old_part and retry:
            self._retry_params = retry.selection.params
            self._old_rows, self._old_part = _current_rows(output, ref, scope, old_part)
            self._wanted = _records_in_round(self._records, self._old_rows, retry, ref)
            if pc.any(pc.equal(self._records["kind"], PROGRAM)).as_py():
                self.replies.load_for(retry, set(pc.indices_nonzero(self._wanted).to_pylist()))
        self._require_bodies()
        self._keep_replies(self._results.keys())

        # `start` sets these.
        self._positions: list[int] = []  # of the wanted records
        self.requests: list[PendingRequest] = []
        self.left = 0  # how many of them have no result yet
        self._has_duplicates = False

    def start(self) -> None:
        """Makes the requests. Until then the task is kept as Arrow, which takes far less memory."""
        self._positions = pc.indices_nonzero(self._wanted).to_numpy().tolist()
        self._note_invalid_records()
        self.requests = self._pending_requests()
        self.left = len(self.requests)
        self._records = self._records.select(_RECORD_COLUMNS)

    @property
    def size(self) -> int:
        """Estimates the bytes that it takes in memory."""
        table_bytes: int = self._records.nbytes
        if self._old_part:
            table_bytes += self._old_rows.nbytes
        body_bytes = sum([len(pending.body) for pending in self.requests])
        return table_bytes + body_bytes + self.replies.size + size_of(self._results.values())

    @property
    def results(self) -> list[Result]:
        results = self._results
        return [results[position] for position in self._positions if position in results]

    def finish(self, requests: list[PendingRequest], results: list[Result]) -> list[Result]:
        """Returns a result for each of their records, with those of their duplicates."""
        finished = dict(zip(map(_position, requests), results, strict=True))
        if self._has_duplicates:
            for pending, result in zip(requests, results, strict=True):
                copy = msgspec.structs.replace(result, deduplicated=True)
                finished.update(dict.fromkeys(pending.duplicates, copy))
        self._results.update(finished)
        self._unsaved_results.update(finished)
        if self._calls:
            self._keep_replies(finished.keys())
        self.left -= len(requests)
        return list(finished.values())

    def calls_of(self, position: int) -> dict[str, str]:
        """Returns what a record's program has been told so far. `note_call` adds to it."""
        saved = self._calls.get(position, {})
        self._calls[position] = self.replies.of_earlier_rounds(position) | saved
        return self._calls[position]

    def note_call(self, position: int, key: str, value: str) -> None:
        self._calls[position][key] = value
        self._unsaved_calls.setdefault(position, {})[key] = value

    def note_files(self, pending: PendingRequest, files: Files) -> None:
        for position in (pending.position, *pending.duplicates):
            self._files[position] = self._files.get(position, {}) | files
            self._unsaved_files[position] = self._files[position]

    def take_unsaved(self) -> JournalEntry | None:
        """Returns the next entry for `save`, or None if there is nothing new."""
        has_new_notes = self.notes != self._saved_notes
        if not (self._unsaved_results or self._unsaved_calls or has_new_notes):
            return None
        entry = JournalEntry(
            self._unsaved_results, self.notes, self._unsaved_calls, self._unsaved_files
        )
        self._unsaved_results = {}
        self._unsaved_calls = {}
        self._unsaved_files = {}
        self._saved_notes = self.notes
        return entry

    def save(self, entry: JournalEntry) -> None:
        self._journal.append(entry.results, entry.notes, entry.calls, entry.files)
        pa.default_memory_pool().release_unused()

    def publish(self) -> PartInfo:
        if self._files:
            media_versions.store(self._output, self.ref.name, self.round, self._files)
        if new_replies := self.replies.of_this_round():
            replies.store(self._output, self.ref.name, self.round, new_replies)
        rows = self._rows()
        discarded = None
        if self._old_part:
            rows, discarded = _merged(self._old_rows, rows)
        info = parts.publish(
            self._output, self.ref.name, rows, self._scope, self.round, self._old_part, discarded
        )
        if info.round >= self.round:
            self._journal.sweep()
        # The allocator would keep a task's worth of memory for each thread that has published.
        pa.default_memory_pool().release_unused()
        return info

    def close(self) -> None:
        """Requests point back at their task, which would leave it to the garbage collector."""
        self.requests = []

    def _keep_replies(self, finished: KeysView[int]) -> None:
        for position in finished & self._calls.keys():
            calls = self._calls.pop(position)
            # A request's key names an image by its path, where another may lie by the next round.
            if position not in self._files:
                self.replies.add(position, calls)

    def _require_bodies(self) -> None:
        lacks_body = pc.and_(self._wanted, self._records["body"].is_null())
        if pc.any(lacks_body).as_py():
            raise StorageError(
                f"{self._output.part_url(self.ref.name)} cannot be made again: `batchgen clean` "
                "removed its requests. Restore it, or choose a new output.path."
            )

    def _rows(self) -> pa.Table:
        rows = tables.results_table(self.results)
        records = self._records.filter(self._wanted)
        for name in _RECORD_COLUMNS:
            rows = rows.append_column(name, records[name])
        rounds = pa.repeat(pa.scalar(self.round, pa.int32()), rows.num_rows)
        rows = rows.append_column("round", rounds)
        return rows.select(tables.RESULT_SCHEMA.names)

    def _pending_requests(self) -> list[PendingRequest]:
        """Returns the requests of the wanted records that have no result yet."""
        positions = [position for position in self._positions if position not in self._results]
        unfinished = self._records.select(["unit", "kind", "body"])
        if len(positions) < unfinished.num_rows:
            unfinished = unfinished.take(pa.array(positions, pa.int32()))
        kinds = unfinished["kind"].to_numpy().tolist()  # much quicker than to_pylist
        bodies = unfinished["body"].to_numpy().tolist()
        if params := self._retry_params:
            decoded = map(msgspec.json.decode, bodies)
            bodies = [jsontext.encode(overlay(body, params)) for body in decoded]
        requests = list(map(PendingRequest, itertools.repeat(self), positions, kinds, bodies))
        if self.notes.blame:
            for pending in requests:
                pending.blame = self.notes.blame.get(pending.position, 0)

        # Duplicates lie side by side, and have the same number in `unit`.
        units = unfinished["unit"]
        self._has_duplicates = pc.count_distinct(units).as_py() < len(requests)
        if self._has_duplicates:
            return _without_duplicates(requests, units.to_pylist(), has_retry_params=bool(params))
        return requests

    def _note_invalid_records(self) -> None:
        """A record that could not be rendered has its result already."""
        is_invalid = pc.and_(self._wanted, self._records["error_code"].is_valid())
        invalid = self._records.filter(is_invalid)
        codes = invalid["error_code"].to_pylist()
        messages = invalid["error_message"].to_pylist()
        positions = pc.indices_nonzero(is_invalid).to_pylist()
        for position, code, message in zip(positions, codes, messages, strict=True):
            self._results.setdefault(position, Result.error(ErrorCode(code), message))


def _without_duplicates(
    requests: list[PendingRequest], units: list[int], *, has_retry_params: bool
) -> list[PendingRequest]:
    """Keeps the first request of each unit, which then stands for the others.

    If a retry's parameters have made their answers random, each is sent after all.
    """
    kept: list[PendingRequest] = []
    with_units = zip(units, requests, strict=True)
    for _, unit in itertools.groupby(with_units, key=operator.itemgetter(0)):
        first, *duplicates = [pending for _, pending in unit]
        kept.append(first)
        if has_retry_params and not _is_deterministic(first):
            kept += duplicates
        else:
            first.duplicates = [pending.position for pending in duplicates]
    return kept


def _is_deterministic(pending: PendingRequest) -> bool:
    if pending.kind == PROGRAM:
        return False
    return KINDS[pending.kind].is_deterministic(msgspec.json.decode(pending.body))


def open_task(output: Output, ref: TaskRef, scope: Scope) -> OpenTask | PartInfo:
    """Returns the task, or its part if someone has already done it."""
    entry = output.storage.stat(output.part_url(ref.name))
    info = parts.read_info(output, entry) if entry else None
    if info and not scope.reopens(ref.name, info.round):
        return info
    return OpenTask(output, ref, scope, info)


def drop_stale_rows(output: Output, ref: TaskRef, scope: Scope, info: PartInfo) -> PartInfo:
    """Rewrites a part without the rows that have been taken out of the job."""
    while info.snapshot < scope.snapshot:
        rows, info = _current_rows(output, ref, scope, info)
        info = parts.publish(output, ref.name, rows, scope, info.round, info)
    return info


def keep_only_retryable(output: Output, ref: TaskRef) -> int:
    """Blanks the records that no retry can run, and returns the size of what is left.

    They keep their places, because a journal knows a record by its position.
    """
    records = read_records(output, ref)
    is_retryable = _records_selected(records, parts.read_rows(output, ref.name), ANY_RETRY)
    # `take` makes a null of a null position. Merely masking a value would leave its bytes there.
    positions = pa.array(range(records.num_rows), pa.int64())
    kept_positions = pc.if_else(is_retryable, positions, None)
    for name in _CONTENT_COLUMNS:
        records = tables.with_columns(records, {name: records[name].take(kept_positions)})
    if "cheap_text" in records.column_names:  # a retry asks only the main model
        records = records.drop_columns("cheap_text")
    data = tables.to_bytes(records)
    output.storage.put(output.task_url(ref), data)
    return len(data)


def size_of(results: Collection[Result]) -> int:
    """Estimates their bytes in memory. A text is there twice: by itself, and in the response."""
    chars = sum([len(result.response) for result in results if result.response])
    floats = sum([len(result.embedding) for result in results if result.embedding is not None])
    return _BYTES_PER_RESULT * len(results) + 2 * chars + _BYTES_PER_FLOAT * floats


def read_records(output: Output, ref: TaskRef) -> pa.Table:
    data = output.storage.read(output.task_url(ref))
    if data is None:
        raise StorageError(f"{output.task_url(ref)} is missing. Choose a new output.path.")
    return tables.from_bytes(data)


def _current_rows(
    output: Output, ref: TaskRef, scope: Scope, info: PartInfo
) -> tuple[pa.Table, PartInfo]:
    """Returns a part's rows less those that the job has dropped, and an info that notes them."""
    rows = parts.read_rows(output, ref.name).cast(tables.RESULT_SCHEMA)
    is_kept = dropping.kept(rows, scope, ref.snapshot)
    return rows.filter(is_kept), dropping.with_removed_rows(info, is_kept)


def _records_in_round(records: pa.Table, rows: pa.Table, retry: Round, ref: TaskRef) -> pa.Array:
    if not retry.selection.where:
        return _records_selected(records, rows, retry.selection)
    was_chosen = bitmaps.flags_of(retry.positions[ref.name], ref.records)
    return pc.and_(pa.array(was_chosen), _records_of_rows(records, rows))  # a sync may drop some


def _records_selected(records: pa.Table, rows: pa.Table, selection: Selection) -> pa.Array:
    """Returns a flag for each record: whether a retry with that selection runs it again."""
    is_selected = parts.is_status(rows, Status.FAILED)
    if selection.truncated:
        is_selected = pc.or_(is_selected, parts.is_truncated(rows))
    if selection.invalid:
        is_selected = pc.or_(is_selected, parts.is_refused(rows))
    return _records_of_rows(records, rows.filter(is_selected))


def _records_of_rows(records: pa.Table, rows: pa.Table) -> pa.Array:
    """Returns a flag for each record: whether one of the rows is its own."""
    keys = set(parts.keys_of(rows))
    return pa.array([key in keys for key in parts.keys_of(records)], pa.bool_())


def _merged(old: pa.Table, new: pa.Table) -> tuple[pa.Table, Tally]:
    """New rows replace old ones, but no error replaces an answer. It also counts those errors."""
    old_answers = old.filter(parts.is_status(old, Status.OK))
    answered_keys = set(parts.keys_of(old_answers))
    keys_and_statuses = zip(parts.keys_of(new), new["status"].to_pylist(), strict=True)
    is_taken = [
        status == Status.OK or key not in answered_keys for key, status in keys_and_statuses
    ]
    taken_flags = pa.array(is_taken, pa.bool_())
    discarded = parts.tally_of(new.filter(pc.invert(taken_flags)))
    new = new.filter(taken_flags)

    replaced_keys = set(parts.keys_of(new))
    stays = [key not in replaced_keys for key in parts.keys_of(old)]
    old = old.filter(pa.array(stays, pa.bool_()))
    return pa.concat_tables([old, new]), discarded
