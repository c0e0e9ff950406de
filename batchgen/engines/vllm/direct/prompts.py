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
_BATCH_SIZE = 256


@dataclass(frozen=True, eq=False)
class PromptFormat:
    """Says how the prompts of one shape become token ids."""

    render: Callable[[list[Any]], list[str]] | None  # None for pairs that the tokenizer joins
    add_special_tokens: bool
    max_chars: int
    max_tokens: int


class PairIds(list[int]):
    """Holds the token ids of two texts that the tokenizer has joined."""

    __slots__ = ("second_start",)
    second_start: int  # the index of the second text's first token


class _Pending(NamedTuple):
    format: PromptFormat
    prompt: Any
    ids: "asyncio.Future[list[int] | None]"


class PromptEncoder:
    def __init__(self, tokenizer: Any, vocabulary_size: int) -> None:
        """Takes a `transformers` tokenizer, and works on a copy so as to leave its settings be."""
        # A tokenizer may have ids that the model lacks, and one of those kills the engine.
        self._first_unknown_id: int | None = None
        if tokenizer.max_token_id >= vocabulary_size:
            self._first_unknown_id = vocabulary_size
        backend = copy.deepcopy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = tokenizer.split_special_tokens
        self._backend = backend
        self._tokenizer = PrefixTokenizer(backend)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prompts")
        self._queue: deque[_Pending] = deque()
        self._loop = asyncio.get_running_loop()
        self._is_wake_scheduled = False

    def encode(self, format_: PromptFormat, prompt: Any) -> "asyncio.Future[list[int] | None]":
        """The result is None for a prompt that is too long, or that vLLM may refuse."""
        ids: asyncio.Future[list[int] | None] = self._loop.create_future()
        self._queue.append(_Pending(format_, prompt, ids))
        # The thread is woken later, so that the other prompts that are ready now join the batch.
        if not self._is_wake_scheduled:
            self._is_wake_scheduled = True
            self._loop.call_soon(self._wake)
        return ids

    def close(self) -> None:
        self._queue.clear()
        self._thread.shutdown(wait=False)

    def _wake(self) -> None:
        self._is_wake_scheduled = False
        if self._queue:
            self._thread.submit(self._work)

    def _work(self) -> None:
        """Goes from one batch to the next without waiting for the loop, which may be busy."""
        while count := min(_BATCH_SIZE, len(self._queue)):
            batch = [self._queue.popleft() for _ in range(count)]
            encoded = self._encode_or_halve(batch)
            self._loop.call_soon_threadsafe(_deliver, batch, encoded)

    def _encode_or_halve(self, batch: Sequence[_Pending]) -> list[list[int] | None]:
        """A prompt that makes a batch fail is found by halving, and vLLM then explains it."""
        try:
            return self._encode(batch)
        except Exception:
            if len(batch) == 1:
                return [None]
            middle = len(batch) // 2
            return self._encode_or_halve(batch[:middle]) + self._encode_or_halve(batch[middle:])

    def _encode(self, batch: Sequence[_Pending]) -> list[list[int] | None]:
        texts, pairs = _rendered(batch)
        tokenizer = self._tokenizer
        ids_of_texts = iter(tokenizer.encode(texts))
        ids_of_pairs = iter(self._encode_pairs(pairs))
        encoded: list[list[int] | None] = []
        for format_, prompt, _ in batch:
            ids: list[int]  # left empty for a prompt that must go to vLLM's serving code
            if format_.render is None:
                ids = next(ids_of_pairs)
                first, second = prompt
                if len(first) + len(second) > format_.max_chars:
                    ids = []
            else:
                ids = next(ids_of_texts)
                if ids and format_.add_special_tokens:
                    ids = tokenizer.before + ids + tokenizer.after
            if self._first_unknown_id and max(ids, default=0) >= self._first_unknown_id:
                ids = []
            is_usable = 0 < len(ids) <= format_.max_tokens
            encoded.append(ids if is_usable else None)
        return encoded

    def _encode_pairs(self, pairs: list[tuple[str, str]]) -> list[PairIds]:
        if not pairs:
            return []
        encoded = []
        for encoding in self._backend.encode_batch_fast(pairs):
            ids = PairIds(encoding.ids)
            ids.second_start = encoding.type_ids.count(0)
            encoded.append(ids)
        return encoded


def _rendered(batch: Sequence[_Pending]) -> tuple[list[str], list[tuple[str, str]]]:
    """Returns the batch's texts, and its pairs that the tokenizer must join, each in order.

    What is too long to be used is emptied or cut, so that no time goes into tokenizing it.
    """
    texts: list[str] = []
    pairs: list[tuple[str, str]] = []
    for format_, group in groupby(batch, lambda pending: pending.format):
        prompts = [pending.prompt for pending in group]
        max_chars = format_.max_chars
        if format_.render:
            texts += [text if len(text) <= max_chars else "" for text in format_.render(prompts)]
        else:
            cut = max_chars + 1
            pairs += [(first[:cut], second[:cut]) for first, second in prompts]
    return texts, pairs


def _deliver(batch: Sequence[_Pending], encoded: Sequence[list[int] | None]) -> None:
    for pending, ids in zip(batch, encoded, strict=True):
        if not pending.ids.done():
            pending.ids.set_result(ids)
