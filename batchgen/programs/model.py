"""Defines what a program is given. Users' processes import it, so it imports nothing heavy."""

import asyncio
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, overload

Value = TypeVar("Value")
Message = Mapping[str, Any]


class RequestError(Exception):
    """A request is invalid, or its attempts are used up. `code` is one of a row's error codes."""

    def __init__(self, message: str, code: str = "server_error") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Reply:
    """Holds the model's answer to one request."""

    text: str  # empty if the model only calls tools
    texts: list[str] = field(default_factory=list)  # one for each of `n`
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning: str | None = None
    finish_reason: str = "stop"

    def __post_init__(self) -> None:
        if not self.texts:
            self.texts.append(self.text)

    @property
    def message(self) -> dict[str, Any]:
        """Returns the reply as a turn, to append to the conversation."""
        if self.tool_calls:
            return {
                "role": "assistant",
                "content": self.text or None,
                "tool_calls": self.tool_calls,
            }
        return {"role": "assistant", "content": self.text}

    @property
    def answer(self) -> Any:
        """Returns the text as parsed JSON, or None if it is not JSON."""
        try:
            return json.loads(self.text)
        except ValueError:
            return None


class Model(ABC):
    """Makes one record's requests."""

    async def chat(self, messages: str | Sequence[Message], **params: Any) -> Reply:
        """`params` are as under `request.params`, or `json_schema`, `choices` or `regex`."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return await self._request("chat", messages, params)

    async def complete(self, text: str, **params: Any) -> Reply:
        return await self._request("completion", text, params)

    @overload
    async def run(self, function: Callable[..., Awaitable[Value]], *args: Any) -> Value: ...

    @overload
    async def run(self, function: Callable[..., Value], *args: Any) -> Value: ...

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a plain or async function, and saves its result, which must be JSON.

        After a kill, a call whose result was saved returns it, and does not run the function again.
        """
        return json.loads(await self._result_of(function, args))

    def split(self, text: str, tokens: int, overlap: int = 0) -> list[str]:
        """Returns the pieces that `input.chunk` would make."""
        from batchgen.render.chunking import chunks, without_blanks

        if not 0 <= overlap < tokens:
            raise ValueError("model.split needs tokens above overlap, and an overlap from 0")
        pieces = list(chunks(text, self._tokenizer(), tokens, overlap))
        return [piece for _, piece in without_blanks(pieces)]

    async def _result_of(self, function: Callable[..., Any], args: tuple[Any, ...]) -> str:
        """Returns the function's result as JSON."""
        if inspect.iscoroutinefunction(function):
            value = function(*args)
        else:
            value = await asyncio.to_thread(function, *args)
        if inspect.isawaitable(value):  # a plain function, such as a lambda, may return one too
            value = await value
        name = getattr(function, "__name__", "the function")
        return as_json(value, f"The result of {name}")

    @abstractmethod
    async def _request(
        self, kind: Literal["chat", "completion"], prompt: Any, params: dict[str, Any]
    ) -> Reply: ...

    @abstractmethod
    def _tokenizer(self) -> Any: ...


def as_json(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must be JSON. {error}") from None
