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
    """The direct path cannot serve the request exactly, so vLLM's serving code must."""


class DirectLogprobs(LogprobReader):
    def __init__(self, path: "DirectPath", max_length: int) -> None:
        super().__init__()
        self._path = path
        self._max_length = max_length

    async def tokenize(self, body: JsonObject) -> list[int]:
        kind = "chat" if "messages" in body else "completion"
        ids = await self._path.tokenize(Request(kind, body))
        if ids is None:
            raise Declined
        return ids

    async def prompt_logprobs(self, fields: JsonObject, ids: list[int]) -> list[float]:
        # vLLM has no log-probabilities for tokens that it takes from its cache.
        sequence = await self._run(fields, ids, prompt_logprobs=0, skip_reading_prefix_cache=True)
        logprobs = sequence.prompt_logprobs.logprobs[:, 0]
        return list(logprobs.clamp(_MIN_LOGPROB).tolist())

    async def next_token_logprobs(
        self, fields: JsonObject, ids: list[int], candidates: list[int]
    ) -> tuple[dict[int, float], int | None]:
        sequence = await self._run(fields, ids, logprob_token_ids=candidates)
        columns = slice(1, len(candidates) + 1)  # the sampled token comes first, and padding last
        tokens = sequence.logprobs.logprob_token_ids[0, columns].tolist()
        if tokens != candidates:
            raise Declined
        logprobs = sequence.logprobs.logprobs[0, columns].clip(_MIN_LOGPROB).tolist()
        cached = sequence.prefill.num_cached_tokens if sequence.prefill else None
        return dict(zip(tokens, logprobs, strict=True)), cached

    async def _run(self, fields: JsonObject, ids: list[int], **sampling: Any) -> Sequence:
        """Generates one token after `ids`, with these sampling parameters."""
        plain = Request("completion", fields | {"prompt": "Hi", "temperature": 0})
        pattern = await self._path.pattern_for(plain)
        if pattern is None or pattern.response is None or len(ids) >= self._max_length:
            raise Declined
        params = copy.copy(pattern.core_request.sampling_params)
        for name, value in sampling.items():
            setattr(params, name, value)
        params.max_tokens = 1
        request = replace(self._path.core_request(pattern, ids), sampling_params=params)
        sequence = await self._path.feed.run(request)
        if sequence is None:
            raise Declined
        return sequence
