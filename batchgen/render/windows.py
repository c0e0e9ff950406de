"""Reads a group of files as windows of rendered records, each of bounded size."""

import hashlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from batchgen.errors import AccessDeniedError, DoubtfulFileError, UnreadableFileError, UsageError
from batchgen.records import Record
from batchgen.render.renderer import Renderer
from batchgen.render.selection import Selector
from batchgen.sources.base import OpenFile
from batchgen.sources.reading import read_records
from batchgen.spec.job import InputSpec, Job
from batchgen.spec.paths import HUB, is_local
from batchgen.state.documents import DEFAULT_RULES, Cursor, InputFile, Piece, ReadingRules
from batchgen.storage.base import in_parallel
from batchgen.storage.opening import bucket_for, storage_for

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
    without_items: dict[int, int] = field(default_factory=dict)
    input_bytes: int = 0
    other_models: int = 0
    next: Cursor | None = None
    share_read: float = 1

    def all_records(self) -> list[Record]:
        return [record for records in self.records.values() for record in records]

    def give_up(self, index: int, why: str) -> None:
        """Nothing is spent on records that will be dropped when their file is mended."""
        self.records.pop(index, None)
        self.lines.pop(index, None)
        self.without_items.pop(index, None)
        self.unreadable[index] = why


def read_windows(
    job: Job,
    files: list[InputFile],
    start: Cursor,
    skip: frozenset[str] = frozenset(),
    piece: Piece | None = None,
    renderer: Renderer | None = None,
    rules: ReadingRules = DEFAULT_RULES,
) -> Iterator[Window]:
    renderer = renderer or Renderer(job)
    window, count, size = Window(), 0, 0

    def close(next_: Cursor | None) -> Window:
        window.next = next_
        window.other_models, renderer.other_models = renderer.other_models, 0
        _verify(job, files, window, piece)
        return window

    def rendered(
        file: OpenFile, cursor: Cursor
    ) -> Iterator[tuple[Record, int, int, Cursor | None]]:
        """Yields each record with its line and row, and a cursor if more are made of that row."""
        source, taken = file.file.url, cursor.pieces
        selector = Selector(job, renderer, file.file, cursor.extra_rows, rules)
        for row, raw in enumerate(read_records(file, cursor), cursor.row):
            window.input_bytes += raw.size
            if selector.is_idle:
                yield renderer.render(raw, source, row), raw.line, row, None
                continue
            made, whole_row = selector.select(raw, row), row if selector.shares_ids else None
            if selector.had_no_items:
                window.without_items[cursor.file] = window.without_items.get(cursor.file, 0) + 1
            after = Cursor(cursor.file, row + 1, *file.position(), b"", selector.extra_rows)
            for n, (number, one) in enumerate(made[taken:], taken + 1):
                next_ = after if n == len(made) else replace(cursor, pieces=n)
                yield renderer.render(one, source, number, whole_row), raw.line, row, next_
            cursor, taken = after, 0

    wanted = [n for n in range(start.file, len(files)) if files[n].url not in skip]
    for index, content in zip(wanted, _contents(job, [files[n] for n in wanted]), strict=True):
        cursor = start if index == start.file else Cursor(index)
        file = OpenFile(files[index], job.input, renderer, content, piece)
        records, lines = window.records.setdefault(index, []), window.lines.setdefault(index, [])
        try:
            for record, line, row, next_ in rendered(file, cursor):
                records.append(record)
                lines.append(line)
                count += 1
                size += record.size
                if count >= WINDOW_RECORDS or size >= WINDOW_BYTES:
                    window.share_read = _share_read(files, index, file, row + 1)
                    yield close(next_ or Cursor(index, row + 1, *file.position()))
                    gave_up = index in window.unreadable
                    window, count, size = Window(), 0, 0
                    if gave_up:
                        break
                    records = window.records[index] = []
                    lines = window.lines[index] = []
        except UnreadableFileError as error:
            # Giving up on a file that was begun by a guess would cost the answers that it has.
            is_begun = bool(cursor.row or piece)
            if isinstance(error, DoubtfulFileError) and rules.may_have_guessed and is_begun:
                raise UsageError(
                    f"{file.file.url}: {error}.\nFinished records are saved. With the setting "
                    "that it was read by so far, the job goes on at the same record."
                ) from None
            window.give_up(index, str(error))
    yield close(None)


def _share_read(files: list[InputFile], index: int, file: OpenFile, rows: int) -> float:
    if piece := file.piece:
        reached = rows if piece.unit == "rows" else file.position()[1]
        return min(1, (reached - piece.start) / (piece.end - piece.start))
    sizes = [stored.size for stored in files]
    return (sum(sizes[:index]) + file.stored.tell()) / max(1, sum(sizes))


def _verify(job: Job, files: list[InputFile], window: Window, piece: Piece | None) -> None:
    """Records count only if their file is still the version that was planned."""

    def check(index: int) -> None:
        file = files[index]
        finished = window.next is None or index < window.next.file
        part = (piece.index, piece.count) if piece else (0, 1)
        if finished and (found := digest(file, job.input, *part)):
            window.digests[index] = found
        entry = storage_for(file.url, job.input.storage_options).stat(file.url)
        if entry is None or entry.content_tag != file.content_tag:
            window.give_up(index, "it changed or was removed while it was being read")
            if window.next and not finished:
                window.next = Cursor(index + 1)

    in_parallel(check, list(window.records))


def digest(file: InputFile, spec: InputSpec, index: int, count: int) -> str:
    """Hashes one of `count` equal stretches of a local file. A bucket may have its own checksum."""
    if file.url.startswith(HUB):  # a commit's files never change
        return ""
    if not is_local(file.url):
        return bucket_for(file.url, spec.storage_options).checksum(file.url, file.content_tag)
    start, end = (file.size * n // count for n in (index, index + 1))
    hashed = hashlib.sha256()
    try:
        with open(file.url, "rb") as stream:
            stream.seek(start)
            while block := stream.read(min(1 << 20, end - stream.tell())):
                hashed.update(block)
    except OSError:
        return ""
    return hashed.hexdigest()[:32]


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
