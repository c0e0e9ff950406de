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
# The key under which vLLM tells a model where the second text of a pair begins.
_SECOND_TEXT_KEY = "compressed_token_type_ids"

log = logging.getLogger(__name__)


def why_unavailable(llm: Any) -> str | None:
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
    """Wherever a method returns None for a response, the request goes to vLLM's serving code."""

    def __init__(self, llm: Any, serving: Serving) -> None:
        self._llm = llm
        self._serving = serving
        self._max_length = llm.model_config.max_model_len
        self._prompts = PromptEncoder(llm.renderer.tokenizer, llm.model_config.get_vocab_size())
        self._detokenizer = Detokenizer(llm.renderer.tokenizer)
        self._patterns: dict[Shape, asyncio.Task[Pattern | None]] = {}
        self._seen_once: deque[Shape] = deque(maxlen=_MAX_SHAPES)
        self._request_numbers = itertools.count()
        self._declined_shapes = 0
        self.feed = Feed(llm)
        self._chooser = Chooser(llm, self.feed)
        self._logprobs = DirectLogprobs(self, self._max_length)
        self._labels = getattr(llm.model_config.hf_config, "id2label", None) or {}

    async def send(self, request: Request) -> JsonObject | None:
        """Returns None for a request that it cannot serve exactly, or that vLLM would refuse."""
        parts = split(request)
        if parts is None:
            return await self._send_derived_kind(request)
        answer_tokens = parts.max_tokens or 0
        if answer_tokens > self._max_length:
            return None
        pattern = await self._pattern(parts.shape)
        if pattern is None:
            return None
        if request.kind in PAIRED:
            return await self._score(pattern, parts.prompt, request.body)
        ids = await self._prompts.encode(pattern.format, parts.prompt)
        if ids is None:
            return None
        if request.needs_room and len(ids) + answer_tokens > self._max_length:
            return None
        if pattern.response is None:
            return await self._generate_in_vllm(pattern, parts, ids)
        core_request = self.core_request(pattern, ids)
        if request.kind in POOLED:
            return await self._pool(request.kind, core_request, pattern.response)
        return await self._generate(core_request, pattern, parts)

    async def pattern_for(self, request: Request) -> Pattern | None:
        parts = split(request)
        if parts is None:
            return None
        return await self._pattern(parts.shape)

    async def tokenize(self, request: Request) -> list[int] | None:
        parts = split(request)
        if parts is None:
            return None
        pattern = await self._pattern(parts.shape)
        if pattern is None:
            return None
        return await self._prompts.encode(pattern.format, parts.prompt)

    def core_request(self, pattern: Pattern, ids: list[int]) -> Any:
        return replace(
            pattern.core_request,
            request_id=f"direct-{next(self._request_numbers)}",
            prompt_token_ids=ids,
            arrival_time=time.time(),
        )

    def close(self) -> None:
        self._prompts.close()
        self.feed.close()

    async def _send_derived_kind(self, request: Request) -> JsonObject | None:
        """Serves the kinds that are made of chats or completions."""
        if needs_logprobs(request):
            with suppress(Declined):
                return DirectResponse(await self._logprobs.answer(request))
            return None
        if request.kind != "responses":
            return None
        chat = as_chat(request.body)
        if not chat:
            return None
        answer = await self.send(Request("chat", chat, request.needs_room))
        if not answer:
            return None
        return DirectResponse(from_chat(answer))

    async def _pattern(self, shape: Shape) -> Pattern | None:
        learning = self._patterns.get(shape) or self._start_learning(shape)
        if learning is None:
            return None
        if learning.done():
            return learning.result()
        return await asyncio.shield(learning)

    def _start_learning(self, shape: Shape) -> "asyncio.Task[Pattern | None] | None":
        """Learning costs more than serving. So once the table is full, a shape must come twice."""
        if len(self._patterns) >= _MAX_SHAPES:
            if shape not in self._seen_once:
                self._seen_once.append(shape)
                return None
            oldest = next(iter(self._patterns))
            del self._patterns[oldest]
        learning = asyncio.create_task(self._checked_pattern(shape))
        self._patterns[shape] = learning
        return learning

    async def _checked_pattern(self, shape: Shape) -> Pattern | None:
        """Learns the pattern, and keeps it only if it gives the sample the ids that vLLM gave."""
        try:
            pattern = await learn_pattern(self._llm, self._serving, shape)
            ids = await self._prompts.encode(pattern.format, shape.sample_prompt())
            sample = pattern.core_request
            has_same_ids = ids == sample.prompt_token_ids
            if has_same_ids and _pooling_kwargs_for(sample, ids) == _pooling_kwargs(sample):
                return await self._with_choices(shape, pattern)
            cause = "vLLM builds their prompts in a way of its own"
        except Exception as error:
            cause = describe(error)
        self._declined_shapes += 1
        if self._declined_shapes <= _MAX_LOGGED_SHAPES:
            log.warning("Some %s requests go through vLLM's serving code: %s", shape.kind, cause)
        return None

    async def _with_choices(self, shape: Shape, pattern: Pattern) -> Pattern:
        if pattern.response is None or shape.kind in POOLED:
            return pattern
        params = pattern.core_request.sampling_params
        choices = await self._chooser.choices_for(shape.fields(), params)
        return dataclasses.replace(pattern, choices=choices)

    async def _pool(self, kind: str, request: Any, sample: JsonObject) -> JsonObject | None:
        sequence = await self.feed.run(request)
        if sequence is None or sequence.vector is None:
            return None
        prompt_tokens = len(request.prompt_token_ids)
        if kind == "classify":
            return responses.with_classes(sample, sequence.vector, self._labels, prompt_tokens)
        return responses.with_vector(sample, sequence.vector, prompt_tokens)

    async def _score(
        self, pattern: Pattern, pairs: list[tuple[str, str]], body: JsonObject
    ) -> JsonObject | None:
        if len(pairs) == 1:  # `gather` would make a task for it
            outcomes = [await self._score_pair(pattern, pairs[0])]
        else:
            outcomes = await asyncio.gather(*[self._score_pair(pattern, pair) for pair in pairs])
        scores = []
        prompt_tokens = 0
        for outcome in outcomes:
            if outcome is None:
                return None
            score, length = outcome
            scores.append(score)
            prompt_tokens += length
        assert pattern.response
        if "results" in pattern.response:  # a rerank
            texts = [text for _, text in pairs]
            top_n = body.get("top_n")
            return responses.with_ranking(pattern.response, scores, texts, top_n, prompt_tokens)
        return responses.with_scores(pattern.response, scores, prompt_tokens)

    async def _score_pair(
        self, pattern: Pattern, pair: tuple[str, str]
    ) -> tuple[float, int] | None:
        """Returns the pair's score, and how many tokens it has."""
        ids = await self._prompts.encode(pattern.format, pair)
        if ids is None:
            return None
        request = self.core_request(pattern, list(ids))
        if kwargs := _pooling_kwargs_for(request, ids):
            request.pooling_params = copy.copy(request.pooling_params)
            request.pooling_params.extra_kwargs = kwargs
        sequence = await self.feed.run(request)
        if sequence is None or sequence.vector is None:
            return None
        return sequence.vector.item(), len(ids)

    async def _generate(self, request: Any, pattern: Pattern, parts: Parts) -> JsonObject | None:
        assert pattern.response
        prompt_tokens = len(request.prompt_token_ids)
        params = copy.copy(request.sampling_params)
        params.seed = parts.seed
        params.max_tokens = self._max_tokens(parts, prompt_tokens)
        if params.max_tokens < params.min_tokens:
            return None
        request.sampling_params = params

        # Stop strings can only be found in text, so such an answer is decoded as it comes.
        stream = self._detokenizer.stream(request) if params.stop else None
        label = None
        if pattern.choices:
            sequence, label = await self._chooser.run(request, pattern.choices)
        else:
            sequence = await self.feed.run(request, watcher=stream)
        if sequence is None:
            return None

        completion_tokens = len(sequence.tokens)
        if label:
            text = label
            sequence.finish_reason = FinishReason.STOP
            sequence.stop_reason = None
        elif stream:
            text = stream.output_text
            completion_tokens = stream.num_output_tokens()
        else:
            ends_in_stop_token = sequence.finish_reason == FinishReason.STOP
            text = self._detokenizer.text(request, sequence.tokens, ends_in_stop_token)
        return responses.with_text(
            pattern.response, text, sequence, prompt_tokens, completion_tokens
        )

    async def _generate_in_vllm(self, pattern: Pattern, parts: Parts, ids: list[int]) -> JsonObject:
        """Gives the token ids to vLLM's handler, for a response that holds more than one text."""
        kind = parts.shape.kind
        prompts = [tokens_input(ids, cache_salt=pattern.core_request.cache_salt)]

        async def already_rendered(_: Any) -> Any:
            if kind == "chat":
                return [], prompts  # with an empty conversation
            return prompts

        handler = copy.copy(self._serving.handler(kind))
        handler.render_chat_request = already_rendered
        handler.render_completion_request = already_rendered
        fields = {"seed": parts.seed, "request_id": os.urandom(8).hex()}
        if parts.max_tokens:
            fields["max_tokens"] = parts.max_tokens
        request = pattern.request.model_copy(update=fields)
        return DirectResponse(await self._serving.call(kind, handler, request))

    def _max_tokens(self, parts: Parts, prompt_tokens: int) -> int:
        handler = self._serving.handler(parts.shape.kind)
        requested = parts.max_tokens
        if requested is None and parts.shape.kind == "completion":
            requested = self._max_length  # as in `Serving.validate`
        defaults = handler.default_sampling_params
        ceiling = handler.override_max_tokens
        return int(get_max_tokens(self._max_length, requested, prompt_tokens, defaults, ceiling))


def _pooling_kwargs(request: Any) -> JsonObject | None:
    """Returns the extra arguments that a core request has for its model, if it has any."""
    if not request.pooling_params:
        return None
    return request.pooling_params.extra_kwargs or None


def _pooling_kwargs_for(request: Any, ids: list[int] | None) -> JsonObject | None:
    """Returns those arguments for the prompt `ids`, with the place of a pair's second text."""
    kwargs = _pooling_kwargs(request)
    if not kwargs or not ids or _SECOND_TEXT_KEY not in kwargs:
        return kwargs
    start = ids.second_start if isinstance(ids, PairIds) else len(ids)
    if isinstance(kwargs[_SECOND_TEXT_KEY], tuple):  # vLLM 0.35 takes a range
        return kwargs | {_SECOND_TEXT_KEY: (start, len(ids))}
    return kwargs | {_SECOND_TEXT_KEY: start}
