"""Reads each text, Markdown, HTML, PDF or Word file as one record."""

import re
from collections.abc import Callable, Iterator

from batchgen import jsontext
from batchgen.errors import BatchgenError, UnreadableFileError, describe
from batchgen.sources import listing
from batchgen.sources.base import OpenFile, RawRecord, Source, unparsed
from batchgen.sources.office_texts import docx_text, pdf_text
from batchgen.sources.streams import MAX_RECORD_BYTES
from batchgen.spec.job import InputSpec
from batchgen.state.documents import Cursor
from batchgen.storage.opening import storage_for

_OTHER_KIND = re.compile(
    r"^(?!.*\.(txt|text|md|markdown|mdx|rst|x?html?|pdf|docx)$)|/~\$[^/]*$", re.I | re.S
)
_OFFICE = {"pdf": pdf_text, "docx": docx_text}


class Documents(Source):
    def list_files(self, path: str, spec: InputSpec) -> listing.Found:
        """A file of another kind is left out even if the path names it."""
        found = listing.match(storage_for(path, spec.storage_options), path, _OTHER_KIND)
        is_other = any(_OTHER_KIND.search(entry.url) for entry in found.files)
        return listing.Found([], found.files) if is_other else found

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        return 1

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        if start.row:
            return
        if text_of := _OFFICE.get(file.file.url.rpartition(".")[2].lower()):
            yield _office_record(file, text_of)
            return
        texts = []
        for text, problem in file.lines:
            if file.lines.offset > MAX_RECORD_BYTES:
                problem = f"takes the file over the limit of {MAX_RECORD_BYTES >> 20} MiB"
            if problem:
                yield unparsed(text[:1000], problem, file.lines.line)
                return
            texts.append(text)
        yield RawRecord({"text": "".join(texts), "path": file.file.url}, None, 1, file.lines.offset)


def _office_record(file: OpenFile, text_of: Callable[[OpenFile], str]) -> RawRecord:
    """One that gives no text is an invalid record, so that it keeps no job from finishing."""
    url = file.file.url
    try:
        if len(text := jsontext.clean(text_of(file))) <= MAX_RECORD_BYTES:
            return RawRecord({"text": text, "path": url}, None, 1, len(text))
        cause = f"its text is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
    except UnreadableFileError as error:
        cause = str(error)
    except BatchgenError:
        raise
    except Exception as error:  # neither library has one class for a broken file
        cause = f"it is damaged, or not what its name says ({describe(error)[:200]})"
    return RawRecord({"path": url}, f"The document cannot be read: {cause}.", 1, 1)
