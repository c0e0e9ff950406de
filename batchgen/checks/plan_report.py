"""Counts what `plan` reports, one window at a time."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
from pydantic import BaseModel

from batchgen.checks.tokens import Tokenizer, TokenizerSource
from batchgen.jsontext import JsonObject
from batchgen.prepare.cutting import order_requests
from batchgen.prepare.duplicates import find_duplicates
from batchgen.prepare.windows import Window
from batchgen.records import ErrorCode, InvalidRecord, Record
from batchgen.requests.kinds import KINDS
from batchgen.results import histogram
from batchgen.results.histogram import Bucket
from batchgen.spec.job import Job
from batchgen.state.documents import InputFile

EXAMPLES = 5
_CACHE_BLOCK_TOKENS = 16
_BATCH = 256
_ROOM_FOR_UNLIMITED_ANSWER = 1024


@dataclass(frozen=True)
class Spot:
    """Names a place in the input, and what is to be said of it."""

    source: str
    line: int
    id: str
    message: str


class PlanReport(BaseModel):
    """Holds what `batchgen plan` found. Token figures are None if no tokenizer could be had."""

    files: int
    records: int
    invalid: int
    errors: dict[str, int]
    invalid_examples: list[Spot]
    duplicate_ids: int
    duplicate_id_examples: list[Spot]
    identical_requests: int
    prompt_tokens: int | None
    longest_prompt: int | None
    prompt_lengths: list[Bucket]
    max_model_len: int | None
    too_long: int | None
    too_long_examples: list[Spot]
    prefix_saving: float | None
    suggested_max_model_len: int | None
    unreadable: list[str]
    warnings: list[str]


@dataclass
class Counts:
    totals: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)
    longest_prompt: int = 0
    longest_request: int = 0
    invalid_examples: list[Spot] = field(default_factory=list)
    too_long_examples: list[Spot] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)

    def add(self, other: "Counts") -> None:
        self.totals += other.totals
        self.errors += other.errors
        self.lengths += other.lengths
        self.longest_prompt = max(self.longest_prompt, other.longest_prompt)
        self.longest_request = max(self.longest_request, other.longest_request)
        self.invalid_examples = _first(self.invalid_examples + other.invalid_examples)
        self.too_long_examples = _first(self.too_long_examples + other.too_long_examples)
        self.unreadable += other.unreadable

    def report(
        self, files: int, source: TokenizerSource, duplicates: tuple[int, list[Spot]]
    ) -> PlanReport:
        totals, counted = self.totals, source.name is not None
        warnings = [source.why_not] if source.why_not else []
        if totals["other_models"]:
            warnings.append(
                f"{totals['other_models']:,} records name another model than the job's."
            )
        if counted and totals["with_media"]:
            warnings.append(
                f"The tokens of {totals['with_media']:,} records' images are not counted."
            )
        return PlanReport(
            files=files,
            records=totals["records"],
            invalid=self.errors.total(),
            errors=dict(self.errors),
            invalid_examples=self.invalid_examples,
            duplicate_ids=duplicates[0],
            duplicate_id_examples=duplicates[1],
            identical_requests=totals["identical"],
            prompt_tokens=totals["tokens"] if counted else None,
            longest_prompt=self.longest_prompt if counted else None,
            prompt_lengths=histogram.buckets(self.lengths),
            max_model_len=source.max_length,
            too_long=totals["too_long"] if counted and source.max_length else None,
            too_long_examples=self.too_long_examples,
            prefix_saving=totals["shared_tokens"] / totals["tokens"] if totals["tokens"] else None,
            suggested_max_model_len=-(-self.longest_request // 256) * 256 or None,
            unreadable=sorted(self.unreadable),
            warnings=warnings,
        )


def count_window(
    job: Job, source: TokenizerSource, files: list[InputFile], window: Window
) -> Counts:
    records = window.all_records()
    lines = itertools.chain.from_iterable(window.lines.values())
    line_of = {
        (record.source, record.row): line for record, line in zip(records, lines, strict=True)
    }
    counts = Counts(unreadable=[f"{files[n].url}: {why}." for n, why in window.unreadable.items()])
    requests, answers = find_duplicates(records, deduplicate=True)
    counts.totals.update(
        records=len(records),
        identical=len(records) - len(requests),
        other_models=window.other_models,
    )

    def spots(same_request: list[Record], message: str) -> list[Spot]:
        return [
            Spot(r.source, line_of[r.source, r.row], r.id, message) for r in same_request[:EXAMPLES]
        ]

    def invalid(same_request: list[Record], code: str, message: str) -> None:
        counts.errors[code] += len(same_request)
        counts.invalid_examples = _first(counts.invalid_examples + spots(same_request, message))

    for same_request in requests:
        if same_request[0].error_code:
            invalid(same_request, same_request[0].error_code, same_request[0].error_message or "")
    if source.name is None:
        return counts
    tokenizer = Tokenizer(job, source)
    previous: list[int] = []
    places = order_requests(requests, answers)
    ordered = [requests[place.item] for place in places if requests[place.item][0].body]
    for same_request, body, prompts in _tokenized(tokenizer, ordered):
        if isinstance(prompts, InvalidRecord):
            invalid(same_request, ErrorCode.BAD_REQUEST.value, str(prompts))
            continue
        longest = max(map(len, prompts))
        answer = KINDS[same_request[0].kind].answer_tokens(body)
        counts.totals["tokens"] += sum(map(len, prompts)) * len(same_request)
        counts.totals["shared_tokens"] += _shared_tokens(previous, prompts[0])
        counts.totals["with_media"] += b'"image_url"' in same_request[0].body
        counts.lengths[histogram.bucket_of(longest)] += len(same_request)
        counts.longest_prompt = max(counts.longest_prompt, longest)
        room = _ROOM_FOR_UNLIMITED_ANSWER if answer is None else answer
        counts.longest_request = max(counts.longest_request, longest + room)
        if source.max_length and longest + (1 if answer is None else answer) > source.max_length:
            counts.totals["too_long"] += len(same_request)
            message = f"{longest:,} tokens" + (f", and {answer:,} for the answer" if answer else "")
            counts.too_long_examples = _first(
                counts.too_long_examples + spots(same_request, message)
            )
        previous = prompts[0]
    return counts


def _tokenized(
    tokenizer: Tokenizer, requests: list[list[Record]]
) -> Iterator[tuple[list[Record], JsonObject, list[list[int]] | InvalidRecord]]:
    for kind, of_kind in itertools.groupby(requests, lambda same_request: same_request[0].kind):
        while batch := list(itertools.islice(of_kind, _BATCH)):
            rendered = []
            for same_request in batch:
                body = msgspec.json.decode(same_request[0].body)
                try:
                    rendered.append((same_request, body, tokenizer.texts(kind, body)))
                except InvalidRecord as error:
                    yield same_request, body, error
            texts = [text for *_, found in rendered for text in found if isinstance(text, str)]
            encoded = iter(tokenizer.encode(texts, kind) if texts else ())
            for same_request, body, found in rendered:
                yield (
                    same_request,
                    body,
                    [next(encoded) if isinstance(t, str) else t for t in found],
                )


def _shared_tokens(a: list[int], b: list[int]) -> int:
    """Counts whole cache blocks only. An engine always computes a prompt's last token."""
    shared, step = 0, _CACHE_BLOCK_TOKENS
    while shared + step < len(b) and a[shared : shared + step] == b[shared : shared + step]:
        shared += step
    return shared


def _first(spots: list[Spot]) -> list[Spot]:
    return sorted(spots, key=lambda spot: (spot.source, spot.line))[:EXAMPLES]
