"""Gets log-probabilities straight from vLLM's core."""

import copy
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from batchgen.engines.logprobs import LogprobReader
from batchgen.engines.vllm.direct.feed import Sequence
from batchgen.jsontext import JsonObject
from batchgen.records import Request

if TYPE_CHECKING:
    from batchgen.engines.vllm.direct.path import DirectPath

_MIN_LOGPROB = -9999.0  # as vLLM's server gives it


class Declined(Exception):
    """The request is one for vLLM's serving code."""


class DirectLogprobs(LogprobReader):
    def __init__(self, path: "DirectPath", max_length: int) -> None:
        super().__init__()
        self._path, self._max_length = path, max_length

    async def tokens(self, body: JsonObject) -> list[int]:
        request = Request("chat" if "messages" in body else "completion", body)
        if (ids := await self._path.tokens(request)) is None:
            raise Declined
        return ids

    async def of_prompt(self, fields: JsonObject, ids: list[int]) -> list[float]:
        # vLLM has no log-probabilities for tokens that it takes from its cache.
        done = await self._run(fields, ids, prompt_logprobs=0, skip_reading_prefix_cache=True)
        return list(done.prompt_logprobs.logprobs[:, 0].clamp(_MIN_LOGPROB).tolist())

    async def of_next(
        self, fields: JsonObject, ids: list[int], candidates: list[int]
    ) -> tuple[dict[int, float], int | None]:
        done = await self._run(fields, ids, logprob_token_ids=candidates)
        row = slice(1, len(candidates) + 1)  # the sampled token comes first, and padding last
        tokens = done.logprobs.logprob_token_ids[0, row].tolist()
        if tokens != candidates:
            raise Declined
        values = done.logprobs.logprobs[0, row].clip(_MIN_LOGPROB).tolist()
        cached = done.prefill and done.prefill.num_cached_tokens
        return dict(zip(tokens, values, strict=True)), cached

    async def _run(self, fields: JsonObject, ids: list[int], **wanted: Any) -> Sequence:
        plain = Request("completion", fields | {"prompt": "Hi", "temperature": 0})
        pattern = await self._path.pattern_for(plain)
        if pattern is None or pattern.response is None or len(ids) >= self._max_length:
            raise Declined
        params = copy.copy(pattern.core_request.sampling_params)
        for name, value in (wanted | {"max_tokens": 1}).items():
            setattr(params, name, value)
        request = replace(self._path.core_request(pattern, ids), sampling_params=params)
        if (done := await self._path.feed.run(request)) is None:
            raise Declined
        return done
