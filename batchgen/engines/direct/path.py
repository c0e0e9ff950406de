"""Takes one request along the direct path, or leaves it to vLLM's serving code."""

import asyncio
import copy
import itertools
import logging
import os
import time
from collections import deque
from typing import Any

from msgspec.structs import replace
from transformers import TokenizersBackend
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.inputs import tokens_input
from vllm.renderers.hf import HfRenderer
from vllm.v1.engine import FinishReason

from batchgen.engines.base import DirectResponse
from batchgen.engines.direct import responses
from batchgen.engines.direct.detokenizing import Detokenizer
from batchgen.engines.direct.feed import Feed
from batchgen.engines.direct.prompts import PromptEncoder
from batchgen.engines.direct.rehearsal import Recipe, rehearse
from batchgen.engines.direct.shapes import Parts, Shape, split
from batchgen.engines.vllm_serving import Serving
from batchgen.errors import describe
from batchgen.jsontext import JsonObject
from batchgen.records import Request

_MOST_SHAPES = 1024
_MOST_LOGGED_SHAPES = 5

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
        self._prompts = PromptEncoder(llm.renderer.tokenizer)
        self._detokenizer = Detokenizer(llm.renderer.tokenizer)
        self._recipes: dict[Shape, asyncio.Task[Recipe | None]] = {}
        self._seen_once: deque[Shape] = deque(maxlen=_MOST_SHAPES)
        self._numbers, self._declined = itertools.count(), itertools.count()
        self.feed = Feed(llm)

    async def send(self, request: Request) -> JsonObject | None:
        """Returns None for a request that it cannot serve exactly, or that vLLM would refuse."""
        if (parts := split(request)) is None or (parts.max_tokens or 0) > self._max_length:
            return None
        if (learning := self._recipes.get(parts.shape) or self._learn(parts.shape)) is None:
            return None
        recipe = learning.result() if learning.done() else await asyncio.shield(learning)
        if recipe is None:
            return None
        if (ids := await self._prompts.encode(recipe.format, parts.prompt)) is None:
            return None
        if request.needs_room and len(ids) + (parts.max_tokens or 0) > self._max_length:
            return None
        if recipe.response is None:
            return await self._generate_in_vllm(recipe, parts, ids)
        core_request = replace(
            recipe.core_request,
            request_id=f"direct-{next(self._numbers)}",
            prompt_token_ids=ids,
            arrival_time=time.time(),
        )
        if request.kind == "embedding":
            return await self._embed(core_request, recipe.response)
        return await self._generate(core_request, recipe.response, parts)

    def close(self) -> None:
        self._prompts.close()
        self.feed.close()

    def _learn(self, shape: Shape) -> "asyncio.Task[Recipe | None] | None":
        """Learning costs more than serving, so among many shapes, one must come twice."""
        if len(self._recipes) >= _MOST_SHAPES:
            if shape not in self._seen_once:
                self._seen_once.append(shape)
                return None
            del self._recipes[next(iter(self._recipes))]
        self._recipes[shape] = learning = asyncio.create_task(self._checked_recipe(shape))
        return learning

    async def _checked_recipe(self, shape: Shape) -> Recipe | None:
        try:
            recipe = await rehearse(self._llm, self._serving, shape)
            ids = await self._prompts.encode(recipe.format, shape.sample_prompt())
            if ids == recipe.core_request.prompt_token_ids:
                return recipe
            cause = "vLLM builds their prompts in a way of its own"
        except Exception as error:
            cause = describe(error)
        if next(self._declined) < _MOST_LOGGED_SHAPES:
            log.warning("Some %s requests go through vLLM's serving code: %s", shape.kind, cause)
        return None

    async def _embed(self, request: Any, pattern: JsonObject) -> JsonObject | None:
        sequence = await self.feed.run(request)
        if sequence is None or sequence.vector is None:
            return None
        return responses.with_vector(pattern, sequence.vector, len(request.prompt_token_ids))

    async def _generate(self, request: Any, pattern: JsonObject, parts: Parts) -> JsonObject | None:
        length = len(request.prompt_token_ids)
        request.sampling_params = params = copy.copy(request.sampling_params)
        params.seed, params.max_tokens = parts.seed, self._max_tokens(parts, length)
        if params.max_tokens < params.min_tokens:
            return None
        watcher = self._detokenizer.stream(request) if params.stop else None
        if (sequence := await self.feed.run(request, watcher)) is None:
            return None
        if watcher:
            text, count = watcher.output_text, watcher.num_output_tokens()
        else:
            stopped = sequence.finish_reason == FinishReason.STOP
            text = self._detokenizer.text(request, sequence.tokens, stopped)
            count = len(sequence.tokens)
        ending = {"finish_reason": str(sequence.finish_reason), "stop_reason": sequence.stop_reason}
        return responses.with_text(pattern, text, ending, (length, count), sequence.prefill)

    async def _generate_in_vllm(self, recipe: Recipe, parts: Parts, ids: list[int]) -> JsonObject:
        """Gives vLLM's handler the token ids, for answers that its parsers must read."""
        kind, prompts = parts.shape.kind, [tokens_input(ids)]

        async def rendered(_: Any) -> Any:
            return ([], prompts) if kind == "chat" else prompts

        handler = copy.copy(self._serving.handler(kind))
        handler.render_chat_request = handler.render_completion_request = rendered
        own = {"seed": parts.seed, "request_id": os.urandom(8).hex()}
        own |= {"max_tokens": parts.max_tokens} if parts.max_tokens else {}
        request = recipe.request.model_copy(update=own)
        return DirectResponse(await self._serving.call(kind, handler, request))

    def _max_tokens(self, parts: Parts, length: int) -> int:
        handler, wanted = self._serving.handler(parts.shape.kind), parts.max_tokens
        if wanted is None and parts.shape.kind == "completion":
            wanted = self._max_length
        defaults, ceiling = handler.default_sampling_params, handler.override_max_tokens
        return int(get_max_tokens(self._max_length, wanted, length, defaults, ceiling))
