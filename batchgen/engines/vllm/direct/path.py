"""Takes one request along the direct path, or leaves it to vLLM's serving code."""

import asyncio
import copy
import dataclasses
import itertools
import logging
import os
import time
from collections import deque
from contextlib import suppress
from typing import Any

from msgspec.structs import replace
from transformers import TokenizersBackend
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.inputs import tokens_input
from vllm.renderers.hf import HfRenderer
from vllm.v1.engine import FinishReason

from batchgen.engines.base import DirectResponse
from batchgen.engines.logprobs import needs_logprobs
from batchgen.engines.vllm.direct import responses
from batchgen.engines.vllm.direct.choosing import Chooser
from batchgen.engines.vllm.direct.detokenizing import Detokenizer
from batchgen.engines.vllm.direct.feed import Feed
from batchgen.engines.vllm.direct.learning import Pattern, learn_pattern
from batchgen.engines.vllm.direct.logprobs import Declined, DirectLogprobs
from batchgen.engines.vllm.direct.prompts import PairIds, PromptEncoder
from batchgen.engines.vllm.direct.shapes import PAIRED, POOLED, Parts, Shape, split
from batchgen.engines.vllm.serving import Serving
from batchgen.errors import describe
from batchgen.jsontext import JsonObject
from batchgen.records import Request
from batchgen.requests.responses import as_chat, from_chat

_MAX_SHAPES = 1024
_MAX_LOGGED_SHAPES = 5
_SECOND_TEXT = "compressed_token_type_ids"

log = logging.getLogger(__name__)


def obstacle(llm: Any) -> str | None:
    """Says why no request to this engine can take the direct path, if there is a reason."""
    tokenizer = llm.renderer.tokenizer
    if type(llm.renderer) is not HfRenderer or not isinstance(tokenizer, TokenizersBackend):
        return "the model's tokenizer is not a Hugging Face fast tokenizer"
    if type(tokenizer)._encode_plus is not TokenizersBackend._encode_plus:
        return "the model's tokenizer has code of its own"
    if llm.vllm_config.parallel_config.data_parallel_size > 1:
        return "engine.args.data_parallel_size is above 1"
    if llm.model_config.enable_prompt_embeds:
        return "engine.args.enable_prompt_embeds is set"
    return None


class DirectPath:
    def __init__(self, llm: Any, serving: Serving) -> None:
        self._llm, self._serving = llm, serving
        self._max_length = llm.model_config.max_model_len
        self._prompts = PromptEncoder(llm.renderer.tokenizer, llm.model_config.get_vocab_size())
        self._detokenizer = Detokenizer(llm.renderer.tokenizer)
        self._patterns: dict[Shape, asyncio.Task[Pattern | None]] = {}
        self._seen_once: deque[Shape] = deque(maxlen=_MAX_SHAPES)
        self._numbers, self._declined = itertools.count(), itertools.count()
        self.feed = Feed(llm)
        self._chooser = Chooser(llm, self.feed)
        self._logprobs = DirectLogprobs(self, self._max_length)
        self._labels = getattr(llm.model_config.hf_config, "id2label", None) or {}

    async def send(self, request: Request) -> JsonObject | None:
        """Returns None for a request that it cannot serve exactly, or that vLLM would refuse."""
        if (parts := split(request)) is None:
            return await self._send_as_others(request)
        if (parts.max_tokens or 0) > self._max_length:
            return None
        if (pattern := await self._pattern(parts.shape)) is None:
            return None
        if request.kind in PAIRED:
            return await self._score(pattern, parts.prompt, request.body)
        if (ids := await self._prompts.encode(pattern.format, parts.prompt)) is None:
            return None
        if request.needs_room and len(ids) + (parts.max_tokens or 0) > self._max_length:
            return None
        if pattern.response is None:
            return await self._generate_in_vllm(pattern, parts, ids)
        core_request = self.core_request(pattern, ids)
        if request.kind in POOLED:
            return await self._pool(request.kind, core_request, pattern.response)
        return await self._generate(core_request, pattern, parts)

    async def pattern_for(self, request: Request) -> Pattern | None:
        return await self._pattern(parts.shape) if (parts := split(request)) else None

    async def tokens(self, request: Request) -> list[int] | None:
        if (parts := split(request)) and (pattern := await self._pattern(parts.shape)):
            return await self._prompts.encode(pattern.format, parts.prompt)
        return None

    def core_request(self, pattern: Pattern, ids: list[int]) -> Any:
        name = f"direct-{next(self._numbers)}"
        return replace(
            pattern.core_request, request_id=name, prompt_token_ids=ids, arrival_time=time.time()
        )

    def close(self) -> None:
        self._prompts.close()
        self.feed.close()

    async def _send_as_others(self, request: Request) -> JsonObject | None:
        """Serves the kinds that are made of chats or completions."""
        if needs_logprobs(request):
            with suppress(Declined):
                return DirectResponse(await self._logprobs.answer(request))
        elif request.kind == "responses" and (chat := as_chat(request.body)):
            answer = await self.send(Request("chat", chat, request.needs_room))
            return answer and DirectResponse(from_chat(answer))
        return None

    async def _pattern(self, shape: Shape) -> Pattern | None:
        if (learning := self._patterns.get(shape) or self._learn(shape)) is None:
            return None
        return learning.result() if learning.done() else await asyncio.shield(learning)

    def _learn(self, shape: Shape) -> "asyncio.Task[Pattern | None] | None":
        """Learning costs more than serving, so among many shapes, one must come twice."""
        if len(self._patterns) >= _MAX_SHAPES:
            if shape not in self._seen_once:
                self._seen_once.append(shape)
                return None
            del self._patterns[next(iter(self._patterns))]
        self._patterns[shape] = learning = asyncio.create_task(self._checked_pattern(shape))
        return learning

    async def _checked_pattern(self, shape: Shape) -> Pattern | None:
        try:
            pattern = await learn_pattern(self._llm, self._serving, shape)
            ids = await self._prompts.encode(pattern.format, shape.sample_prompt())
            core = pattern.core_request
            if ids == core.prompt_token_ids and _marks(core, ids) == _marks_of(core):
                return await self._with_choices(shape, pattern)
            cause = "vLLM builds their prompts in a way of its own"
        except Exception as error:
            cause = describe(error)
        if next(self._declined) < _MAX_LOGGED_SHAPES:
            log.warning("Some %s requests go through vLLM's serving code: %s", shape.kind, cause)
        return None

    async def _with_choices(self, shape: Shape, pattern: Pattern) -> Pattern:
        if pattern.response is None or shape.kind in POOLED:
            return pattern
        params = pattern.core_request.sampling_params
        choices = await self._chooser.choices_for(shape.fields(), params)
        return dataclasses.replace(pattern, choices=choices)

    async def _pool(self, kind: str, request: Any, pattern: JsonObject) -> JsonObject | None:
        sequence, length = await self.feed.run(request), len(request.prompt_token_ids)
        if sequence is None or sequence.vector is None:
            return None
        if kind == "classify":
            return responses.with_classes(pattern, sequence.vector, self._labels, length)
        return responses.with_vector(pattern, sequence.vector, length)

    async def _score(
        self, pattern: Pattern, pairs: list[tuple[str, str]], body: JsonObject
    ) -> JsonObject | None:
        async def score(pair: tuple[str, str]) -> tuple[float, int] | None:
            if (ids := await self._prompts.encode(pattern.format, pair)) is None:
                return None
            request = self.core_request(pattern, list(ids))
            if marks := _marks(request, ids):
                request.pooling_params = copy.copy(request.pooling_params)
                request.pooling_params.extra_kwargs = marks
            sequence = await self.feed.run(request)
            if sequence is None or sequence.vector is None:
                return None
            return sequence.vector.item(), len(ids)

        found = (
            [await score(pairs[0])] if len(pairs) == 1 else await asyncio.gather(*map(score, pairs))
        )
        if not all(found):
            return None
        scores, lengths = zip(*filter(None, found), strict=True)
        assert pattern.response
        if "results" in pattern.response:
            texts = [text for _, text in pairs]
            return responses.ranked(
                pattern.response, scores, texts, body.get("top_n"), sum(lengths)
            )
        return responses.with_scores(pattern.response, scores, sum(lengths))

    async def _generate(self, request: Any, pattern: Pattern, parts: Parts) -> JsonObject | None:
        assert pattern.response
        length = len(request.prompt_token_ids)
        request.sampling_params = params = copy.copy(request.sampling_params)
        params.seed, params.max_tokens = parts.seed, self._max_tokens(parts, length)
        if params.max_tokens < params.min_tokens:
            return None
        watcher = self._detokenizer.stream(request) if params.stop else None
        if pattern.choices:
            sequence, label = await self._chooser.run(request, pattern.choices)
        else:
            sequence, label = await self.feed.run(request, watcher), None
        if sequence is None:
            return None
        if label:
            text, count = label, len(sequence.tokens)
            sequence.finish_reason, sequence.stop_reason = FinishReason.STOP, None
        elif watcher:
            text, count = watcher.output_text, watcher.num_output_tokens()
        else:
            stopped = sequence.finish_reason == FinishReason.STOP
            text = self._detokenizer.text(request, sequence.tokens, stopped)
            count = len(sequence.tokens)
        ending = {"finish_reason": str(sequence.finish_reason), "stop_reason": sequence.stop_reason}
        return responses.with_text(
            pattern.response, text, ending, (length, count), sequence.prefill
        )

    async def _generate_in_vllm(self, pattern: Pattern, parts: Parts, ids: list[int]) -> JsonObject:
        """Gives vLLM's handler the token ids, for answers that its parsers must read."""
        kind, salt = parts.shape.kind, pattern.core_request.cache_salt
        prompts = [tokens_input(ids, cache_salt=salt)]

        async def rendered(_: Any) -> Any:
            return ([], prompts) if kind == "chat" else prompts

        handler = copy.copy(self._serving.handler(kind))
        handler.render_chat_request = handler.render_completion_request = rendered
        own = {"seed": parts.seed, "request_id": os.urandom(8).hex()}
        own |= {"max_tokens": parts.max_tokens} if parts.max_tokens else {}
        request = pattern.request.model_copy(update=own)
        return DirectResponse(await self._serving.call(kind, handler, request))

    def _max_tokens(self, parts: Parts, length: int) -> int:
        handler, wanted = self._serving.handler(parts.shape.kind), parts.max_tokens
        if wanted is None and parts.shape.kind == "completion":
            wanted = self._max_length
        defaults, ceiling = handler.default_sampling_params, handler.override_max_tokens
        return int(get_max_tokens(self._max_length, wanted, length, defaults, ceiling))


def _marks_of(request: Any) -> JsonObject | None:
    return request.pooling_params.extra_kwargs or None if request.pooling_params else None


def _marks(request: Any, ids: list[int] | None) -> JsonObject | None:
    """Tells a model that needs it where the second text of a pair begins."""
    if (marks := _marks_of(request)) and ids and _SECOND_TEXT in marks:
        start = ids.second_at if isinstance(ids, PairIds) else len(ids)
        is_range = isinstance(marks[_SECOND_TEXT], tuple)  # as in vLLM 0.35
        return marks | {_SECOND_TEXT: (start, len(ids)) if is_range else start}
    return marks
