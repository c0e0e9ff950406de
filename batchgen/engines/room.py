"""Asks vLLM's server how much room a prompt leaves for its answer. No other server can be asked."""

import asyncio
from collections.abc import Callable
from typing import Any

import tenacity

from batchgen import jsontext
from batchgen.engines.base import TryAgain
from batchgen.engines.logprobs import CHAT_FIELDS
from batchgen.engines.replies import read_reply
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Request, max_tokens
from batchgen.requests.base import require_room
from batchgen.requests.completion import UNKNOWN_ROOM, is_open_ended

_PASSING = (408, 425, 429, 500, *range(502, 600))


class Room:
    def __init__(self, ask: Callable[..., Any], models_url: str, tokenize_url: str) -> None:
        """`ask` takes a method, an address and a body, and opens aiohttp's response."""
        self._ask, self._models_url, self._tokenize_url = ask, models_url, tokenize_url
        self._asking = asyncio.Lock()
        self._is_vllm: bool | None = None
        self._has_failed = False

    async def fitted(self, request: Request, body: JsonObject) -> JsonObject:
        """vLLM's server reads a completion's null max_tokens as 16, and lowers a high one."""
        is_open = is_open_ended(request)
        if not (is_open or (request.needs_room and request.kind in ("chat", "completion"))):
            return body
        if not (await self.is_vllm(must_know=is_open) and (lengths := await self._count(request))):
            if is_open:
                raise InvalidRecord(UNKNOWN_ROOM)
            return body
        prompt, context = lengths
        if request.needs_room:
            require_room(prompt, max_tokens(body) or 1, context)
        return body | {"max_tokens": max(1, context - prompt)} if is_open else body

    async def is_vllm(self, *, must_know: bool) -> bool:
        """Truncating does without, where the list of models keeps failing."""
        async with self._asking:
            if self._is_vllm is None and (must_know or not self._has_failed):
                try:
                    self._is_vllm = await self._ask_if_vllm()
                except TryAgain:
                    self._has_failed = True
                    if must_know:
                        raise
        return bool(self._is_vllm)

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(TryAgain),
        wait=tenacity.wait_exponential(0.1),
        stop=tenacity.stop_after_attempt(5),
        reraise=True,
    )
    async def _ask_if_vllm(self) -> bool:
        async with self._ask("GET", self._models_url) as reply:
            if reply.status in _PASSING:
                raise TryAgain(f"{UNKNOWN_ROOM} Its list of models gives HTTP {reply.status}.")
            text = (await reply.read()).decode(errors="replace")
        try:
            # SGLang has both routes too, but its /tokenize gives the tokenizer's own length.
            return any(
                card.get("max_model_len") and card.get("owned_by", "vllm") == "vllm"
                for card in jsontext.parse(text)["data"]
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            return False

    async def _count(self, request: Request) -> tuple[int, int] | None:
        """Returns the tokens of the longest prompt and of the context, if the server will say."""
        body, longest = request.body, 0
        if request.kind == "chat":
            prompts = [{key: body[key] for key in CHAT_FIELDS if key in body}]
        else:
            given = body["prompt"]
            is_several = isinstance(given, list) and not isinstance(given[0], int)
            each = given if is_several else [given]
            longest = max((len(one) for one in each if isinstance(one, list)), default=0)
            prompts = [{"prompt": one if isinstance(one, str) else ""} for one in each]
        for prompt in prompts:
            data = jsontext.encode({"model": body["model"]} | prompt)
            async with self._ask("POST", self._tokenize_url, data) as reply:
                if reply.status in (404, 405):  # a gateway that passes only /v1
                    return None
                counted = read_reply(reply.status, await reply.read(), sent=data)
            if not (isinstance(counted.get("count"), int) and counted.get("max_model_len")):
                return None
            longest = max(longest, counted["count"])
        return longest, counted["max_model_len"]
