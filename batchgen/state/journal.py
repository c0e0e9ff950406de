"""Saves a task's finished records before the whole task is done."""

import uuid
from dataclasses import dataclass, field

import msgspec
import pyarrow as pa

from batchgen.records import Result
from batchgen.state import tables, upgrade
from batchgen.state.documents import TaskRef
from batchgen.state.media_versions import TaskFiles
from batchgen.state.output import Output
from batchgen.storage.base import in_parallel

# What programs have been told, as JSON: by a record's position, and then by a key for the call.
Calls = dict[int, dict[str, str]]


@dataclass(frozen=True)
class Notes:
    """Says how far the search for an engine-killing record has come, by position in the task."""

    suspects: list[int] = field(default_factory=list)
    blame: dict[int, int] = field(default_factory=dict)


class Journal:
    """Reads and extends one task's journal in one round. Other rounds' entries are ignored."""

    def __init__(self, output: Output, task: str, round_: int) -> None:
        self._output = output
        self._prefix = f"{task}.r{round_}."
        self._writer = uuid.uuid4().hex[:8]
        self._entries: list[str] = []
        self.calls: Calls = {}  # of the records that have no result, once it is replayed
        self.files: TaskFiles = {}  # that each record's requests held, once it is replayed

    def entries(self) -> list[pa.Table]:
        storage = self._output.storage
        self._entries = [entry.url for entry in storage.files(self._output.journal, self._prefix)]
        found = in_parallel(storage.read, self._entries)
        stored = [data for data in found if data is not None]  # the others were swept meanwhile
        return [upgrade.result_rows(tables.from_bytes(data)) for data in stored]

    def replay(self) -> tuple[dict[int, Result], Notes]:
        results: dict[int, Result] = {}
        notes = Notes()
        for table in self.entries():
            positions = table["position"].to_pylist()
            results.update(zip(positions, tables.results_of(table), strict=True))
            notes = msgspec.json.decode(table.schema.metadata[b"notes"], type=Notes)
            stored = table.schema.metadata.get(b"calls", b"{}")
            for position, calls in msgspec.json.decode(stored, type=Calls).items():
                self.calls[position] = calls | self.calls.get(position, {})
            stored = table.schema.metadata.get(b"files", b"{}")
            for position, files in msgspec.json.decode(stored, type=TaskFiles).items():
                self.files.setdefault(position, {}).update(files)
        for position in results.keys() & self.calls.keys():
            del self.calls[position]
        return results, notes

    def append(
        self,
        results: dict[int, Result],
        notes: Notes,
        calls: Calls | None = None,
        files: TaskFiles | None = None,
    ) -> None:
        table = tables.results_table(list(results.values()))
        table = table.append_column("position", pa.array(list(results), pa.int32()))
        beside = {"notes": notes, "calls": calls or {}, "files": files or {}}
        table = table.replace_schema_metadata(
            {k: msgspec.json.encode(v) for k, v in beside.items()}
        )
        url = f"{self._output.journal}/{self._prefix}{len(self._entries):07}.{self._writer}"
        self._output.storage.put(url, tables.to_bytes(table))
        self._entries.append(url)

    def sweep(self) -> None:
        in_parallel(self._output.storage.delete, self._entries)


def rows_in(output: Output, task: TaskRef) -> pa.Table:
    """Returns the results of a task's first round so far, each with its record's id and place."""
    results, _ = Journal(output, task.name, 0).replay()
    data = output.storage.read(output.task_url(task)) if results else None
    rows = tables.results_table(list(results.values()) if data else [])
    records = tables.from_bytes(data).take(list(results)) if data else tables.task_table([])
    for column in ("id", "source", "row"):
        rows = rows.append_column(column, records[column])
    return rows


def tasks_in(output: Output) -> list[str]:
    """Returns the names of the tasks that have a journal."""
    names = (entry.url.rpartition("/")[2] for entry in output.storage.files(output.journal))
    return sorted({name.partition(".")[0] for name in names})
