"""Counts what `plan` reports, one window at a time."""

import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from batchgen.jsontext import JsonObject
from batchgen.order.cutting import order_requests
from batchgen.order.duplicates import find_duplicates
from batchgen.planning.ceiling import add_to_ceiling, ceiling
from batchgen.planning.distinct import DistinctSum, hash_of
from batchgen.planning.field_order import FieldOrders, TemplateAdvice
from batchgen.planning.repeats import Repeats
from batchgen.planning.report import MAX_EXAMPLES, CascadePlan, PlanReport, Spot
from batchgen.planning.tokens import Tokenizer, TokenizerSource
from batchgen.planning.totals import Totals
from batchgen.records import PROGRAM, ErrorCode, InvalidRecord, Record
from batchgen.render.windows import Window
from batchgen.requests.kinds import KINDS
from batchgen.results import histogram
from batchgen.spec.job import Job
from batchgen.state.documents import InputFile, Order

_CACHE_BLOCK_TOKENS = 16
_MAX_BATCH_REQUESTS = 256
# A tokenizer takes about a hundred times its texts' bytes in memory.
_MAX_BATCH_BYTES = 1 << 20
_ROOM_FOR_UNLIMITED_ANSWER = 1024
_USUAL_CHARS_IN_TOKEN = 4
_MODEL_LEN_MULTIPLE = 256

# The records of a window that have the same request.
_Duplicates = list[Record]


@dataclass
class Counts:
    totals: Totals = field(default_factory=Totals)
    errors: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)  # of prompts, by the histogram's bucket
    longest_prompt: int = 0
    longest_request: int = 0  # with its answer
    invalid_examples: list[Spot] = field(default_factory=list)
    too_long_examples: list[Spot] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    # This is `totals.new_tokens`, with a block that several windows compute counted once.
    distinct_new_tokens: DistinctSum = field(default_factory=DistinctSum)
    field_orders: FieldOrders = field(default_factory=FieldOrders)
    notes: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Counts") -> None:
        self.totals.add(other.totals)
        self.errors += other.errors
        self.lengths += other.lengths
        self.longest_prompt = max(self.longest_prompt, other.longest_prompt)
        self.longest_request = max(self.longest_request, other.longest_request)
        self.invalid_examples = _earliest(self.invalid_examples + other.invalid_examples)
        self.too_long_examples = _earliest(self.too_long_examples + other.too_long_examples)
        self.unreadable += other.unreadable
        self.notes = other.notes | self.notes
        self.distinct_new_tokens.add(other.distinct_new_tokens)
        self.field_orders.add(other.field_orders)

    def report(
        self,
        job: Job,
        files: int,
        source: TokenizerSource,
        repeats: Repeats,
        order: Order,
        order_saving: float | None,
        cascade: CascadePlan | None,
    ) -> PlanReport:
        """`order_saving` is an estimate from a sample. Counted tokens replace it."""
        totals = self.totals
        has_tokenizer = source.name is not None
        shared_tokens = totals.shared_tokens
        if totals.new_tokens and totals.windows > 1:
            # Ordering the whole job saves what more than one window would compute.
            repeated = max(0, totals.new_tokens - self.distinct_new_tokens.total)
            order_saving = round(repeated / totals.new_tokens, 2)
            if order == "job":
                shared_tokens += round(repeated)
        advice, advice_warnings = self._template_advice(has_tokenizer)
        maximum, ceiling_warnings = ceiling(job, totals, has_tokenizer, cascade)
        max_cost = None
        if maximum and job.engine.price_per_million_tokens:
            max_cost = maximum.cost(job)
        return PlanReport(
            files=files,
            records=totals.records,
            invalid=self.errors.total(),
            errors=dict(self.errors),
            invalid_examples=self.invalid_examples,
            duplicate_ids=repeats.ids,
            duplicate_id_examples=repeats.id_examples,
            identical_requests=totals.identical + repeats.requests,
            prompt_tokens=totals.tokens if has_tokenizer else None,
            longest_prompt=self.longest_prompt if has_tokenizer else None,
            prompt_lengths=histogram.buckets(self.lengths),
            max_model_len=source.max_length,
            too_long=totals.too_long if has_tokenizer and source.max_length else None,
            too_long_examples=self.too_long_examples,
            prefix_saving=shared_tokens / totals.tokens if totals.tokens else None,
            suggested_max_model_len=self._suggested_max_model_len(),
            unreadable=sorted(set(self.unreadable)),
            warnings=self._input_warnings(source) + advice_warnings + ceiling_warnings,
            order=order,
            order_saving=order_saving,
            template_advice=advice,
            most_tokens=maximum.tokens if maximum else None,
            most_cost=max_cost,
            cascade=cascade,
            calls_server=job.engine.traits.calls_server,
        )

    def _input_warnings(self, source: TokenizerSource) -> list[str]:
        totals = self.totals
        warnings = []
        if source.why_not:
            warnings.append(source.why_not)
        warnings += self.notes.values()
        if totals.other_models:
            warnings.append(f"{totals.other_models:,} records name another model than the job's.")
        if totals.with_images:
            warnings.append(
                f"The tokens of {totals.with_images:,} records' images are not counted."
            )
        if totals.recordings:
            warnings.append(f"The tokens of {totals.recordings:,} recordings are not counted.")
        return warnings

    def _template_advice(self, has_tokenizer: bool) -> tuple[TemplateAdvice | None, list[str]]:
        """Also returns the advice as a warning."""
        if has_tokenizer:
            chars = self.totals.chars
            tokens = self.totals.tokens
        else:
            chars = self.totals.bytes
            tokens = chars // _USUAL_CHARS_IN_TOKEN
        advice = self.field_orders.advice(chars, tokens)
        if advice is None:
            return None, []
        warning = (
            f"request.prompt has `{advice.before}` before `{advice.field}`, which more records "
            f"share. With `{advice.field}` first, about {advice.tokens:,} more prompt tokens "
            f"({advice.tokens / max(1, tokens):.0%}) would come from the cache. "
            "That may change answers, so the prompt was left as it is."
        )
        return advice, [warning]

    def _suggested_max_model_len(self) -> int | None:
        if not self.longest_request:
            return None
        return math.ceil(self.longest_request / _MODEL_LEN_MULTIPLE) * _MODEL_LEN_MULTIPLE


def count_window(
    job: Job, source: TokenizerSource, files: list[InputFile], window: Window
) -> tuple[Counts, list[bytes]]:
    """Also returns the distinct requests, which a duplicate in another window could join."""
    records = window.all_records()
    requests, answers = find_duplicates(records, deduplicate=True)
    counter = _WindowCounter(window, records)
    counts = counter.counts
    counts.unreadable = [f"{files[index].url}: {why}." for index, why in window.unreadable.items()]
    counts.totals = Totals(
        windows=1 if records else 0,
        records=len(records),
        identical=len(records) - len(requests),
        other_models=window.other_models,
        bytes=sum(len(record.body) for record in records),
        recordings=sum(record.kind == "transcription" for record in records if record.body),
    )
    if job.cascade:
        texts = [record.cheap_text for record in records if record.cheap_text is not None]
        counts.totals.cheap_records = len(texts)
        counts.totals.cheap_bytes = sum(len(text.encode()) for text in texts)
    mergeable = []
    for duplicates, answer in zip(requests, answers, strict=True):
        record = duplicates[0]
        if answer.is_deterministic:
            mergeable.append(record.kind.encode() + record.body)
        if record.error_code:
            counter.count_invalid(duplicates, record.error_code, record.error_message or "")
    if source.name is None:
        counter.count_bytes_as_tokens(requests)
    else:
        tokenizer = Tokenizer(job, source)
        in_order = [requests[index] for index, _ in order_requests(requests, answers)]
        counter.count_tokens(tokenizer, in_order, source.max_length)
    return counts, mergeable


class _WindowCounter:
    def __init__(self, window: Window, records: list[Record]) -> None:
        self.counts = Counts()
        lines = itertools.chain.from_iterable(window.lines.values())
        self._lines = {
            (record.source, record.row): line for record, line in zip(records, lines, strict=True)
        }

    def count_invalid(self, duplicates: _Duplicates, code: str, message: str) -> None:
        counts = self.counts
        counts.errors[code] += len(duplicates)
        spots = self._spots(duplicates, message)
        counts.invalid_examples = _earliest(counts.invalid_examples + spots)

    def count_bytes_as_tokens(self, requests: list[_Duplicates]) -> None:
        """With no tokenizer, only the ceiling is counted."""
        totals = self.counts.totals
        for duplicates in requests:
            record = duplicates[0]
            if _is_countable(record):
                body = msgspec.json.decode(record.body)
                add_to_ceiling(totals, record.kind, body, len(duplicates), len(record.body), None)

    def count_tokens(
        self, tokenizer: Tokenizer, requests: list[_Duplicates], max_length: int | None
    ) -> None:
        """Takes the requests in the order in which they would be sent."""
        counts = self.counts
        totals = counts.totals
        cache = _PrefixCache()
        countable = [duplicates for duplicates in requests if _is_countable(duplicates[0])]
        for duplicates, body, chars, prompts in _tokenized(tokenizer, countable):
            if isinstance(prompts, InvalidRecord):
                self.count_invalid(duplicates, ErrorCode.BAD_REQUEST.value, str(prompts))
                continue
            record = duplicates[0]
            times = len(duplicates)
            lengths = list(map(len, prompts))
            tokens = sum(lengths)
            room = max_length - min(lengths) if max_length else None
            add_to_ceiling(totals, record.kind, body, times, tokens, room)
            totals.tokens += tokens * times
            totals.chars += chars * times
            totals.shared_tokens += cache.take(body["model"], prompts[0])
            if b'"image_url"' in record.body:
                totals.with_images += 1

            longest = max(lengths)
            counts.lengths[histogram.bucket_of(longest)] += times
            counts.longest_prompt = max(counts.longest_prompt, longest)
            answer_tokens = KINDS[record.kind].answer_tokens(body)
            if answer_tokens is None:
                needed = longest + 1
                advisable = longest + _ROOM_FOR_UNLIMITED_ANSWER
            else:
                needed = advisable = longest + answer_tokens
            counts.longest_request = max(counts.longest_request, advisable)
            if max_length and needed > max_length:
                self._count_too_long(duplicates, longest, answer_tokens)
        totals.new_tokens = sum(cache.lengths)
        counts.distinct_new_tokens = DistinctSum(cache.hashes, cache.lengths)

    def _count_too_long(
        self, duplicates: _Duplicates, prompt_tokens: int, answer_tokens: int | None
    ) -> None:
        counts = self.counts
        counts.totals.too_long += len(duplicates)
        message = f"{prompt_tokens:,} tokens"
        if answer_tokens:
            message += f", and {answer_tokens:,} for the answer"
        spots = self._spots(duplicates, message)
        counts.too_long_examples = _earliest(counts.too_long_examples + spots)

    def _spots(self, duplicates: _Duplicates, message: str) -> list[Spot]:
        return [
            Spot(record.source, self._lines[record.source, record.row], record.id, message)
            for record in duplicates[:MAX_EXAMPLES]
        ]


def _is_countable(record: Record) -> bool:
    return bool(record.body) and record.kind not in ("transcription", PROGRAM)


class _PrefixCache:
    """Acts as a prefix cache that holds only the previous prompt, and notes the blocks it lacks."""

    def __init__(self) -> None:
        self._previous: list[int] = []
        self._prefix_hashes = [0]  # of the model, and then of each longer prefix of that prompt
        self.hashes = array("q")
        self.lengths = array("b")

    def take(self, model: str, prompt: list[int]) -> int:
        """Returns how many tokens are cached: whole blocks, and never the prompt's last token."""
        size = _CACHE_BLOCK_TOKENS
        model_hash = hash_of(model.encode())
        cached = 0
        if model_hash == self._prefix_hashes[0]:
            for end in range(size, len(prompt), size):
                if self._previous[cached:end] != prompt[cached:end]:
                    break
                cached = end
        cached_blocks = cached // size
        self._previous = prompt
        self._prefix_hashes = [model_hash, *self._prefix_hashes[1 : cached_blocks + 1]]
        for start in range(cached, len(prompt), size):
            block = prompt[start : start + size]
            prefix_hash = hash((self._prefix_hashes[-1], *block))
            self._prefix_hashes.append(prefix_hash)
            self.hashes.append(prefix_hash)
            self.lengths.append(len(block))
        return cached


def _tokenized(
    tokenizer: Tokenizer, requests: list[_Duplicates]
) -> Iterator[tuple[_Duplicates, JsonObject, int, list[list[int]] | InvalidRecord]]:
    """Yields each request with its body, its prompts' characters, and their tokens or an error."""
    for kind, of_kind in itertools.groupby(requests, lambda duplicates: duplicates[0].kind):
        while batch := _next_batch(of_kind):
            rendered = []
            texts = []  # a prompt that is token ids already is not among them
            for duplicates in batch:
                body = msgspec.json.decode(duplicates[0].body)
                try:
                    prompts = tokenizer.texts(kind, body)
                except InvalidRecord as error:
                    yield duplicates, body, 0, error
                    continue
                rendered.append((duplicates, body, prompts))
                for prompt in prompts:
                    if isinstance(prompt, str):
                        texts.append(prompt)
            encoded = iter(tokenizer.encode(texts, kind) if texts else ())
            for duplicates, body, prompts in rendered:
                ids = [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]
                yield duplicates, body, sum(map(len, prompts)), ids


def _next_batch(requests: Iterator[_Duplicates]) -> list[_Duplicates]:
    batch = []
    size = 0
    for duplicates in itertools.islice(requests, _MAX_BATCH_REQUESTS):
        batch.append(duplicates)
        size += len(duplicates[0].body)
        if size > _MAX_BATCH_BYTES:
            break
    return batch


def _earliest(spots: list[Spot]) -> list[Spot]:
    return sorted(spots, key=lambda spot: (spot.source, spot.line))[:MAX_EXAMPLES]
