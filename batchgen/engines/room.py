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

_TRANSIENT_STATUSES = (408, 425, 429, 500, *range(502, 600))


class UnknownRoom(InvalidRecord):
    """A completion has no `max_tokens`, and the server does not say how many tokens would fit."""


class RoomCheckFailed(TryAgain):
    """The server's list of models fails, so it is not known yet whether the server can be asked."""


class RoomCheck:
    def __init__(self, request: Callable[..., Any], models_url: str, tokenize_url: str) -> None:
        """`request` takes a method, an address and a body, and opens aiohttp's response."""
        self._request = request
        self._models_url = models_url
        self._tokenize_url = tokenize_url
        self._lock = asyncio.Lock()
        self._is_vllm: bool | None = None
        self._has_failed = False

    async def fitted(self, request: Request, body: JsonObject) -> JsonObject:
        """Returns the body to send, or raises InvalidRecord. It works round two habits of vLLM.

        The server reads a completion's null `max_tokens` as 16, so that is set to the room that is
        left. It also lowers a `max_tokens` that does not fit, where `needs_room` wants a refusal.
        """
        is_open = is_open_ended(request)
        needs_room = request.needs_room and request.kind in ("chat", "completion")
        if not (is_open or needs_room):
            return body
        lengths = None
        if await self.is_vllm(must_know=is_open):
            lengths = await self._count_tokens(request)
        if lengths is None:
            if is_open:
                raise UnknownRoom(UNKNOWN_ROOM)
            return body
        prompt_tokens, context = lengths
        if request.needs_room:
            require_room(prompt_tokens, max_tokens(body) or 1, context)
        if is_open:
            return body | {"max_tokens": max(1, context - prompt_tokens)}
        return body

    async def is_vllm(self, *, must_know: bool) -> bool:
        """Tells whether the server is vLLM's, by its list of models.

        If that list keeps failing, a caller that `must_know` gets TryAgain. Any other caller gets
        False, and the server is not asked again for such a caller.
        """
        async with self._lock:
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
        async with self._request("GET", self._models_url) as reply:
            if reply.status in _TRANSIENT_STATUSES:
                message = f"{UNKNOWN_ROOM} Its list of models gives HTTP {reply.status}."
                raise RoomCheckFailed(message)
            data = await reply.read()
        try:
            cards = jsontext.parse(data.decode(errors="replace"))["data"]
            # SGLang has both routes too, but its /tokenize gives the tokenizer's own length.
            return any(
                card.get("max_model_len") and card.get("owned_by", "vllm") == "vllm"
                for card in cards
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            return False

    async def _count_tokens(self, request: Request) -> tuple[int, int] | None:
        """Returns the tokens of the longest prompt and of the context, if the server will say."""
        body = request.body
        longest = 0
        to_tokenize = []
        if request.kind == "chat":
            to_tokenize.append({key: body[key] for key in CHAT_FIELDS if key in body})
        else:
            # A completion's prompt is a text, a list of token ids, or a list of either.
            given = body["prompt"]
            is_several = isinstance(given, list) and not isinstance(given[0], int)
            prompts = given if is_several else [given]
            for prompt in prompts:
                if isinstance(prompt, list):
                    longest = max(longest, len(prompt))
                # For token ids, the server is asked only to learn the length of its context.
                text = prompt if isinstance(prompt, str) else ""
                to_tokenize.append({"prompt": text})
        for fields in to_tokenize:
            data = jsontext.encode({"model": body["model"]} | fields)
            async with self._request("POST", self._tokenize_url, data) as reply:
                if reply.status in (404, 405):  # a gateway that passes only /v1
                    return None
                counted = read_reply(reply.status, await reply.read(), sent=data)
            if not (isinstance(counted.get("count"), int) and counted.get("max_model_len")):
                return None
            longest = max(longest, counted["count"])
        return longest, counted["max_model_len"]
