"""Applies `input.where`, `each`, `chunk` and `sample`, in that order, to each record."""

import hashlib
import re

from msgspec.structs import replace

from batchgen import jsontext
from batchgen.records import InvalidRecord
from batchgen.render import chunking
from batchgen.render.field_values import items_in, value_at
from batchgen.render.renderer import Renderer
from batchgen.sources.base import RawRecord
from batchgen.spec.job import InputSpec, Job, SampleSpec
from batchgen.state.documents import DEFAULT_RULES, InputFile, ReadingRules

# This many rows are set aside for the items and chunks of each row of an earlier job.
_STRIDE = 1_000_000
_HASH_BITS = 64
_FLOAT_BITS = 53


def rows_per_result(spec: InputSpec) -> int:
    """Returns how many row numbers are set aside for each row of an earlier job.

    A record's `row` then tells which earlier row it came from, however the others change.
    """
    return _STRIDE if spec.splits_records else 1


class Selector:
    """Selects from one file. Turn a sample by count into one by fraction first: `with_fraction`."""

    def __init__(
        self,
        job: Job,
        renderer: Renderer,
        file: InputFile,
        extra_rows: int = 0,
        rules: ReadingRules = DEFAULT_RULES,
    ) -> None:
        spec = job.input
        self._spec = spec
        self._renderer = renderer
        self._file = file
        self._tokenizer = chunking.tokenizer_of(job) if spec.chunk else None
        self._keeps_blank_chunks = rules.keeps_blank_chunks
        self.extra_rows = extra_rows  # that items and chunks have added in this file so far
        self.shares_ids = spec.splits_records and not rules.gives_pieces_own_ids
        self.had_no_items = False  # the latest record's list was empty
        # If so, every record passes as it is, and there is no need to call `select`.
        self.is_no_op = not (spec.where or spec.splits_records or spec.sample or file.origin)
        # The sample must not change when the input is moved as a whole, so its hash has the file's
        # name from the first wildcard on.
        path = spec.path[min(file.rank, len(spec.path) - 1)]
        root = re.sub(r"/[^/]*[*?\[].*", "", path)
        self._relative_name = f"{file.rank}:{file.url.removeprefix(root)}"

    def select(self, raw: RawRecord, file_row: int) -> list[tuple[int, RawRecord]]:
        """Returns the records that one of the file's makes, each with its row.

        Render them before the next call, which resets the renderer's `where_error`.
        """
        if raw.is_result:
            first_row = (raw.line - 1) * rows_per_result(self._spec)
        else:
            first_row = file_row + self.extra_rows
        self.had_no_items = False
        if not self._renderer.keeps(raw, self._file.url):
            return []

        records: list[RawRecord] = []
        for item in self._items(raw):
            records += self._chunks(item)
        if raw.is_result and len(records) > _STRIDE:
            problem = f"The row has over {_STRIDE:,} items or chunks."
            records = [RawRecord({"id": raw.fields["id"]}, problem, raw.line, raw.size)]
        self.extra_rows += len(records) - 1

        numbered = list(enumerate(records, first_row))
        sample = self._spec.sample
        if sample and sample.fraction:
            fraction = sample.fraction
            return [(row, record) for row, record in numbered if self.sample_key(row) < fraction]
        return numbered

    def sample_key(self, row: int) -> float:
        """Hashes the row to a number from 0 to 1. A sample is the rows with the lowest."""
        assert self._spec.sample
        name = f"{self._spec.sample.seed}:{row}:{self._relative_name}".encode(errors="replace")
        digest = hashlib.blake2b(name, digest_size=_HASH_BITS // 8).digest()
        top_bits = int.from_bytes(digest) >> (_HASH_BITS - _FLOAT_BITS)
        return top_bits / (1 << _FLOAT_BITS)

    def _items(self, raw: RawRecord) -> list[RawRecord]:
        """A record that has no list stays whole, and the renderer then finds it invalid."""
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
            replace(raw, fields=raw.fields | {"item": item, "item_index": index})
            for index, item in enumerate(items)
        ]

    def _chunks(self, raw: RawRecord) -> list[RawRecord]:
        spec = self._spec.chunk
        if spec is None or raw.problem:
            return [raw]
        value = value_at(self._renderer.fields(raw, self._file.url), spec.field)
        if value is None:
            return [raw]
        text = jsontext.as_text(value)
        chunks = list(chunking.chunks(text, self._tokenizer, spec.tokens, spec.overlap))
        if not self._keeps_blank_chunks:
            chunks = chunking.without_blanks(chunks)
        records = []
        for index, (start, chunk) in enumerate(chunks):
            added = {"chunk": chunk, "chunk_index": index, "chunk_start": start}
            records.append(replace(raw, fields=raw.fields | added))
        return records


def with_fraction(job: Job, fraction: float | None) -> Job:
    """Returns the job with its sample drawn by this fraction."""
    if fraction is None or job.input.sample is None:
        return job
    sample = SampleSpec(fraction=fraction, seed=job.input.sample.seed)
    spec = job.input.model_copy(update={"sample": sample})
    return job.model_copy(update={"input": spec})
