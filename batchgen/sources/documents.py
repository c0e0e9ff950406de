"""Reads each text, Markdown or HTML file as one record."""

import re
from collections.abc import Iterator

from batchgen.sources import listing
from batchgen.sources.base import OpenFile, RawRecord, Source, unparsed
from batchgen.sources.streams import MAX_RECORD_BYTES
from batchgen.spec.job import InputSpec
from batchgen.state.documents import Cursor
from batchgen.storage.opening import storage_for

_OTHER_KIND = re.compile(r"^(?!.*\.(txt|text|md|markdown|mdx|rst|x?html?)$)", re.I | re.S)


class Documents(Source):
    def list_files(self, path: str, spec: InputSpec) -> listing.Found:
        """A file of another kind is left out even if the path names it."""
        found = listing.match(storage_for(path, spec.storage_options), path, _OTHER_KIND)
        is_other = any(_OTHER_KIND.match(entry.url) for entry in found.files)
        return listing.Found([], found.files) if is_other else found

    def estimate_records(self, file: OpenFile, record_bytes: float) -> float:
        return 1

    def read(self, file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
        if start.row:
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
