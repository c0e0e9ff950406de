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
_DIGEST_BLOCK_BYTES = 1 << 20


@dataclass
class Window:
    """Holds the records that are ordered together. Each dict's key is the index of a file."""

    records: dict[int, list[Record]] = field(default_factory=dict)
    lines: dict[int, list[int]] = field(default_factory=dict)  # where each record starts
    unreadable: dict[int, str] = field(default_factory=dict)  # the reason
    digests: dict[int, str] = field(default_factory=dict)  # of the files that end in this window
    without_items: dict[int, int] = field(default_factory=dict)  # counts empty `input.each` lists
    input_bytes: int = 0
    other_models: int = 0  # records that named the job's model by another name
    next: Cursor | None = None  # where the next window starts; None after the last
    share_read: float = 1  # of the group of files, or of the piece

    def all_records(self) -> list[Record]:
        return [record for records in self.records.values() for record in records]

    def give_up(self, index: int, reason: str) -> None:
        """Drops a file's records, since their answers would be dropped once it is mended."""
        self.records.pop(index, None)
        self.lines.pop(index, None)
        self.without_items.pop(index, None)
        self.unreadable[index] = reason


def read_windows(
    job: Job,
    files: list[InputFile],
    start: Cursor,
    skip: frozenset[str] = frozenset(),
    piece: Piece | None = None,
    renderer: Renderer | None = None,
    rules: ReadingRules = DEFAULT_RULES,
) -> Iterator[Window]:
    """Reads from `start` on, but not the files whose URLs are in `skip`. Yields at least once."""
    reader = _WindowReader(job, files, piece, renderer or Renderer(job), rules)
    yield from reader.read(start, skip)


class _WindowReader:
    def __init__(
        self,
        job: Job,
        files: list[InputFile],
        piece: Piece | None,
        renderer: Renderer,
        rules: ReadingRules,
    ) -> None:
        self._job = job
        self._files = files
        self._piece = piece
        self._renderer = renderer
        self._rules = rules
        self._open_window()

    def read(self, start: Cursor, skip: frozenset[str]) -> Iterator[Window]:
        files = self._files
        indexes = [index for index in range(start.file, len(files)) if files[index].url not in skip]
        contents = _prefetch(self._job, [files[index] for index in indexes])
        for index, content in zip(indexes, contents, strict=True):
            cursor = start if index == start.file else Cursor(index)
            file = OpenFile(files[index], self._job.input, self._renderer, content, self._piece)
            try:
                yield from self._read_file(file, cursor)
            except UnreadableFileError as error:
                # Giving up on a file that was begun by a guess would cost the answers that it has.
                is_begun = bool(cursor.row or self._piece)
                was_guessed = isinstance(error, DoubtfulFileError) and self._rules.may_have_guessed
                if is_begun and was_guessed:
                    raise UsageError(
                        f"{file.file.url}: {error}.\nFinished records are saved. With the setting "
                        "that it was read by so far, the job goes on at the same record."
                    ) from None
                self._window.give_up(index, str(error))
        yield self._close_window(None)

    def _read_file(self, file: OpenFile, start: Cursor) -> Iterator[Window]:
        """Adds the file's records to the open window, and yields each window that fills up."""
        index = start.file
        records = self._window.records.setdefault(index, [])
        lines = self._window.lines.setdefault(index, [])
        for record, line, row, resume_at in self._render_file(file, start):
            records.append(record)
            lines.append(line)
            self._record_count += 1
            self._record_bytes += record.size
            if self._record_count < WINDOW_RECORDS and self._record_bytes < WINDOW_BYTES:
                continue

            self._window.share_read = _share_read(self._files, index, file, row + 1)
            if resume_at is None:
                lines_read, offset = file.position()
                resume_at = Cursor(index, row + 1, lines_read, offset)
            yield self._close_window(resume_at)
            gave_up = index in self._window.unreadable
            self._open_window()
            if gave_up:
                return
            records = self._window.records.setdefault(index, [])
            lines = self._window.lines.setdefault(index, [])

    def _render_file(
        self, file: OpenFile, cursor: Cursor
    ) -> Iterator[tuple[Record, int, int, Cursor | None]]:
        """Yields each record, its line, its row in the file, and where to resume after it.

        That cursor is None if the job selects nothing: the file's position then says it all.
        """
        renderer = self._renderer
        source = file.file.url
        index = cursor.file
        selector = Selector(self._job, renderer, file.file, cursor.extra_rows, self._rules)
        for file_row, raw in enumerate(read_records(file, cursor), cursor.row):
            self._window.input_bytes += raw.size
            if selector.is_no_op:
                yield renderer.render(raw, source, file_row), raw.line, file_row, None
                continue

            selected = selector.select(raw, file_row)
            if selector.had_no_items:
                counts = self._window.without_items
                counts[index] = counts.get(index, 0) + 1
            id_row = file_row if selector.shares_ids else None
            lines_read, offset = file.position()
            next_row = Cursor(
                index, file_row + 1, lines_read, offset, extra_rows=selector.extra_rows
            )
            # An earlier window may have taken some of this row's items or chunks.
            taken = cursor.pieces
            for row, selected_raw in selected[taken:]:
                taken += 1
                resume_at = next_row if taken == len(selected) else replace(cursor, pieces=taken)
                record = renderer.render(selected_raw, source, row, id_row)
                yield record, raw.line, file_row, resume_at
            cursor = next_row

    def _open_window(self) -> None:
        self._window = Window()
        self._record_count = 0
        self._record_bytes = 0

    def _close_window(self, next_start: Cursor | None) -> Window:
        window = self._window
        window.next = next_start
        window.other_models = self._renderer.other_models
        self._renderer.other_models = 0
        in_parallel(self._verify_file, list(window.records))
        return window

    def _verify_file(self, index: int) -> None:
        """Gives up on a file that is no longer the version that was listed. Notes its digest."""
        window = self._window
        spec = self._job.input
        file = self._files[index]
        is_finished = window.next is None or index < window.next.file
        if is_finished:
            if self._piece:
                file_digest = digest(file, spec, self._piece.index, self._piece.count)
            else:
                file_digest = digest(file, spec, 0, 1)
            if file_digest:
                window.digests[index] = file_digest
        entry = storage_for(file.url, spec.storage_options).stat(file.url)
        if entry is None or entry.content_tag != file.content_tag:
            window.give_up(index, "it changed or was removed while it was being read")
            if not is_finished:
                window.next = Cursor(index + 1)


def _share_read(files: list[InputFile], index: int, file: OpenFile, rows: int) -> float:
    if piece := file.piece:
        if piece.unit == "rows":
            reached = rows
        else:
            _, reached = file.position()
        return min(1, (reached - piece.start) / (piece.end - piece.start))
    sizes = [stored.size for stored in files]
    bytes_read = sum(sizes[:index]) + file.stored.tell()
    return bytes_read / max(1, sum(sizes))


def digest(file: InputFile, spec: InputSpec, index: int, count: int) -> str:
    """Hashes one of `count` equal stretches of a local file, or returns a bucket's own checksum.

    Returns "" if there is none to be had.
    """
    if file.url.startswith(HUB):  # a commit's files never change
        return ""
    if not is_local(file.url):
        return bucket_for(file.url, spec.storage_options).checksum(file.url, file.content_tag)
    start = file.size * index // count
    end = file.size * (index + 1) // count
    hashed = hashlib.sha256()
    try:
        with open(file.url, "rb") as stream:
            stream.seek(start)
            while block := stream.read(min(_DIGEST_BLOCK_BYTES, end - stream.tell())):
                hashed.update(block)
    except OSError:
        return ""
    return hashed.hexdigest()[:32]


def _prefetch(job: Job, files: list[InputFile]) -> Iterator[bytes | None]:
    """Yields the content of each small remote file, and None for any other file."""

    def fetch(file: InputFile) -> bytes | None:
        if file.size > _SMALL_FILE_BYTES or is_local(file.url):
            return None
        try:
            return storage_for(file.url, job.input.storage_options).read(file.url)
        except AccessDeniedError:  # the file's source meets this too, and names the file
            return None

    with ThreadPoolExecutor(_FETCH_AHEAD) as pool:
        ahead: deque[Future[bytes | None]] = deque()
        for file in files:
            ahead.append(pool.submit(fetch, file))
            if len(ahead) > _FETCH_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
