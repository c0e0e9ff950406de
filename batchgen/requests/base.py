"""Defines what batchgen must know of a kind of request."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, InvalidRecord, Result

PROBE_TEXT = "Hi"
# An engine refuses a long prompt before it spends anything on it, so many small cuts are cheap.
_KEPT_SHARE = 0.92
_MIN_TEXT_CHARS = 16

Tokens = tuple[int | None, int | None, int | None]  # the prompt's, the answer's and the cached ones


class NoAnswer(ValueError):
    """A reply holds no answer, for the reason given. The request is tried again."""


class UnusableAnswer(NoAnswer):
    """A record cannot use the reply. A probe can, since it shows that the engine is working."""


class VllmHandler(NamedTuple):
    """Names the parts of vLLM's serving code that answer one kind of request."""

    request_type: str  # an import path
    attribute: str  # of vLLM's application state
    method: str


class Kind(ABC):
    """Builds, probes, reads and shortens one kind of request. Bodies are those of OpenAI's API."""

    name: ClassVar[str]  # the value of `request.task`
    endpoint: ClassVar[str]
    prompt_key: ClassVar[str]
    vllm: ClassVar[VllmHandler]
    takes_images: ClassVar[bool] = False
    takes_chats: ClassVar[bool] = False
    is_task: ClassVar[bool] = True  # `request.task` may name it
    parameters: ClassVar[frozenset[str]] = frozenset()  # that vLLM knows for this kind alone

    def prompt_of_field(self, value: Any) -> Any:
        """Turns a record's `prompt` field into a prompt. A list holds several, or token ids."""
        return value if isinstance(value, list) else jsontext.as_text(value)

    def prompt_of_line(self, body: JsonObject) -> Any:
        """Takes the prompt out of a batch line's body. Returns None if it has none."""
        value = body.pop(self.prompt_key, None)
        return None if value is None else self.prompt_of_body(value)

    def prompt_of_body(self, value: Any) -> Any:
        """Turns what a batch line holds under `prompt_key` into a prompt."""
        return value

    def build(
        self, prompt: Any, params: JsonObject, system: str | None, images: list[JsonObject]
    ) -> JsonObject:
        """Returns the body, less its model. The prompt comes first, so bodies sort by prefix."""
        require_text(prompt)
        return {self.prompt_key: prompt} | params

    def as_sent(self, body: JsonObject) -> JsonObject:
        """Returns the body as a server takes it."""
        return body

    def probes(self, params: JsonObject) -> list[JsonObject]:
        """Returns tiny bodies, less their model, of which a healthy engine answers at least one."""
        return [{self.prompt_key: PROBE_TEXT}]

    @abstractmethod
    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        """Adds the answer to `result`. Raises LookupError or ValueError if there is none."""

    def is_deterministic(self, params: JsonObject) -> bool:
        """Tells whether identical requests get the same answer."""
        return True

    def answer_tokens(self, params: JsonObject) -> int | None:
        """Returns the limit on the answer's tokens, or None if there is none."""
        return 0

    def answer_count(self, body: JsonObject) -> int:
        """Returns how many answers the model writes for one request."""
        return 0

    def answer_bytes(self, params: JsonObject) -> int:
        """Estimates the bytes of the answer in its row, so that a task's rows fit in memory."""
        return 0

    def shorten(self, body: JsonObject) -> bool:
        """Cuts the prompt's longest text a little, in place. Returns False if none is left to cut.

        Only text is cut, so the chat template stays whole.
        """
        places = _texts_in(body, self.prompt_key)
        longest = max(places, key=lambda place: len(place.text), default=None)
        if longest is None or len(longest.text) <= _MIN_TEXT_CHARS:
            return False
        length = int(len(longest.text) * _KEPT_SHARE)
        longest.container[longest.key] = self.cut(longest.text, length)
        return True

    def cut(self, text: str, length: int) -> str:
        """Returns the `length` characters of a text that matter most."""
        return text[:length]


def without_middle(text: str, length: int) -> str:
    """Keeps both ends of a prompt, because its instructions sit at either."""
    head = (length + 1) // 2
    tail = length - head
    return text[:head] + text[len(text) - tail :]


def require_room(prompt_tokens: int, answer_tokens: int, context: int) -> None:
    if prompt_tokens + answer_tokens > context:
        raise InvalidRecord(
            f"The prompt has {prompt_tokens:,} tokens, which leaves no room for an answer of "
            f"{answer_tokens:,} in a context of {context:,}.",
            ErrorCode.CONTEXT_LENGTH,
        )


def require_text(prompt: Any) -> None:
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise empty_prompt()


def empty_prompt() -> InvalidRecord:
    return InvalidRecord("The prompt is empty.", ErrorCode.EMPTY_PROMPT)


def count_of(value: object, default: int) -> int:
    """Reads a parameter that should be a count. Refusing a wrong one is left to the engine."""
    return value if isinstance(value, int) and value > 0 else default


def prompt_count(prompt: Any) -> int:
    """A list holds several prompts, unless it is one prompt's token ids."""
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        return len(prompt)
    return 1


def in_order(response: JsonObject, key: str, count: int) -> JsonObject:
    """Returns the response with its list `key` in the request's order. It must hold `count`."""
    items = response[key]
    if not items:
        raise ValueError
    if len(items) != count:
        raise UnusableAnswer(f"The request is for {count} answers, and the reply has {len(items)}.")
    if count == 1 or all(item.get("index") is None for item in items):
        return response
    by_index = {item.get("index") or 0: item for item in items}  # some servers omit a 0
    if by_index.keys() != set(range(count)):
        raise UnusableAnswer(f"The reply's answers are not numbered from 0 to {count - 1}.")
    return response | {key: [by_index[index] for index in range(count)]}


def finite(values: Iterable[Any]) -> list[float]:
    """Raises UnusableAnswer unless all are finite. JSON has no NaN, so a server may write null."""
    numbers = [math.nan if value is None else float(value) for value in values]
    if not (numbers and all(map(math.isfinite, numbers))):
        raise UnusableAnswer("The reply's score is missing, NaN or infinite.")
    return numbers


def usage_in(response: object) -> JsonObject:
    usage = response.get("usage") if isinstance(response, dict) else None
    return usage if isinstance(usage, dict) else {}


def tokens_used(response: JsonObject) -> Tokens:
    """Reads a reply's token counts, under a chat's names or those of the Responses API."""
    usage = response.get("usage") if isinstance(response, dict) else None
    if not isinstance(usage, dict):
        return None, None, None
    prompt = usage.get("prompt_tokens" if "prompt_tokens" in usage else "input_tokens")
    answer = usage.get("completion_tokens" if "completion_tokens" in usage else "output_tokens")
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = details.get("cached_tokens") if isinstance(details, dict) else None
    return (
        prompt if type(prompt) is int else None,
        answer if type(answer) is int else None,
        cached if type(cached) is int else None,
    )


def text_of(value: Any) -> str | None:
    """Returns a response's text, which some servers give as a list of parts."""
    if value is None or isinstance(value, str):
        return value
    return "".join(part.get("text", "") for part in value)


class _TextPlace(NamedTuple):
    """Says where a text stands in a body: `container[key]` is `text`."""

    container: Any
    key: Any
    text: str


def _texts_in(container: Any, key: Any) -> Iterator[_TextPlace]:
    value = container[key]
    if isinstance(value, str):
        yield _TextPlace(container, key, value)
    elif isinstance(value, list):
        for index in range(len(value)):
            yield from _texts_in(value, index)
    elif isinstance(value, dict):
        for name in value.keys() & {"content", "text"}:
            yield from _texts_in(value, name)
