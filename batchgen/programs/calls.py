"""Turns what a program asks into a request, and the result into what it is told."""

from typing import Any

import msgspec
import pydantic

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Result, overlay
from batchgen.render.record_models import unknown_model
from batchgen.render.renderer import Renderer
from batchgen.requests.kinds import KINDS
from batchgen.secrets import is_credential
from batchgen.sources import media
from batchgen.spec.job import Job, RequestSpec
from batchgen.spec.params import read_param

_FORMS = ("json_schema", "choices", "regex")
_CONSTRAINTS = {"response_format", "structured_outputs"}


class Outcome(msgspec.Struct):
    """Holds what became of one request. It is journalled, and has nothing of the prompt."""

    answer: JsonObject | None  # the fields of a `Reply`
    error_code: str | None
    error_message: str | None
    tokens: tuple[int, int, int]  # the prompt's, the answer's and the cached ones
    model: str | None = None
    prompt_truncated: bool = False

    @classmethod
    def of(cls, result: Result) -> "Outcome":
        answer = None
        if not result.error_code:
            first = msgspec.json.decode(result.response or "")["choices"][0]
            answer = {
                "text": result.text or "",
                "texts": [text or "" for text in result.texts or ()],
                "tool_calls": (first.get("message") or {}).get("tool_calls") or [],
                "reasoning": result.reasoning,
                "finish_reason": result.finish_reason,
            }
        tokens = result.prompt_tokens or 0, result.completion_tokens or 0, result.cached_tokens or 0
        problem = result.error_code, result.error_message
        return cls(answer, *problem, tokens, result.model, result.prompt_truncated)


class SavedRun(msgspec.Struct):
    """Holds a finished call of `model.run`, with what the row must say of the requests in it."""

    result: str = ""  # as JSON
    requests: int = 0
    answered: list[str] = []  # the keys of their outcomes
    last: tuple[str, str] | None = None  # the key and the body of the last that got an answer


class Calls:
    def __init__(self, job: Job) -> None:
        self._job, self._renderer = job, Renderer(job)

    def body(self, name: str, asked: str, source: str, winning: JsonObject) -> JsonObject:
        """`winning` holds a retry's parameters. Raises InvalidRecord."""
        kind, model = KINDS[name], self._job.model
        try:
            prompt, given = jsontext.parse(asked)
        except ValueError as error:
            raise InvalidRecord(f"The request is {error}.") from None
        if (named := given.pop("model", model.name)) not in (model.name, *model.adapters):
            raise unknown_model(str(named), model)
        if name == "completion" and not isinstance(prompt, str):
            raise InvalidRecord("model.complete takes a text.")
        own = _fields(given)
        params = self._renderer.parameters_with(
            own, kind, drops=_CONSTRAINTS if own.keys() & _CONSTRAINTS else ()
        )
        prompt = kind.prompt_of_body(prompt)
        body = {"model": named, **kind.build(prompt, params, None, [])}
        if name == "chat":
            media.locate(body, source, self._job.input)
        return overlay(body, winning)

    def as_draw(self, body: JsonObject, asked: str, earlier: int) -> JsonObject:
        """Under the job's own seed, equal requests would all get the first one's answer."""
        if earlier and type(body.get("seed")) is int and "seed" not in jsontext.parse(asked)[1]:
            return body | {"seed": (body["seed"] + earlier) % (1 << 63)}
        return body


def _fields(given: dict[str, Any]) -> JsonObject:
    forms = {name: given.pop(name) for name in _FORMS if name in given}
    for name, value in given.items():
        if is_credential(name):
            raise InvalidRecord(f"`{name[:100]}` is a credential. Put it under request.params.")
        try:
            given[name] = read_param(name, value)
        except UsageError as error:
            raise InvalidRecord(f"The parameter `{name[:100]}`: {error}") from None
    try:
        return RequestSpec(params=given, **forms).fields() if forms else given
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "The request"
        raise InvalidRecord(f"{place}: {first['msg'].removeprefix('Value error, ')}.") from None
