"""Lets a user test a program with no Ray and no model."""

import copy
import re
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from batchgen.programs.model import Model, Reply, RequestError, as_json

Scripted = str | Reply | RequestError


class ScriptedModel(Model):
    """Answers with the listed replies in order, or with what a function returns for each request.

    `requests` lists what the program has asked: each request's parameters, with its `messages` or
    its `prompt`. `split` takes each word for a token.
    """

    def __init__(self, replies: Iterable[Scripted] | Callable[[dict[str, Any]], Scripted]) -> None:
        self._replies = replies if callable(replies) else iter(replies)
        self.requests: list[dict[str, Any]] = []

    async def _request(self, kind: str, prompt: Any, params: dict[str, Any]) -> Reply:
        prompt_key = "messages" if kind == "chat" else "prompt"
        request = {prompt_key: prompt} | params
        as_json(request, "A request")  # raises as a real run would
        request = copy.deepcopy(request)  # the program may go on to change its list of turns
        self.requests.append(request)
        reply = self._replies(request) if callable(self._replies) else next(self._replies, None)
        if reply is None:
            raise LookupError(f"There is no scripted reply for request {len(self.requests)}.")
        if isinstance(reply, RequestError):
            raise reply
        return Reply(reply) if isinstance(reply, str) else reply

    def _tokenizer(self) -> Any:
        def encode(text: str, **_: Any) -> Any:
            return SimpleNamespace(offsets=[word.span() for word in re.finditer(r"\S+", text)])

        return SimpleNamespace(encode=encode)
