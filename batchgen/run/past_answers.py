"""Reads the answers that a task has so far, and tells whether their files are still the same."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import pyarrow as pa

from batchgen.records import PROGRAM, Result, Status
from batchgen.sources import media
from batchgen.spec.job import InputSpec
from batchgen.state import dropping, media_versions, parts, replies, tables
from batchgen.state.documents import TaskRef
from batchgen.state.journal import Journal
from batchgen.state.ledger import Ledger
from batchgen.state.media_versions import Files, FileVersion
from batchgen.state.output import Output

_FETCHES_AT_ONCE = 32


class PastAnswer(NamedTuple):
    id: str
    fields: str  # the kept fields, as JSON
    kind: str
    body: bytes | None  # None after `clean`
    result: Result
    files: Files
    replies: bytes = b""  # a program's, packed


class TaskAnswers:
    """Holds a task's rows, from its part or else from its journal."""

    def __init__(self, output: Output, ledger: Ledger, task: TaskRef) -> None:
        self._records = records_of(output, task)
        if task.name in ledger.parts:
            self.rows = parts.read_rows(output, task.name)
            self._results = tables.results_of(self.rows)
            self._rounds = self.rows["round"].to_pylist()
            self._files_by_round = {
                round_: media_versions.load(output, task.name, round_)
                for round_ in set(self._rounds)
            }
            self._replies = {}
            if PROGRAM in self._records["kind"].unique().to_pylist():
                next_round = len(ledger.rounds) + 1
                self._replies = replies.load(output, task.name, next_round, range(task.records))
        else:
            journal = Journal(output, task.name, 0)
            results, _ = journal.replay()
            self.rows = self._records.take(pa.array(results, pa.int64()))
            self._results = list(results.values())
            self._rounds = [0] * len(results)
            self._files_by_round = {0: journal.files}
            self._replies = {
                position: replies.packed(calls) for position, calls in journal.calls.items()
            }

    def ok_among(self, chosen: pa.Array) -> dict[tuple[str, int], PastAnswer]:
        """Returns the `ok` answers of the flagged rows, by their source and row."""
        positions = {key: position for position, key in enumerate(parts.keys_of(self._records))}
        kinds = self._records["kind"].to_pylist()
        bodies = self._records["body"].to_pylist()
        rows = zip(
            chosen.to_pylist(),
            parts.keys_of(self.rows),
            self.rows["id"].to_pylist(),
            self.rows["input"].to_pylist(),
            self._rounds,
            self._results,
            strict=True,
        )
        answers = {}
        for is_chosen, key, id_, fields, round_, result in rows:
            if not is_chosen or result.status != Status.OK:
                continue
            position = positions.get(key)
            if position is None:  # `clean` has removed the task
                answers[key] = PastAnswer(id_, fields, kind="", body=None, result=result, files={})
            else:
                kind = kinds[position]
                body = bodies[position]
                files = self._files_by_round[round_].get(position, {})
                kept_replies = self._replies.get(position, b"")
                answers[key] = PastAnswer(id_, fields, kind, body, result, files, kept_replies)
        return answers


def records_of(output: Output, task: TaskRef) -> pa.Table:
    data = output.storage.read(output.task_url(task))
    return tables.from_bytes(data) if data else tables.task_table([])


def sources_with_replaced_media(
    spec: InputSpec, output: Output, ledger: Ledger, check: Callable[[], None]
) -> set[str]:
    """Returns the input files with a record whose image or recording changed after its answer."""
    sources = set()
    for task in ledger.tasks():
        check()
        past = TaskAnswers(output, ledger, task)
        answers = past.ok_among(dropping.kept(past.rows, ledger.scope, task.snapshot))
        replaced = replaced_files(spec, (answer.files for answer in answers.values()))
        for (source, _), answer in answers.items():
            if not replaced.isdisjoint(answer.files.items()):
                sources.add(source)
    return sources


def replaced_files(spec: InputSpec, known: Iterable[Files]) -> set[tuple[str, FileVersion]]:
    """Returns the addresses, each with its old version, at which another file now lies."""
    versions = list({pair for files in known for pair in files.items()})
    if not versions:
        return set()

    async def compare_all() -> list[bool]:
        slots = asyncio.Semaphore(_FETCHES_AT_ONCE)

        async def compare(url: str, version: FileVersion) -> bool:
            async with slots:
                return await media.is_replaced(url, version, spec)

        return await asyncio.gather(*(compare(url, version) for url, version in versions))

    is_replaced = asyncio.run(compare_all())
    return set(itertools.compress(versions, is_replaced))
