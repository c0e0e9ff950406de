"""Turns a program's call of `model.chat` or `model.complete` into a request body."""

from typing import Any

import pydantic

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, overlay
from batchgen.render.record_models import unknown_model
from batchgen.render.renderer import Renderer
from batchgen.requests.kinds import KINDS
from batchgen.secrets import is_credential
from batchgen.sources import media
from batchgen.spec.job import Job, RequestSpec
from batchgen.spec.params import read_param

# A call may give these beside its parameters. They mean what they do under `request:`.
_ANSWER_FORMS = ("json_schema", "choices", "regex")
# The parameters that constrain an answer. A call that has one replaces both of the job's.
_CONSTRAINTS = {"response_format", "structured_outputs"}
_SEED_RANGE = 1 << 63
_MAX_NAME_CHARS = 100  # in a message


class RequestBuilder:
    """A `call` here is the JSON that the program's process sends: `[prompt, params]`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._renderer = Renderer(job)

    def body(self, kind_name: str, call: str, source: str, overrides: JsonObject) -> JsonObject:
        """Raises InvalidRecord if the call is wrong.

        Paths of media are relative to `source`, the record's file. `overrides` are the parameters
        of a `batchgen retry`, which win over all others.
        """
        kind = KINDS[kind_name]
        try:
            prompt, call_params = jsontext.parse(call)
        except ValueError as error:
            raise InvalidRecord(f"The request is {error}.") from None

        model = self._job.model
        model_name = call_params.pop("model", model.name)
        if model_name not in (model.name, *model.adapters):
            raise unknown_model(str(model_name), model)
        if kind_name == "completion" and not isinstance(prompt, str):
            raise InvalidRecord("model.complete takes a text.")

        fields = _checked_fields(call_params)
        replaced = _CONSTRAINTS if fields.keys() & _CONSTRAINTS else ()
        params = self._renderer.parameters_with(fields, kind, drops=replaced)
        prompt = kind.prompt_of_body(prompt)
        body = {"model": model_name, **kind.build(prompt, params, None, [])}
        if kind_name == "chat":
            media.locate(body, source, self._job.input)
        return overlay(body, overrides)


def with_seed_of_draw(body: JsonObject, call: str, draw: int) -> JsonObject:
    """Adds `draw` to the job's seed, or a record's equal requests would all get the same answer.

    A seed that the call itself gives is left as it is.
    """
    if type(body.get("seed")) is not int:
        return body
    _, call_params = jsontext.parse(call)
    if "seed" in call_params:
        return body
    return body | {"seed": (body["seed"] + draw) % _SEED_RANGE}


def _checked_fields(call_params: dict[str, Any]) -> JsonObject:
    """Returns the fields of a request body that a call's parameters stand for."""
    forms = {name: call_params[name] for name in _ANSWER_FORMS if name in call_params}
    params = {
        name: _checked_param(name, value)
        for name, value in call_params.items()
        if name not in forms
    }
    if not forms:
        return params
    try:
        return RequestSpec(params=params, **forms).fields()
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "The request"
        problem = first["msg"].removeprefix("Value error, ")
        raise InvalidRecord(f"{where}: {problem}.") from None


def _checked_param(name: str, value: Any) -> Any:
    shown_name = name[:_MAX_NAME_CHARS]
    if is_credential(name):
        raise InvalidRecord(f"`{shown_name}` is a credential. Put it under request.params.")
    try:
        return read_param(name, value)
    except UsageError as error:
        raise InvalidRecord(f"The parameter `{shown_name}`: {error}") from None
