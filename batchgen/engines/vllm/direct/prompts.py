"""Turns prompts into token ids in batches, on a thread beside the event loop."""

import asyncio
import copy
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from batchgen.engines.vllm.direct.tokenizing import PrefixTokenizer

# The engine starts on one batch while the next is being made.
_BATCH = 256


@dataclass(frozen=True, eq=False)
class Format:
    """Says how the prompts of one shape become token ids."""

    render: Callable[[list[Any]], list[str]] | None  # None for pairs that the tokenizer joins
    add_special_tokens: bool
    max_chars: int
    max_tokens: int


class PairIds(list[int]):
    __slots__ = ("second_at",)
    second_at: int


class _Order(NamedTuple):
    format: Format
    prompt: Any
    ids: "asyncio.Future[list[int] | None]"


class PromptEncoder:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        """Takes a `transformers` tokenizer, whose settings it neither shares nor changes.

        It may have ids beyond the model's `vocabulary`, and one of those kills the engine.
        """
        self._first_unknown = vocabulary if tokenizer.max_token_id >= vocabulary else None
        backend = copy.deepcopy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = tokenizer.split_special_tokens
        self._backend, self._tokenizer = backend, PrefixTokenizer(backend)
        self._thread = ThreadPoolExecutor(1, "prompts")
        self._orders: deque[_Order] = deque()
        self._loop = asyncio.get_running_loop()
        self._is_due = False

    def encode(self, format_: Format, prompt: Any) -> "asyncio.Future[list[int] | None]":
        """The result is None for a prompt that is too long, or that vLLM may refuse."""
        ids: asyncio.Future[list[int] | None] = self._loop.create_future()
        self._orders.append(_Order(format_, prompt, ids))
        if not self._is_due:  # the others of this turn of the loop join the batch
            self._is_due = True
            self._loop.call_soon(self._wake)
        return ids

    def close(self) -> None:
        self._orders.clear()
        self._thread.shutdown(wait=False)

    def _wake(self) -> None:
        self._is_due = False
        if self._orders:
            self._thread.submit(self._work)

    def _work(self) -> None:
        """Goes from one batch to the next without waiting for the loop, which may be busy."""
        while count := min(_BATCH, len(self._orders)):
            orders = [self._orders.popleft() for _ in range(count)]
            self._loop.call_soon_threadsafe(_deliver, orders, self._encode_all(orders))

    def _encode_all(self, orders: Sequence[_Order]) -> list[list[int] | None]:
        """A prompt that makes a batch fail is found by halving, and vLLM then explains it."""
        try:
            return self._encode(orders)
        except Exception:
            if len(orders) == 1:
                return [None]
            middle = len(orders) // 2
            return self._encode_all(orders[:middle]) + self._encode_all(orders[middle:])

    def _encode(self, orders: Sequence[_Order]) -> list[list[int] | None]:
        texts: list[str] = []
        pairs: list[tuple[str, str]] = []
        for format_, alike in groupby(orders, lambda order: order.format):
            prompts, most = [order.prompt for order in alike], format_.max_chars
            if format_.render:
                texts += [text if len(text) <= most else "" for text in format_.render(prompts)]
            else:
                pairs += [(first[: most + 1], second[: most + 1]) for first, second in prompts]
        tokenizer = self._tokenizer
        of_texts, of_pairs = iter(tokenizer.encode(texts)), iter(self._joined(pairs))
        encoded: list[list[int] | None] = []
        for order in orders:
            if order.format.render is None:
                ids: list[int] = next(of_pairs)
                ids = ids if sum(map(len, order.prompt)) <= order.format.max_chars else []
            elif (ids := next(of_texts)) and order.format.add_special_tokens:
                ids = tokenizer.before + ids + tokenizer.after
            if self._first_unknown and max(ids, default=0) >= self._first_unknown:
                ids = []
            encoded.append(ids if 0 < len(ids) <= order.format.max_tokens else None)
        return encoded

    def _joined(self, pairs: list[tuple[str, str]]) -> list[PairIds]:
        found = []
        for encoding in self._backend.encode_batch_fast(pairs) if pairs else ():
            found.append(ids := PairIds(encoding.ids))
            ids.second_at = encoding.type_ids.count(0)
        return found


def _deliver(orders: Sequence[_Order], encoded: Sequence[list[int] | None]) -> None:
    for order, ids in zip(orders, encoded, strict=True):
        if not order.ids.done():
            order.ids.set_result(ids)
