"""Applies `input.where`, `each`, `chunk` and `sample`, in that order, to each record."""

import hashlib
import re

from msgspec.structs import replace

from batchgen import jsontext
from batchgen.records import InvalidRecord
from batchgen.render import chunking
from batchgen.render.prompts import items_in, reach
from batchgen.render.renderer import Renderer
from batchgen.sources.base import RawRecord
from batchgen.spec.job import InputSpec, Job, SampleSpec
from batchgen.state.documents import DEFAULT_RULES, InputFile, ReadingRules

# This many rows are set aside for the items and chunks of each row of an earlier job.
_STRIDE = 1_000_000


def stride_of(spec: InputSpec) -> int:
    """So a record's `row` tells which earlier row it came from, however the others change."""
    return _STRIDE if spec.splits_records else 1


class Selector:
    """Serves one file. A sample by count must have been turned into one by fraction."""

    def __init__(
        self,
        job: Job,
        renderer: Renderer,
        file: InputFile,
        extra_rows: int = 0,
        rules: ReadingRules = DEFAULT_RULES,
    ) -> None:
        self._spec, self._renderer, self._file = job.input, renderer, file
        self._tokenizer = chunking.tokenizer_of(job) if job.input.chunk else None
        self.extra_rows = extra_rows
        spec = job.input
        self._keeps_blank_chunks = rules.keeps_blank_chunks
        self.shares_ids = spec.splits_records and not rules.gives_pieces_own_ids
        self.had_no_items = False  # the latest record's list was empty
        self.is_idle = not (spec.where or spec.splits_records or spec.sample or file.origin)
        # The sample must not change when the input is moved as a whole.
        path = job.input.path[min(file.rank, len(job.input.path) - 1)]
        root = re.sub(r"/[^/]*[*?\[].*", "", path)
        self._name = f"{file.rank}:{file.url.removeprefix(root)}"

    def select(self, raw: RawRecord, row: int) -> list[tuple[int, RawRecord]]:
        """Returns the records that the file's `row`-th makes, with their rows. Render them next."""
        row = (raw.line - 1) * stride_of(self._spec) if raw.is_result else row + self.extra_rows
        self.had_no_items = False
        if not self._renderer.keeps(raw, self._file.url):
            return []
        made = [piece for item in self._items(raw) for piece in self._chunks(item)]
        if raw.is_result and len(made) > _STRIDE:
            problem = f"The row has over {_STRIDE:,} items or chunks."
            made = [RawRecord({"id": raw.fields["id"]}, problem, raw.line, raw.size)]
        found = list(enumerate(made, row))
        self.extra_rows += len(found) - 1
        if (sample := self._spec.sample) and sample.fraction:
            return [pair for pair in found if self.draw(pair[0]) < sample.fraction]
        return found

    def draw(self, row: int) -> float:
        """Returns the row's lot, from 0 to 1. A sample is the rows with the lowest."""
        assert self._spec.sample
        key = f"{self._spec.sample.seed}:{row}:{self._name}".encode(errors="replace")
        return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / 2**53

    def _items(self, raw: RawRecord) -> list[RawRecord]:
        """A record that has no list stays one, which its rendering finds invalid."""
        if self._spec.each is None or raw.problem:
            return [raw]
        try:
            items = items_in(self._renderer.fields(raw, self._file.url), self._spec.each)
        except InvalidRecord:
            return [raw]
        if not items:
            self.had_no_items = True
            self._renderer.note("each", f"A record whose `{self._spec.each}` is empty has no row.")
        return [
            replace(raw, fields=raw.fields | {"item": item, "item_index": n})
            for n, item in enumerate(items)
        ]

    def _chunks(self, raw: RawRecord) -> list[RawRecord]:
        spec = self._spec.chunk
        if spec is None or raw.problem:
            return [raw]
        if (text := reach(self._renderer.fields(raw, self._file.url), spec.field)) is None:
            return [raw]
        text = jsontext.as_text(text)
        pieces = list(chunking.chunks(text, self._tokenizer, spec.tokens, spec.overlap))
        if not self._keeps_blank_chunks:
            pieces = chunking.without_blanks(pieces)
        return [
            replace(raw, fields=raw.fields | {"chunk": piece, "chunk_index": n, "chunk_start": at})
            for n, (at, piece) in enumerate(pieces)
        ]


def with_fraction(job: Job, fraction: float | None) -> Job:
    if fraction is None or job.input.sample is None:
        return job
    sample = SampleSpec(fraction=fraction, seed=job.input.sample.seed)
    return job.model_copy(update={"input": job.input.model_copy(update={"sample": sample})})
