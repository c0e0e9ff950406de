"""Reads each file as one record. One that gives no text is an invalid record, with its path."""

import posixpath
import re
from collections.abc import Iterator

from batchgen import jsontext
from batchgen.errors import UnreadableFileError
from batchgen.sources import archives, listing
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.sources.conversion.process import convert
from batchgen.sources.conversion.result import Converted
from batchgen.sources.streams import MAX_RECORD_BYTES
from batchgen.spec.job import InputSpec
from batchgen.state.documents import Cursor
from batchgen.storage.opening import storage_for

# Windows hides these, and Hadoop marks a bucket's folders with the last.
_HIDDEN = re.compile(r"/(~\$[^/]*|thumbs\.db|desktop\.ini)$|_\$folder\$$", re.I)
_TEXT_EXTENSIONS = (
    "txt",
    "text",
    "md",
    "markdown",
    "mdx",
    "rst",
    "htm",
    "html",
    "xhtm",
    "xhtml",
    "csv",
    "tsv",
)
# Files of these kinds are converted to text.
_RICH_EXTENSIONS = (
    "pdf",
    "doc",
    "docx",
    "odt",
    "rtf",
    "epub",
    "ppt",
    "pptx",
    "odp",
    "xls",
    "xlsx",
    "ods",
)
_RICH_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf")
_SIGNATURE_BYTES = 8
_MAX_NAMED_RUNS = 20
_MIN_PAGES_IN_RANGE = 4  # a shorter run of pages is listed page by page


def is_document(url: str) -> bool:
    return _extension(url) in _TEXT_EXTENSIONS + _RICH_EXTENSIONS


class Documents(Source):
    lists_empty_files = True

    def list_files(self, path: str, spec: InputSpec) -> listing.Matches:
        return listing.match(storage_for(path, spec.storage_options), path, _HIDDEN)

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        return 1

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        if start.row:
            return
        url = file.file.url
        converted = _converted(file)
        if problem := _problem(converted, file.spec):
            message = f"The document cannot be read: {problem}."
            yield RawRecord({"path": url}, message, line=1, size=1)
            return
        if converted.scanned_pages:
            file.note("scan", f"OCR is needed for {_page_list(converted.scanned_pages)}.")
        text = jsontext.clean(converted.text)
        yield RawRecord({"text": text, "path": url}, None, line=1, size=len(text))


def _extension(url: str) -> str:
    return posixpath.splitext(url)[1].removeprefix(".").lower()


def _converted(file: OpenFile) -> Converted:
    """Returns the file's text or its problem. A storage error is raised: it is not the file's."""
    if not file.file.size:
        return Converted(problem="it is empty")
    extension = _extension(file.file.url)
    start = file.stored.read(_SIGNATURE_BYTES)
    is_rich = extension in _RICH_EXTENSIONS or start.startswith(_RICH_SIGNATURES)
    if not is_rich and extension not in _TEXT_EXTENSIONS:
        return Converted(problem="it is of a kind that is not read. Convert it to text or PDF")
    max_bytes = archives.MAX_BYTES if is_rich else MAX_RECORD_BYTES
    if file.file.size > max_bytes:
        return Converted(problem=f"it is over the limit of {max_bytes >> 20} MiB. Split it")
    data = start + file.stored.read()
    if is_rich:
        return convert(data, extension)
    return _decoded(file.reopened(data))


def _decoded(file: OpenFile) -> Converted:
    texts = []
    try:
        for text, problem in file.lines:
            if problem or file.lines.offset > MAX_RECORD_BYTES:
                return Converted(problem=f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB")
            texts.append(text)
    except (UnreadableFileError, OSError) as error:
        return Converted(problem=str(error))
    return Converted("".join(texts))


def _problem(converted: Converted, spec: InputSpec) -> str | None:
    if converted.problem:
        return converted.problem
    if converted.scanned_pages:
        cause = f"it has scans or other pictures of text, on {_page_list(converted.scanned_pages)}"
        if not converted.text:
            return f"{cause}, and no text. Run OCR on it first"
        if not spec.allow_scanned_pages:
            advice = "Run OCR on it first, or set input.allow_scanned_pages to send the rest"
            return f"{cause}. {advice}"
    if not converted.text:
        return "it has no text. If it holds a scan, run OCR on it first"
    return None


def _page_list(pages: tuple[int, ...]) -> str:
    """Returns words such as `pages 2, 5-9`."""
    runs: list[list[int]] = []  # of consecutive pages
    for page in pages:
        if runs and runs[-1][-1] == page - 1:
            runs[-1].append(page)
        else:
            runs.append([page])
    names = []
    for run in runs[:_MAX_NAMED_RUNS]:
        if len(run) >= _MIN_PAGES_IN_RANGE:
            names.append(f"{run[0]}-{run[-1]}")
        else:
            names.extend(map(str, run))
    if len(runs) > _MAX_NAMED_RUNS:
        names.append("and more")
    noun = "page" if len(pages) == 1 else "pages"
    return f"{noun} {', '.join(names)}"
