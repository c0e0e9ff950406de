"""Knows the layout of an output folder, and reads and writes its small documents."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from batchgen.errors import StorageError, UsageError
from batchgen.spec.job import OutputSpec
from batchgen.spec.paths import is_local
from batchgen.state import upgrade
from batchgen.state.documents import (
    COUNTING,
    READING,
    Exchange,
    JobState,
    Manifest,
    Round,
    SegmentRef,
    Snapshot,
    TaskRef,
)
from batchgen.storage.base import Storage, in_parallel
from batchgen.storage.disk import Disk
from batchgen.storage.opening import storage_for

Document = TypeVar("Document")

JOB_STATE = "_state/job.json"
GIVEN_TABLE = "_state/data/table.parquet"  # the records of `submit(data=...)`


class Output:
    def __init__(self, url: str, storage: Storage) -> None:
        self.url = url
        self.storage = storage
        self.results = f"{url}/results"
        self.summary = f"{url}/summary.json"
        self.success = f"{url}/_SUCCESS"
        self.job = f"{url}/{JOB_STATE}"
        self.snapshots = f"{url}/_state/plans"
        self.manifests = f"{url}/_state/windows"
        self.exchanges = f"{url}/_state/exchanges"
        self.merges = f"{url}/_state/merges"
        self.segments = f"{url}/_state/segments"
        self.tasks = f"{url}/_state/tasks"
        self.journal = f"{url}/_state/journal"
        self.rounds = f"{url}/_state/rounds"
        self.ended_rounds = f"{url}/_state/ended-rounds"
        self.replies = f"{url}/_state/replies"
        self.leases = f"{url}/_state/leases"
        self.runs = f"{url}/_state/runs"
        self.spent = f"{url}/_state/spent"
        self.logs = f"{url}/_state/logs"
        self.reuses = f"{url}/_state/reuses"
        self.dropped = f"{url}/_state/dropped"
        self.media = f"{url}/_state/media"
        self.audits = f"{url}/_state/cascade/audits"
        self.cuts = f"{url}/_state/cascade/cuts"
        self.labellings = f"{url}/_state/cascade/labellings"
        self.cascade_work = f"{url}/_state/cascade/work"
        self.tallies = f"{url}/_state/tallies.json.gz"
        self.scratch = _scratch(url)

    @classmethod
    def open(cls, spec: OutputSpec) -> "Output":
        if is_local(spec.path):
            return cls(spec.path, Disk(_scratch(spec.path)))
        return cls(spec.path, storage_for(spec.path, spec.storage_options))

    def of_chain(self, key: str) -> "Output":
        """Returns the same folder, but with `leases` set to those of a chain that begins here."""
        chain_output = Output(self.url, self.storage)
        chain_output.leases = f"{self.url}/_state/chains/{key}"
        return chain_output

    def of_side_pass(self, folder: str) -> "Output":
        """Returns the same job, but with what a replica writes about a task put in `folder`."""
        side_output = Output(self.url, self.storage)
        side_output.results = f"{folder}/parts"
        side_output.journal = f"{folder}/journal"
        side_output.media = f"{folder}/media"
        return side_output

    def part_url(self, task: str) -> str:
        return f"{self.results}/part-{task}.parquet"

    def task_url(self, task: TaskRef) -> str:
        return f"{self.tasks}/{task.name}.{task.writer}.arrow"

    def segment_url(self, segment: SegmentRef) -> str:
        return f"{self.segments}/{segment.name}"

    def exchange_url(self, snapshot: int, stage: int) -> str:
        return f"{self.exchanges}/{snapshot:04}-{stage}.json"

    def read_job(self) -> JobState | None:
        """Returns the job that this folder holds, if any. Refuses a format newer than this code."""
        data = self.storage.read(self.job)
        if data is None:
            return None
        with _explaining_damage(self.job):
            upgrade.refuse_newer(self.url, data)
            return upgrade.decode(data, JobState)

    def require_job(self) -> JobState:
        state = self.read_job()
        if state is None:
            raise UsageError(
                f"{self.url} holds no batchgen job. Check the path, or run `batchgen submit` first."
            )
        return state

    def update_job(self, state: JobState) -> None:
        """Rewrites `job.json`, unless it already holds exactly this."""
        entry = self.storage.stat(self.job)
        data = msgspec.json.encode(state)
        if entry and self.storage.read(self.job) != data:
            self.storage.replace(self.job, data, entry.version)

    def add_snapshot(self, snapshot: Snapshot) -> Snapshot:
        return self.create_once(f"{self.snapshots}/{snapshot.number:06}.json", snapshot)

    def add_round(self, round_: Round) -> Round:
        return self.create_once(f"{self.rounds}/{round_.number:06}.json", round_)

    def add_exchange(self, exchange: Exchange) -> Exchange:
        return self.create_once(self.exchange_url(exchange.snapshot, exchange.stage), exchange)

    def add_manifest(self, manifest: Manifest) -> Manifest:
        url = self.manifest_url(manifest.snapshot, manifest.stage, manifest.group, manifest.window)
        return self.create_once(url, manifest)

    def manifest_url(self, snapshot: int, stage: int, group: int, window: int) -> str:
        folder = self.merges if stage > READING else self.manifests
        return f"{folder}/{window_name(snapshot, stage, group, window)}.json"

    def create_once(self, url: str, document: Document) -> Document:
        """Stores the document, unless one is there. Returns the stored one, whoever wrote it."""
        if self.storage.create(url, msgspec.json.encode(document)):
            return document
        stored = self.read(url, type(document))
        if stored is None:
            raise StorageError(f"{url} can be neither created nor read.")
        return stored

    def read(self, url: str, kind: type[Document]) -> Document | None:
        data = self.storage.read(url)
        if data is None:
            return None
        with _explaining_damage(url):
            return upgrade.decode(data, kind)

    def read_all(self, folder: str, kind: type[Document]) -> list[Document]:
        entries = self.storage.files(folder)
        documents = in_parallel(lambda entry: self.read(entry.url, kind), entries)
        return [document for document in documents if document is not None]

    def cleaned_snapshots(self) -> int:
        """Returns the last snapshot that cannot be retried because its tasks are gone, or 0."""
        return upgrade.last_snapshot_without_tasks(self.storage, self.url)

    def clear(self, folder: str, prefix: str = "") -> None:
        entries = self.storage.files(folder, prefix)
        in_parallel(lambda entry: self.storage.delete(entry.url), entries)


def window_name(snapshot: int, stage: int, group: int, window: int) -> str:
    """Names a window's manifest. The names of its tasks, or of its segment, begin the same."""
    if stage == COUNTING:
        stage_mark = "c-"
    elif stage == READING:
        stage_mark = ""
    else:
        stage_mark = f"m{stage}-"
    return f"{snapshot:04}-{stage_mark}{group:05}-{window:05}"


def _scratch(url: str) -> str:
    return f"{url}/_state/tmp"


@contextmanager
def _explaining_damage(url: str) -> Iterator[None]:
    try:
        yield
    except msgspec.DecodeError as error:
        raise StorageError(
            f"{url} is damaged ({error}). Restore it, or choose a new output.path."
        ) from None
