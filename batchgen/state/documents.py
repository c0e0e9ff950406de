"""Defines the documents under `_state/`. They are the stored format: only add, with defaults.

`upgrade.py` turns what other releases stored into these.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import Struct

from batchgen.state.spending import Spending

FORMAT_VERSION = 4
# These are the first stages of a snapshot. Its exchanges, if it has any, count on from 1.
COUNTING, READING = -1, 0

Order = Literal["job", "window", "none"]


@dataclass(frozen=True)
class JobState:
    """The first run writes this. A later one may add what it lacks."""

    format_version: int
    settings: dict[str, Any]
    model_revision: str | None
    created_at: str
    # Of the values of those settings that are stored with `${NAME}` in them.
    digests: dict[str, str] = field(default_factory=dict)
    # Its `input.where` asks for an earlier job's failed rows. With `${NAME}`, it cannot be parsed.
    takes_failed: bool = False
    has_scores: bool = True  # its parts have the score columns
    follows_jobs: bool = True  # or else it reads another job's output as plain Parquet files
    has_unresolved_settings: bool = False  # paths and parameters may be as they were written
    unrecorded: list[str] = field(default_factory=list)  # settings whose values are not known


class Column(Struct, frozen=True, array_like=True):
    """Finds a table's column in a file that may have stored it under another name."""

    name: str
    stored_name: str
    field_id: int | None = None


class TableView(Struct, frozen=True, omit_defaults=True):
    """Says how a Delta or Iceberg table saw one of its files, when the job listed it."""

    deleted: bytes = b""  # a compressed bitmap of rows
    constants: dict[str, Any] = {}  # its partition's values
    columns: list[Column] | None = None  # None if they are as the file has them


class Origin(Struct, frozen=True, omit_defaults=True):
    """Says what state a part of another job was in, when this job listed it."""

    lineage: str  # another one means that the part was made anew
    round: int = 0
    removed: bytes = b""  # a bitmap of the rows that it has lost
    not_ok: int = 0
    replacing_round: int = 0  # its job's latest round that could replace an `ok` row
    after_round: int = -1  # only rows of later rounds are read
    takes_cut: bool = True  # answers that were cut short are read too
    ok: int = 0
    cut: int = 0  # of its `ok` rows

    @property
    def left_out(self) -> int:
        return 0 if self.takes_cut else self.cut


class Change(Struct, frozen=True):
    """Follows a part of another job through a retry, or through the loss of rows."""

    origin: Origin
    dropped: bytes  # a bitmap of its rows whose records, of earlier snapshots, no longer count
    stride: int  # such a record's `row`, divided by this, is the part's row


@dataclass(frozen=True, slots=True)
class InputFile:
    url: str
    size: int
    content_tag: str
    rank: int = 0  # which entry of `input.path` found it
    view: TableView | None = None
    origin: Origin | None = None

    @property
    def deleted(self) -> bytes:
        return self.view.deleted if self.view else b""


@dataclass(frozen=True, slots=True)
class Piece:
    """Holds the rows of a large file from `start` to `end`, or the lines that begin there."""

    index: int
    count: int
    start: int
    end: int
    unit: Literal["rows", "bytes"]

    @property
    def needs_count(self) -> bool:
        """Tells whether the next piece's first row is known only once this one is counted."""
        return self.unit == "bytes" and self.index < self.count - 1


@dataclass(frozen=True)
class ReadingRules:
    """Fixes which records a snapshot's files give, so that its rows stay put."""

    keeps_blank_chunks: bool = False
    gives_pieces_own_ids: bool = False  # to the items and chunks of a record that has no id
    may_have_guessed: bool = False  # the encoding or the header of a file that it has begun


DEFAULT_RULES = ReadingRules()


@dataclass(frozen=True)
class Snapshot:
    """Lists the files that one run added to the job, and those it took out."""

    number: int
    groups: list[list[InputFile]]
    bytes: int  # of all its files once inflated, roughly; sets the size of its tasks
    # How to read its files.
    format: str
    csv: dict[str, Any]
    # Rows of these files that came from earlier snapshots no longer count.
    dropped: list[str] = field(default_factory=list)
    # A file that is split has a group for each piece. These are by the number of that group.
    pieces: dict[int, Piece] = field(default_factory=dict)
    order: Order = "window"
    # The share of the prompt text that windows would compute and `job` would not, by a sample.
    estimated_saving: float | None = None
    sample_fraction: float | None = None  # that draws `input.sample.count` records
    changes: dict[str, Change] = field(default_factory=dict)
    alias: str | None = None  # the one other name by which records may call the job's model
    keeps_answers: bool = False  # of the rows that it drops, for its own records that ask the same
    allow_scanned_pages: bool = False  # holds for all the files that the job has then
    sets_reading_for_all: bool = True  # `format` and `csv` do so too
    rules: ReadingRules = DEFAULT_RULES
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True, slots=True)
class Cursor:
    """Says where reading goes on in a group, or merging in a range of keys."""

    file: int = 0
    row: int = 0
    line: int = 0
    offset: int = 0  # in the file's bytes once inflated and decoded
    key: bytes = b""
    extra_rows: int = 0  # that items and chunks have added in this file so far
    pieces: int = 0  # items or chunks of the record at `row` that have been taken
    has_other_converter: bool = False  # made their text, if the file is one that is converted


class TaskRef(Struct, frozen=True):
    """Names a stored task. A task's name is also its part's name."""

    name: str
    writer: str = msgspec.field(name="attempt")  # the reader whose copy of the records counts
    records: int

    @property
    def snapshot(self) -> int:
        return snapshot_of(self.name)


def snapshot_of(task: str) -> int:
    return int(task.partition("-")[0])


def reading_of(snapshot: Snapshot, latest: Snapshot) -> tuple[str, dict[str, Any]]:
    """Returns the `input.format` and `input.csv` by which a snapshot's files are read now."""
    deciding = latest if latest.sets_reading_for_all else snapshot
    return deciding.format, deciding.csv


class SegmentRef(Struct, frozen=True, array_like=True):
    name: str
    index_at: int
    size: int


class Segment(Struct, frozen=True):
    """Describes a stored file of records in key order."""

    ref: SegmentRef
    records: int
    size: int  # of its records in memory
    samples: list[bytes]  # evenly spread keys


class Merge(Struct, frozen=True, array_like=True):
    """Takes the keys from `low` to just before `high`, from one of its exchange's sets."""

    set: int
    low: bytes
    high: bytes | None


class Exchange(Struct, frozen=True):
    """Fixes a stage's merges. Between them they take each record of the stage before once."""

    snapshot: int
    stage: int
    sets: list[list[SegmentRef]]
    merges: list[Merge]
    is_last: bool  # so its merges write tasks
    records: int


class Manifest(Struct, frozen=True):
    """Makes one window's tasks or segment real. Files are named by their index in the group."""

    snapshot: int = msgspec.field(name="plan")
    group: int  # or the number of a merge
    window: int
    tasks: list[TaskRef]
    records: dict[int, int]
    next: Cursor | None  # None in a group's last manifest
    unreadable: dict[int, str] = msgspec.field(default_factory=dict)
    # Of files read to their end, to tell a touched file from a changed one.
    digests: dict[int, str] = msgspec.field(default_factory=dict)
    other_models: int = 0  # records that named a model which the job does not run
    stage: int = READING
    segment: Segment | None = None
    counted: Cursor | None = None  # a piece's records and lines, and the offset at which they end
    share_read: float = 0  # of the group, with this window
    new_bytes: int = 0  # of its requests in key order, less what repeats the request before
    without_items: dict[int, int] = msgspec.field(default_factory=dict)  # empty lists under `each`
    format_version: int = FORMAT_VERSION

    @property
    def stored_records(self) -> int:
        return self.segment.records if self.segment else sum(task.records for task in self.tasks)


@dataclass(frozen=True)
class Selection:
    """Says which rows a retry runs again, besides the failed ones, and with what parameters."""

    truncated: bool = False
    invalid: bool = False
    params: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Round:
    number: int
    selection: Selection
    tasks: dict[str, int]  # the number of selected rows in each
    created_at: str


class RunRecord(Struct, frozen=True):
    """Says what one run has spent. Only that run writes it."""

    spent: Spending
    engine: dict[str, str] | None = None  # once it has answered
    digests: dict[str, str] | None = None  # of those settings, as they were expanded
    only_keys: list[str] | None = None  # if set, the run did not look at any other setting


@dataclass(frozen=True)
class Scope:
    """Holds as much of the job's history as a replica needs to bring a part up to date."""

    snapshot: int
    dropped: dict[str, int]  # a file's rows count only from this snapshot on
    round: Round | None = None
    # These drop only some of a file's rows. They are by the file, and then by their snapshot.
    changes: dict[str, dict[int, Change]] = field(default_factory=dict)
    has_scores: bool = True

    def last_drop(self, source: str) -> int:
        """Returns the latest snapshot that dropped any of the file's rows."""
        return max([self.dropped.get(source, 0), *self.changes.get(source, ())])

    def drops(self, source: str, snapshot: int) -> bool:
        return snapshot < self.dropped.get(source, 0)

    def reopens(self, task: str, part_round: int) -> bool:
        return bool(self.round and task in self.round.tasks and part_round < self.round.number)
