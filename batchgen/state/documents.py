"""Defines the documents under `_state/`. They are the stored format: only add, with defaults."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

FORMAT_VERSION = 1


@dataclass(frozen=True)
class JobState:
    """The first run writes this, once."""

    format_version: int
    settings: dict[str, Any]
    model_revision: str | None
    created_at: str


@dataclass(frozen=True, slots=True)
class InputFile:
    url: str
    size: int
    content_tag: str
    rank: int = 0  # which entry of `input.path` found it


@dataclass(frozen=True)
class Snapshot:
    """Lists the files that one run added to the job, and those it took out."""

    number: int
    groups: list[list[InputFile]]
    bytes: int  # of all its files once inflated, roughly; sets the size of its tasks
    # How to read these files, frozen so that a half-read one goes on as it began.
    format: str
    csv: dict[str, Any]
    # Rows of these files that came from earlier snapshots no longer count.
    dropped: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Cursor:
    """Says where reading goes on in a group."""

    file: int = 0
    row: int = 0
    line: int = 0
    offset: int = 0  # in the file's bytes once inflated and decoded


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


class Manifest(Struct, frozen=True):
    """Makes one window's tasks real. Files are named by their index in the group."""

    snapshot: int = msgspec.field(name="plan")
    group: int
    window: int
    tasks: list[TaskRef]
    records: dict[int, int]
    next: Cursor | None  # None in a group's last manifest
    unreadable: dict[int, str] = msgspec.field(default_factory=dict)
    # Of local files read to their end, to tell a touched file from a changed one.
    digests: dict[int, str] = msgspec.field(default_factory=dict)
    other_models: int = 0  # records that named a model which the job does not run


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


@dataclass(frozen=True)
class Scope:
    """Holds as much of the job's history as a replica needs to bring a part up to date."""

    snapshot: int
    dropped: dict[str, int]  # a file's rows count only from this snapshot on
    round: Round | None = None

    def drops(self, source: str, snapshot: int) -> bool:
        return snapshot < self.dropped.get(source, 0)

    def reopens(self, task: str, part_round: int) -> bool:
        return bool(self.round and task in self.round.tasks and part_round < self.round.number)
