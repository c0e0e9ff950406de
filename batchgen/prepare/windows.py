"""Reads a group of files as windows of rendered records, each of bounded size."""

import hashlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from batchgen.errors import AccessDeniedError, UnreadableFileError
from batchgen.prepare.rendering import Renderer
from batchgen.records import Record
from batchgen.sources.base import OpenFile
from batchgen.sources.files import read_records
from batchgen.spec.job import Job
from batchgen.spec.paths import is_local
from batchgen.state.documents import Cursor, InputFile
from batchgen.storage.base import in_parallel
from batchgen.storage.opening import storage_for

WINDOW_RECORDS = 100_000
WINDOW_BYTES = 128 << 20
# Small files are fetched whole, several at a time, so that round trips overlap.
_SMALL_FILE_BYTES = 1 << 20
_FETCH_AHEAD = 16


@dataclass
class Window:
    records: dict[int, list[Record]] = field(default_factory=dict)  # by file index
    lines: dict[int, list[int]] = field(default_factory=dict)  # where each of them starts
    unreadable: dict[int, str] = field(default_factory=dict)
    digests: dict[int, str] = field(default_factory=dict)
    input_bytes: int = 0
    other_models: int = 0
    next: Cursor | None = None

    def all_records(self) -> list[Record]:
        return [record for records in self.records.values() for record in records]

    def give_up(self, index: int, why: str) -> None:
        """Nothing is spent on records that will be dropped when their file is mended."""
        self.records.pop(index, None)
        self.lines.pop(index, None)
        self.unreadable[index] = why


def read_windows(
    job: Job, files: list[InputFile], start: Cursor, skip: frozenset[str] = frozenset()
) -> Iterator[Window]:
    renderer = Renderer(job)
    window, count, size = Window(), 0, 0

    def close(next_: Cursor | None) -> Window:
        window.next = next_
        window.other_models, renderer.other_models = renderer.other_models, 0
        _verify(job, files, window)
        return window

    wanted = [n for n in range(start.file, len(files)) if files[n].url not in skip]
    for index, content in zip(wanted, _contents(job, [files[n] for n in wanted]), strict=True):
        cursor = start if index == start.file else Cursor(index)
        source = files[index].url
        file = OpenFile(files[index], job.input, renderer, content)
        records, lines = window.records.setdefault(index, []), window.lines.setdefault(index, [])
        try:
            for row, raw in enumerate(read_records(file, cursor), cursor.row):
                record = renderer.render(raw, source, row)
                records.append(record)
                lines.append(raw.line)
                window.input_bytes += raw.size
                count += 1
                size += record.size
                if count >= WINDOW_RECORDS or size >= WINDOW_BYTES:
                    yield close(Cursor(index, row + 1, *file.position()))
                    gave_up = index in window.unreadable
                    window, count, size = Window(), 0, 0
                    if gave_up:
                        break
                    records = window.records[index] = []
                    lines = window.lines[index] = []
        except UnreadableFileError as error:
            window.give_up(index, str(error))
    yield close(None)


def _verify(job: Job, files: list[InputFile], window: Window) -> None:
    """Records count only if their file is still the version that was planned."""

    def check(index: int) -> None:
        file = files[index]
        finished = window.next is None or index < window.next.file
        if finished and is_local(file.url):
            window.digests[index] = digest(file.url)
        entry = storage_for(file.url, job.input.storage_options).stat(file.url)
        if entry is None or entry.content_tag != file.content_tag:
            window.give_up(index, "it changed or was removed while it was being read")
            if window.next and not finished:
                window.next = Cursor(index + 1)

    in_parallel(check, list(window.records))


def digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return ""


def _contents(job: Job, files: list[InputFile]) -> Iterator[bytes | None]:
    def fetch(file: InputFile) -> bytes | None:
        if file.size > _SMALL_FILE_BYTES or is_local(file.url):
            return None
        try:
            return storage_for(file.url, job.input.storage_options).read(file.url)
        except AccessDeniedError:  # the reader meets it too, and names the file
            return None

    with ThreadPoolExecutor(_FETCH_AHEAD) as pool:
        ahead: deque[Future[bytes | None]] = deque()
        for file in files:
            ahead.append(pool.submit(fetch, file))
            if len(ahead) > _FETCH_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
