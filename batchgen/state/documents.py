"""Defines the documents under `_state/`.

These classes are the stored format. Never rename or remove a field, and give a new one a default.
`upgrade.py` turns what other releases stored into these.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import Struct

from batchgen.state.spending import Spending

FORMAT_VERSION = 4
# The first two stages of a snapshot. Its exchanges, if it has any, are stages 1, 2 and 3.
COUNTING = -1
READING = 0

Order = Literal["job", "window", "none"]


@dataclass(frozen=True)
class JobState:
    """Holds `job.json`. The job's first run writes it, and a later run may add what it lacks."""

    format_version: int
    settings: dict[str, Any]
    model_revision: str | None
    created_at: str
    # For each setting that is stored with `${NAME}` in it, a digest of its expanded value.
    digests: dict[str, str] = field(default_factory=dict)
    # Whether `input.where` asks for an earlier job's failed rows. The stored filter cannot always
    # tell, because it does not parse with `${NAME}` in it.
    takes_failed: bool = False
    has_scores: bool = True  # its parts have the score columns
    follows_jobs: bool = True  # if False, it reads another job's output as plain Parquet files
    has_unresolved_settings: bool = False  # paths and parameters may be as they were written
    unrecorded: list[str] = field(default_factory=list)  # settings whose values are not known
    code_changed_at: str | None = None  # when a retry last took a mended program


class Column(Struct, frozen=True, array_like=True):
    """Describes a table's column, which a data file may store under another name."""

    name: str
    stored_name: str
    field_id: int | None = None


class TableView(Struct, frozen=True, omit_defaults=True):
    """Says how a Delta or Iceberg table saw one of its files, when the job listed it."""

    deleted: bytes = b""  # a compressed bitmap of rows
    constants: dict[str, Any] = {}  # the values of the file's partition columns
    columns: list[Column] | None = None  # None if the table's columns are the file's


class Origin(Struct, frozen=True, omit_defaults=True):
    """Says what state a part of another job was in, when this job listed it."""

    lineage: str  # changes when the part is deleted and made again
    round: int = 0
    removed: bytes = b""  # a bitmap of the rows that have been dropped from the part
    not_ok: int = 0
    replacing_round: int = 0  # the other job's latest round that could replace an `ok` row
    after_round: int = -1  # only rows of later rounds are read
    takes_cut: bool = True  # whether truncated answers are read too
    ok: int = 0
    cut: int = 0  # how many of the `ok` rows are truncated

    @property
    def left_out(self) -> int:
        """Returns how many `ok` rows are not read, because they are truncated."""
        return 0 if self.takes_cut else self.cut


class Change(Struct, frozen=True):
    """Says how a part of another job has changed, through a retry or by losing rows."""

    origin: Origin  # the part's state after the change
    # A bitmap of the part's rows. The records that earlier snapshots made of them no longer count.
    dropped: bytes
    stride: int  # a record's `row`, divided by this, is the row of the part that it came from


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
    """Describes one reader's share of a large file.

    That is the rows from `start` to `end`, or the lines that begin between those two bytes.
    """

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
    """Fixes how a snapshot's files become records, so that their ids and rows never change."""

    keeps_blank_chunks: bool = False
    # If a record has no id, each of its items or chunks gets an id of its own.
    gives_pieces_own_ids: bool = False
    # A file that is half read may have been read with a guessed encoding or header.
    may_have_guessed: bool = False


DEFAULT_RULES = ReadingRules()


@dataclass(frozen=True)
class Snapshot:
    """Lists the files that one run added to the job, and those it took out."""

    number: int
    groups: list[list[InputFile]]  # one reader takes each group
    bytes: int  # the rough size of its files once decompressed, which sets the size of its tasks
    # `input.format` and `input.csv`, as they were when it was taken.
    format: str
    csv: dict[str, Any]
    # Rows of these files that came from earlier snapshots no longer count.
    dropped: list[str] = field(default_factory=list)
    # A file that is split has a group for each piece. The key is the number of that group.
    pieces: dict[int, Piece] = field(default_factory=dict)
    order: Order = "window"
    # The share of the prompt work that `order: job` saves over `window`, estimated from a sample.
    estimated_saving: float | None = None
    sample_fraction: float | None = None  # the fraction that draws `input.sample.count` records
    changes: dict[str, Change] = field(default_factory=dict)  # by the URL of another job's part
    alias: str | None = None  # the one other name by which records may call the job's model
    # Its records may take the answers of dropped rows that had the same request.
    keeps_answers: bool = False
    allow_scanned_pages: bool = False  # applies to the files of earlier snapshots too
    sets_reading_for_all: bool = True  # `format` and `csv` apply to earlier snapshots' files too
    rules: ReadingRules = DEFAULT_RULES
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True, slots=True)
class Cursor:
    """Says where a reader resumes in its group, or where a merge resumes in its range of keys."""

    file: int = 0  # the index in the group
    row: int = 0
    line: int = 0
    offset: int = 0  # in the file's bytes, once they are decompressed and decoded
    key: bytes = b""  # only a merge uses this
    extra_rows: int = 0  # how many rows items and chunks have added in this file so far
    pieces: int = 0  # how many items or chunks of the record at `row` have been taken
    # If the file is converted to text, another converter made the text that `pieces` counts in.
    has_other_converter: bool = False


class TaskRef(Struct, frozen=True):
    """Names a stored task. A task's name is also its part's name."""

    name: str
    writer: str = msgspec.field(name="attempt")  # the reader whose copy of the records counts
    records: int

    @property
    def snapshot(self) -> int:
        return snapshot_of(self.name)


def snapshot_of(task: str) -> int:
    """A task's name begins with the number of its snapshot."""
    return int(task.partition("-")[0])


def reading_of(snapshot: Snapshot, latest: Snapshot) -> tuple[str, dict[str, Any]]:
    """Returns the `input.format` and `input.csv` by which a snapshot's files are read now."""
    deciding = latest if latest.sets_reading_for_all else snapshot
    return deciding.format, deciding.csv


class SegmentRef(Struct, frozen=True, array_like=True):
    name: str
    index_at: int  # the offset at which the file's index begins
    size: int  # of the file


class Segment(Struct, frozen=True):
    """Describes a stored file of records in key order."""

    ref: SegmentRef
    records: int
    size: int  # of its records in memory
    samples: list[bytes]  # evenly spread keys


class Merge(Struct, frozen=True, array_like=True):
    """Takes the keys from `low` to just before `high`, from one set of segments."""

    set: int  # an index into its exchange's `sets`
    low: bytes
    high: bytes | None  # None if the range has no upper end


class Exchange(Struct, frozen=True):
    """Lists a stage's merges. Together they take each record of the previous stage once."""

    snapshot: int
    stage: int
    sets: list[list[SegmentRef]]
    merges: list[Merge]
    is_last: bool  # the last stage's merges write tasks, and not segments
    records: int


class Manifest(Struct, frozen=True):
    """Commits one window's tasks or segment. Until it is stored, they do not count.

    The keys of its dictionaries are the indexes of files in the group.
    """

    snapshot: int = msgspec.field(name="plan")
    group: int  # or the number of a merge
    window: int
    tasks: list[TaskRef]
    records: dict[int, int]
    next: Cursor | None  # None in a group's last manifest
    unreadable: dict[int, str] = msgspec.field(default_factory=dict)
    # The digests of the files that were read to their end tell a touched file from a changed one.
    digests: dict[int, str] = msgspec.field(default_factory=dict)
    other_models: int = 0  # records that named a model which the job does not run
    stage: int = READING
    segment: Segment | None = None
    # In the counting stage: a piece's records and lines, and the offset at which they end.
    counted: Cursor | None = None
    share_read: float = 0  # how much of the group has been read, this window included
    # The size of its requests in key order, less the prefix that each shares with the one before.
    new_bytes: int = 0
    # How many records gave no item, because their `input.each` list is empty.
    without_items: dict[int, int] = msgspec.field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @property
    def stored_records(self) -> int:
        if self.segment:
            return self.segment.records
        return sum(task.records for task in self.tasks)


@dataclass(frozen=True)
class Selection:
    """Says which rows a retry runs again, and how. With no `where`, it runs the failed ones."""

    truncated: bool = False
    invalid: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    where: str | None = None
    fresh: bool = False  # a program is given no reply from an earlier round

    @property
    def may_replace_answers(self) -> bool:
        return self.truncated or bool(self.where)


@dataclass(frozen=True)
class Round:
    """Describes one retry. The first answers are round 0, which has no document."""

    number: int
    selection: Selection
    tasks: dict[str, int]  # the number of selected rows, by the name of their task
    created_at: str
    # With `where`: by the task's name, a bitmap of the positions of the records that it chose.
    positions: dict[str, bytes] = field(default_factory=dict)
    code: str | None = None  # the digest of the job's program, when the round began


class RunRecord(Struct, frozen=True):
    """Says what one run has spent. Only that run writes it."""

    spent: Spending
    engine: dict[str, str] | None = None  # the engine's settings, once it has answered
    digests: dict[str, str] | None = None  # of the same settings, with their variables expanded
    only_keys: list[str] | None = None  # if set, the run did not look at any other setting


@dataclass(frozen=True)
class SidePass:
    """Has a replica answer some of each task's records, into a folder apart from the results."""

    folder: str
    wanted: dict[str, bytes]  # by the task's name, a bitmap of its records' positions
    # For a cascade's cheap model: the kind of request to make of each record, and the model's name.
    kind: str | None = None
    model: str | None = None


@dataclass(frozen=True)
class Scope:
    """Holds as much of the job's history as a replica needs to bring a part up to date."""

    snapshot: int  # the latest
    dropped: dict[str, int]  # by a file's URL, the snapshot from which on its rows count
    round: Round | None = None  # the latest
    # Changes drop only some of a file's rows. They are by the file's URL, and then by snapshot.
    changes: dict[str, dict[int, Change]] = field(default_factory=dict)
    has_scores: bool = True
    cheap_model: str | None = None  # of the job's cascade
    side_pass: SidePass | None = None

    def last_drop(self, source: str) -> int:
        """Returns the latest snapshot that dropped any of the file's rows, or 0."""
        return max([self.dropped.get(source, 0), *self.changes.get(source, ())])

    def drops(self, source: str, snapshot: int) -> bool:
        """Tells whether all the rows that the file gave in `snapshot` have been dropped since."""
        return snapshot < self.dropped.get(source, 0)

    def reopens(self, task: str, part_round: int) -> bool:
        """Tells whether the latest round has yet to retry rows of the task's part."""
        if self.round is None:
            return False
        return task in self.round.tasks and part_round < self.round.number
