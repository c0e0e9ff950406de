"""Takes a task from its stored records to its part. Nothing here is asynchronous."""

import itertools
import operator
from collections.abc import Callable, Collection, Sequence

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from batchgen import jsontext
from batchgen.errors import StorageError
from batchgen.records import PROGRAM, ErrorCode, Result, Status, overlay
from batchgen.requests.kinds import KINDS
from batchgen.state import dropping, media_versions, parts, tables, upgrade
from batchgen.state.documents import Scope, Selection, TaskRef
from batchgen.state.journal import Calls, Journal, Notes
from batchgen.state.media_versions import Files, TaskFiles
from batchgen.state.output import Output
from batchgen.state.tally import PartInfo

ANY_RETRY = Selection(truncated=True, invalid=True)
_RECORD_COLUMNS = ["id", "source", "row", "input"]
_CONTENT_COLUMNS = ["id", "input", "body", "error_message"]
# The Python objects around one request and its result take about this much.
_BYTES_PER_RESULT = 800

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
    blame: int = 0  # for engine deaths that it was alone with
    is_on_trial: bool = False
    sent_at: float = 0.0
    paced_tokens: int = 0  # that were set aside for it, under `tokens_per_minute`
    refusals: int = 0
    first_refused_at: float = 0.0
    prompt_truncated: bool = False
    direct: bool = False  # its latest answer came by vLLM's direct path
    answered: Callable[[Result], None] | None = None  # takes the result of a program's request


class OpenTask:
    def __init__(self, output: Output, ref: TaskRef, scope: Scope, old: PartInfo | None) -> None:
        self._output, self._scope, self._old = output, scope, old
        self.ref = ref
        self.round = scope.round.number if old and scope.round else 0
        self._journal = Journal(output, ref.name, self.round)
        self._results, self.notes = self._journal.replay()
        self._unsaved: dict[int, Result] = {}
        self.calls = self._journal.calls  # what each unfinished record's program has been told
        self._unsaved_calls: Calls = {}
        self._files = self._journal.files
        self._unsaved_files: TaskFiles = {}
        self._saved_notes = self.notes
        records = upgrade.task_records(_read_records(output, ref))
        wanted = dropping.kept(records, scope, ref.snapshot)
        self._params: jsontext.JsonObject = {}
        if old and scope.round:
            self._params = scope.round.selection.params
            self._old_rows, self._old = _current_rows(output, ref, scope, old)
            wanted = _records_selected(records, self._old_rows, scope.round.selection)
        if pc.any(pc.and_(wanted, records["body"].is_null())).as_py():
            raise StorageError(
                f"{output.part_url(ref.name)} cannot be made again: `batchgen clean` removed its "
                "requests. Restore it, or choose a new output.path."
            )
        self._records, self._wanted = records, wanted
        self._positions: list[int] = []
        self.requests: list[PendingRequest] = []
        self.left = 0
        self._has_duplicates = False

    def start(self) -> None:
        """Makes the requests. Until then the task is kept as Arrow, which takes far less memory."""
        self._positions = pc.indices_nonzero(self._wanted).to_numpy().tolist()
        self.requests = self._pending_requests(self._records, self._params)
        self.left = len(self.requests)
        self._records = self._records.select(_RECORD_COLUMNS)

    @property
    def size(self) -> int:
        """Estimates the bytes that it takes in memory."""
        stored: int = self._records.nbytes + (self._old_rows.nbytes if self._old else 0)
        bodies = sum([len(pending.body) for pending in self.requests])
        return stored + bodies + size_of(self._results.values())

    @property
    def results(self) -> list[Result]:
        return [self._results[at] for at in self._positions if at in self._results]

    def finish(self, requests: list[PendingRequest], results: list[Result]) -> list[Result]:
        """Returns a result for each record that they stand for."""
        finished = dict(zip(map(_position, requests), results, strict=True))
        if self._has_duplicates:
            for pending, result in zip(requests, results, strict=True):
                copy = msgspec.structs.replace(result, deduplicated=True)
                finished.update(dict.fromkeys(pending.duplicates, copy))
        self._results.update(finished)
        self._unsaved.update(finished)
        if self.calls:
            for position in finished:
                self.calls.pop(position, None)
                self._unsaved_calls.pop(position, None)
        self.left -= len(requests)
        return list(finished.values())

    def note_call(self, position: int, key: str, value: str) -> None:
        self.calls[position][key] = self._unsaved_calls.setdefault(position, {})[key] = value

    def note_files(self, pending: PendingRequest, files: Files) -> None:
        for position in (pending.position, *pending.duplicates):
            self._files[position] = self._files.get(position, {}) | files
            self._unsaved_files[position] = self._files[position]

    def take_unsaved(self) -> tuple[dict[int, Result], Notes, Calls, TaskFiles] | None:
        """Returns what the next journal entry should hold, if one is due."""
        if not (self._unsaved or self._unsaved_calls) and self.notes == self._saved_notes:
            return None
        unsaved, self._unsaved, self._saved_notes = self._unsaved, {}, self.notes
        calls, self._unsaved_calls = self._unsaved_calls, {}
        files, self._unsaved_files = self._unsaved_files, {}
        return unsaved, self.notes, calls, files

    def save(
        self, results: dict[int, Result], notes: Notes, calls: Calls, files: TaskFiles
    ) -> None:
        self._journal.append(results, notes, calls, files)
        pa.default_memory_pool().release_unused()

    def publish(self) -> PartInfo:
        if self._files:
            media_versions.store(self._output, self.ref.name, self.round, self._files)
        info = parts.publish(
            self._output, self.ref.name, self._rows(), self._scope, self.round, self._old
        )
        if info.round >= self.round:
            self._journal.sweep()
        # The allocator would keep a task's worth of memory for each thread that has published.
        pa.default_memory_pool().release_unused()
        return info

    def close(self) -> None:
        """Requests point back at their task, which would keep it in memory until a full sweep."""
        self.requests = []

    def _rows(self) -> pa.Table:
        rows = tables.results_table(self.results)
        records = self._records.filter(self._wanted)
        for name in _RECORD_COLUMNS:
            rows = rows.append_column(name, records[name])
        rounds = pa.repeat(pa.scalar(self.round, pa.int32()), rows.num_rows)
        rows = rows.append_column("round", rounds)
        rows = rows.select(tables.RESULT_SCHEMA.names)
        return _merged(self._old_rows, rows) if self._old else rows

    def _pending_requests(
        self, records: pa.Table, params: jsontext.JsonObject
    ) -> list[PendingRequest]:
        self._note_invalid(records)
        positions = [at for at in self._positions if at not in self._results]
        left = records.select(["unit", "kind", "body"])
        if len(positions) < records.num_rows:
            left = left.take(pa.array(positions, pa.int32()))
        kinds = left["kind"].to_numpy().tolist()  # much quicker than to_pylist
        bodies = left["body"].to_numpy().tolist()
        if params:
            bodies = [jsontext.encode(overlay(msgspec.json.decode(one), params)) for one in bodies]
        requests = list(map(PendingRequest, itertools.repeat(self), positions, kinds, bodies))
        if self.notes.blame:
            for pending in requests:
                pending.blame = self.notes.blame.get(pending.position, 0)
        self._has_duplicates = pc.count_distinct(left["unit"]).as_py() < len(requests)
        if self._has_duplicates:
            return _without_duplicates(requests, left["unit"].to_pylist(), is_changed=bool(params))
        return requests

    def _note_invalid(self, records: pa.Table) -> None:
        """A record that could not be rendered has its result already."""
        is_invalid = pc.and_(self._wanted, records["error_code"].is_valid())
        invalid = records.filter(is_invalid)
        codes = invalid["error_code"].to_pylist()
        messages = invalid["error_message"].to_pylist()
        positions = pc.indices_nonzero(is_invalid).to_pylist()
        for at, code, message in zip(positions, codes, messages, strict=True):
            self._results.setdefault(at, Result.error(ErrorCode(code), message))


def _without_duplicates(
    requests: list[PendingRequest], units: list[int], *, is_changed: bool
) -> list[PendingRequest]:
    """Equal requests share a unit. A retry's parameters may have made each of them a draw."""
    kept: list[PendingRequest] = []
    for _, pairs in itertools.groupby(zip(units, requests, strict=True), operator.itemgetter(0)):
        first, *others = (pending for _, pending in pairs)
        kept.append(first)
        if is_changed and not _is_deterministic(first):
            kept += others
        else:
            first.duplicates = [pending.position for pending in others]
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
    """Rewrite a part without the rows that have been taken out of the job."""
    while info.snapshot < scope.snapshot:
        rows, info = _current_rows(output, ref, scope, info)
        info = parts.publish(output, ref.name, rows, scope, info.round, info)
    return info


def keep_only_retryable(output: Output, ref: TaskRef) -> int:
    """Blanks the records that no retry can run, and returns the size of what is left.

    They keep their places, because a journal knows a record by its position.
    """
    records = _read_records(output, ref)
    kept = _records_selected(records, parts.read_rows(output, ref.name), ANY_RETRY)
    # `take` copies, where a mere null would leave the bytes behind it in the file.
    places = pc.if_else(kept, pa.array(range(records.num_rows), pa.int64()), None)
    for name in _CONTENT_COLUMNS:
        at = records.schema.get_field_index(name)
        records = records.set_column(at, name, records[name].take(places))
    output.storage.put(output.task_url(ref), data := tables.to_bytes(records))
    return len(data)


def size_of(results: Collection[Result]) -> int:
    """An answer's texts are held twice: in their columns, and in the response."""
    texts = sum([len(result.response) for result in results if result.response])
    numbers = sum([len(result.embedding) for result in results if result.embedding is not None])
    return _BYTES_PER_RESULT * len(results) + 2 * texts + 4 * numbers


def _read_records(output: Output, ref: TaskRef) -> pa.Table:
    if (data := output.storage.read(output.task_url(ref))) is None:
        raise StorageError(f"{output.task_url(ref)} is missing. Choose a new output.path.")
    return tables.from_bytes(data)


def _current_rows(
    output: Output, ref: TaskRef, scope: Scope, info: PartInfo
) -> tuple[pa.Table, PartInfo]:
    rows = parts.read_rows(output, ref.name).cast(tables.RESULT_SCHEMA)
    flags = dropping.kept(rows, scope, ref.snapshot)
    return rows.filter(flags), dropping.noting_removed(info, flags)


def _records_selected(records: pa.Table, rows: pa.Table, selection: Selection) -> pa.Array:
    chosen = set(parts.keys_of(rows.filter(_selected(rows, selection))))
    return pa.array([key in chosen for key in parts.keys_of(records)], pa.bool_())


def _selected(rows: pa.Table, selection: Selection) -> pa.ChunkedArray:
    chosen = parts.is_status(rows, Status.FAILED)
    if selection.truncated:
        chosen = pc.or_(chosen, parts.is_truncated(rows))
    return pc.or_(chosen, parts.is_refused(rows)) if selection.invalid else chosen


def _merged(old: pa.Table, new: pa.Table) -> pa.Table:
    """New rows replace old ones, except that an error never replaces an answer."""
    answered = set(parts.keys_of(old.filter(parts.is_status(old, Status.OK))))
    pairs = zip(parts.keys_of(new), new["status"].to_pylist(), strict=True)
    new = new.filter(pa.array([s == Status.OK or k not in answered for k, s in pairs], pa.bool_()))
    replaced = set(parts.keys_of(new))
    old = old.filter(pa.array([key not in replaced for key in parts.keys_of(old)], pa.bool_()))
    return pa.concat_tables([old, new])
