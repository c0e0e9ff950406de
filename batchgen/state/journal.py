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

# The replies that programs have had, as JSON: by a record's position, and then by a call's key.
Calls = dict[int, dict[str, str]]


@dataclass(frozen=True)
class Notes:
    """Says how far the search for a poison record has come. Records go by position in the task."""

    suspects: list[int] = field(default_factory=list)
    blame: dict[int, int] = field(default_factory=dict)


class Journal:
    """Reads and extends one task's journal in one round. Other rounds' entries are ignored."""

    def __init__(self, output: Output, task: str, round_: int) -> None:
        self._output = output
        self._prefix = f"{task}.r{round_}."
        self._writer = uuid.uuid4().hex[:8]
        self._entry_urls: list[str] = []
        # `replay` fills in these two.
        self.calls: Calls = {}
        self.files: TaskFiles = {}  # the images and recordings in each record's requests

    def entries(self) -> list[pa.Table]:
        storage = self._output.storage
        listing = storage.files(self._output.journal, self._prefix)
        self._entry_urls = [entry.url for entry in listing]
        contents = in_parallel(storage.read, self._entry_urls)
        stored = [data for data in contents if data is not None]  # the others were swept meanwhile
        return [upgrade.result_rows(tables.from_bytes(data)) for data in stored]

    def replay(self) -> tuple[dict[int, Result], Notes]:
        """Returns the saved results, by position in the task, and the latest notes."""
        results: dict[int, Result] = {}
        notes = Notes()
        for table in self.entries():
            positions = table["position"].to_pylist()
            results.update(zip(positions, tables.results_of(table), strict=True))
            metadata = table.schema.metadata
            notes = msgspec.json.decode(metadata[b"notes"], type=Notes)
            self._add_calls(msgspec.json.decode(metadata.get(b"calls", b"{}"), type=Calls))
            self._add_files(msgspec.json.decode(metadata.get(b"files", b"{}"), type=TaskFiles))
        return results, notes

    def _add_calls(self, calls: Calls) -> None:
        """If a call was saved twice, its first reply is kept."""
        for position, replies in calls.items():
            self.calls[position] = replies | self.calls.get(position, {})

    def _add_files(self, files: TaskFiles) -> None:
        for position, versions in files.items():
            self.files.setdefault(position, {}).update(versions)

    def append(
        self,
        results: dict[int, Result],
        notes: Notes,
        calls: Calls | None = None,
        files: TaskFiles | None = None,
    ) -> None:
        self.append_table(entry_of(results), notes, calls, files)

    def append_table(
        self,
        table: pa.Table,
        notes: Notes,
        calls: Calls | None = None,
        files: TaskFiles | None = None,
    ) -> None:
        """`table` has the columns that `entry_of` gives."""
        metadata = {
            "notes": msgspec.json.encode(notes),
            "calls": msgspec.json.encode(calls or {}),
            "files": msgspec.json.encode(files or {}),
        }
        table = table.replace_schema_metadata(metadata)
        number = len(self._entry_urls)
        url = f"{self._output.journal}/{self._prefix}{number:07}.{self._writer}"
        self._output.storage.put(url, tables.to_bytes(table))
        self._entry_urls.append(url)

    def sweep(self) -> None:
        """Deletes the entries that this object has listed or written."""
        in_parallel(self._output.storage.delete, self._entry_urls)


def entry_of(results: dict[int, Result]) -> pa.Table:
    """Returns the results as a table, with each one's `position` in its task."""
    table = tables.results_table(list(results.values()))
    return table.append_column("position", pa.array(list(results), pa.int32()))


def rows_in(output: Output, task: TaskRef) -> pa.Table:
    """Returns the results of a task's first round so far, with their `id`, `source` and `row`."""
    results, _ = Journal(output, task.name, round_=0).replay()
    return as_rows(output, task, entry_of(results))


def as_rows(output: Output, task: TaskRef, entry: pa.Table) -> pa.Table:
    """Gives each result its record's `id`, `source` and `row`, in place of its `position`."""
    task_data = output.storage.read(output.task_url(task)) if entry.num_rows else None
    if task_data:
        records = tables.from_bytes(task_data).take(entry["position"])
    else:
        entry = entry_of({})
        records = tables.task_table([])
    rows = entry.drop_columns("position")
    for column in ("id", "source", "row"):
        rows = rows.append_column(column, records[column])
    return rows


def tasks_in(output: Output) -> list[str]:
    """Returns the names of the tasks that have a journal."""
    names = (entry.url.rpartition("/")[2] for entry in output.storage.files(output.journal))
    return sorted({name.partition(".")[0] for name in names})
