"""Counts what `plan` reports, one window at a time."""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from batchgen.jsontext import JsonObject
from batchgen.order.cutting import order_requests
from batchgen.order.duplicates import find_duplicates
from batchgen.planning.ceiling import ceiling, count_request
from batchgen.planning.distinct import DistinctSum, hash_of
from batchgen.planning.field_order import FieldOrders
from batchgen.planning.repeats import Repeats
from batchgen.planning.report import EXAMPLES, PlanReport, Spot
from batchgen.planning.tokens import Tokenizer, TokenizerSource
from batchgen.records import PROGRAM, ErrorCode, InvalidRecord, Record
from batchgen.render.windows import Window
from batchgen.requests.kinds import KINDS
from batchgen.results import histogram
from batchgen.spec.job import Job
from batchgen.state.documents import InputFile, Order

_CACHE_BLOCK_TOKENS = 16
_BATCH = 256
_BATCH_BYTES = 1 << 20
_ROOM_FOR_UNLIMITED_ANSWER = 1024
_USUAL_CHARS_IN_TOKEN = 4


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
    # These are the tokens that ordering within windows leaves to compute, each block counted once.
    new_tokens: DistinctSum = field(default_factory=DistinctSum)
    field_orders: FieldOrders = field(default_factory=FieldOrders)
    notes: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Counts") -> None:
        self.totals += other.totals
        self.errors += other.errors
        self.lengths += other.lengths
        self.longest_prompt = max(self.longest_prompt, other.longest_prompt)
        self.longest_request = max(self.longest_request, other.longest_request)
        self.invalid_examples = _first(self.invalid_examples + other.invalid_examples)
        self.too_long_examples = _first(self.too_long_examples + other.too_long_examples)
        self.unreadable += other.unreadable
        self.notes = other.notes | self.notes
        self.new_tokens.add(other.new_tokens)
        self.field_orders.add(other.field_orders)

    def report(
        self,
        job: Job,
        files: int,
        source: TokenizerSource,
        repeats: Repeats,
        order: Order,
        estimate: float | None,
    ) -> PlanReport:
        """`estimate` is the sample's figure for what `job` saves. Counted tokens replace it."""
        totals, counted = self.totals, source.name is not None
        warnings = [*filter(None, [source.why_not]), *self.notes.values()]
        if totals["other_models"]:
            warnings.append(
                f"{totals['other_models']:,} records name another model than the job's."
            )
        if counted and totals["with_media"]:
            warnings.append(
                f"The tokens of {totals['with_media']:,} records' images are not counted."
            )
        if totals["recordings"]:
            warnings.append(f"The tokens of {totals['recordings']:,} recordings are not counted.")
        shared = totals["shared_tokens"]
        if totals["new_tokens"] and totals["windows"] > 1:
            repeated = max(0, totals["new_tokens"] - self.new_tokens.total)
            estimate = round(repeated / totals["new_tokens"], 2)
            shared += round(repeated) * (order == "job")
        chars = totals["chars"] if counted else totals["bytes"]
        tokens = totals["tokens"] if counted else chars // _USUAL_CHARS_IN_TOKEN
        if advice := self.field_orders.advice(chars, tokens):
            warnings.append(
                f"request.prompt has `{advice.before}` before `{advice.field}`, which more records "
                f"share. With `{advice.field}` first, about {advice.tokens:,} more prompt tokens "
                f"({advice.tokens / max(1, tokens):.0%}) would come from the cache. "
                "That may change answers, so the prompt was left as it is."
            )
        most, about_most = ceiling(job, totals, counted)
        has_price = most and job.engine.price_per_million_tokens
        return PlanReport(
            files=files,
            records=totals["records"],
            invalid=self.errors.total(),
            errors=dict(self.errors),
            invalid_examples=self.invalid_examples,
            duplicate_ids=repeats.ids,
            duplicate_id_examples=repeats.id_examples,
            identical_requests=totals["identical"] + repeats.requests,
            prompt_tokens=totals["tokens"] if counted else None,
            longest_prompt=self.longest_prompt if counted else None,
            prompt_lengths=histogram.buckets(self.lengths),
            max_model_len=source.max_length,
            too_long=totals["too_long"] if counted and source.max_length else None,
            too_long_examples=self.too_long_examples,
            prefix_saving=shared / totals["tokens"] if totals["tokens"] else None,
            suggested_max_model_len=-(-self.longest_request // 256) * 256 or None,
            unreadable=sorted(set(self.unreadable)),
            warnings=warnings + about_most,
            order=order,
            order_saving=estimate,
            template_advice=advice,
            most_tokens=most.tokens if most else None,
            most_cost=most.cost(job.engine) if most and has_price else None,
        )


def count_window(
    job: Job, source: TokenizerSource, files: list[InputFile], window: Window
) -> tuple[Counts, list[bytes]]:
    """Also returns the distinct requests, which a duplicate in another window could join."""
    records = window.all_records()
    lines = itertools.chain.from_iterable(window.lines.values())
    line_of = {
        (record.source, record.row): line for record, line in zip(records, lines, strict=True)
    }
    counts = Counts(unreadable=[f"{files[n].url}: {why}." for n, why in window.unreadable.items()])
    requests, answers = find_duplicates(records, deduplicate=True)
    counts.totals.update(
        windows=bool(records),
        records=len(records),
        identical=len(records) - len(requests),
        other_models=window.other_models,
        bytes=sum(len(record.body) for record in records),
        recordings=sum(record.kind == "transcription" for record in records if record.body),
    )
    firsts = (r[0] for r, a in zip(requests, answers, strict=True) if a.is_deterministic)
    mergeable = [first.kind.encode() + first.body for first in firsts]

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
        for first, times in ((same[0], len(same)) for same in requests if _is_countable(same[0])):
            body = msgspec.json.decode(first.body)
            count_request(counts.totals, first.kind, body, times, len(first.body), None)
        return counts, mergeable
    tokenizer = Tokenizer(job, source)
    cache = _Cache()
    places = order_requests(requests, answers)
    written = [requests[item] for item, _ in places if _is_countable(requests[item][0])]
    for same_request, body, chars, prompts in _tokenized(tokenizer, written):
        if isinstance(prompts, InvalidRecord):
            invalid(same_request, ErrorCode.BAD_REQUEST.value, str(prompts))
            continue
        longest = max(map(len, prompts))
        answer = KINDS[same_request[0].kind].answer_tokens(body)
        length, times = sum(map(len, prompts)), len(same_request)
        left = source.max_length and source.max_length - min(map(len, prompts))
        count_request(counts.totals, same_request[0].kind, body, times, length, left)
        counts.totals["tokens"] += length * times
        counts.totals["chars"] += chars * len(same_request)
        counts.totals["shared_tokens"] += cache.take(body["model"], prompts[0])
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
    counts.totals["new_tokens"] = sum(cache.lengths)
    counts.new_tokens = DistinctSum(cache.hashes, cache.lengths)
    return counts, mergeable


def _is_countable(record: Record) -> bool:
    return bool(record.body) and record.kind not in ("transcription", PROGRAM)


class _Cache:
    """Follows a prefix cache that holds the prompt before, and notes each block that it lacks."""

    def __init__(self) -> None:
        self._previous: list[int] = []
        self._chain = [0]  # the hash of the model, and then of each longer prefix
        self.hashes, self.lengths = array("q"), array("b")

    def take(self, model: str, prompt: list[int]) -> int:
        """Returns the cached tokens: whole blocks, short of the last token."""
        shared, step, root = 0, _CACHE_BLOCK_TOKENS, hash_of(model.encode())
        previous = self._previous if root == self._chain[0] else []
        while (end := shared + step) < len(prompt) and previous[shared:end] == prompt[shared:end]:
            shared = end
        self._previous, self._chain = prompt, [root, *self._chain[1 : shared // step + 1]]
        for start in range(shared, len(prompt), step):
            block = prompt[start : start + step]
            self._chain.append(hash((self._chain[-1], *block)))
            self.hashes.append(self._chain[-1])
            self.lengths.append(len(block))
        return shared


def _tokenized(
    tokenizer: Tokenizer, requests: list[list[Record]]
) -> Iterator[tuple[list[Record], JsonObject, int, list[list[int]] | InvalidRecord]]:
    """Yields each request with its body, its prompts' characters, and their tokens."""
    for kind, of_kind in itertools.groupby(requests, lambda same_request: same_request[0].kind):
        while batch := list(_next_batch(of_kind)):
            rendered = []
            for same_request in batch:
                body = msgspec.json.decode(same_request[0].body)
                try:
                    rendered.append((same_request, body, tokenizer.texts(kind, body)))
                except InvalidRecord as error:
                    yield same_request, body, 0, error
            texts = [text for *_, found in rendered for text in found if isinstance(text, str)]
            encoded = iter(tokenizer.encode(texts, kind) if texts else ())
            for same_request, body, found in rendered:
                prompts = [next(encoded) if isinstance(text, str) else text for text in found]
                yield same_request, body, sum(map(len, found)), prompts


def _next_batch(requests: Iterator[list[Record]]) -> Iterator[list[Record]]:
    """A tokenizer takes about a hundred times its texts' bytes."""
    size = 0
    for same_request in itertools.islice(requests, _BATCH):
        yield same_request
        if (size := size + len(same_request[0].body)) > _BATCH_BYTES:
            return


def _first(spots: list[Spot]) -> list[Spot]:
    return sorted(spots, key=lambda spot: (spot.source, spot.line))[:EXAMPLES]
