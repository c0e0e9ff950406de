"""Calls vLLM's own OpenAI serving objects in this process, with no HTTP in between."""

import dataclasses
import pkgutil
from typing import Any

import msgspec
import pydantic
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from batchgen.engines.replies import classify
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Request
from batchgen.requests.kinds import KINDS

_REQUEST_TYPES = {
    name: pydantic.TypeAdapter(pkgutil.resolve_name(kind.vllm.request_type))
    for name, kind in KINDS.items()
}


class _OpenEndedCompletion(CompletionRequest):  # type: ignore[misc]
    """Its `max_tokens` is a ceiling, which a long prompt may eat into."""

    def build_tok_params(self, model_config: Any) -> Any:
        return dataclasses.replace(super().build_tok_params(model_config), max_output_tokens=0)


class Serving:
    """Its methods raise the errors that an engine may raise, but never EngineDied."""

    def __init__(self, state: Any, max_model_len: int) -> None:
        self._max_model_len = max_model_len
        self._handlers = {
            name: getattr(state, kind.vllm.attribute, None) for name, kind in KINDS.items()
        }

    async def send(self, request: Request) -> JsonObject:
        return await self.call(request.kind, self.handler(request.kind), self.validate(request))

    def handler(self, kind: str) -> Any:
        if not (handler := self._handlers[kind]):
            able = " or ".join(kind for kind, found in self._handlers.items() if found)
            raise InvalidRecord(f"This model cannot do the {kind} task, only {able}.")
        return handler

    def validate(self, request: Request) -> Any:
        try:
            if request.kind == "completion" and request.body.get("max_tokens") is None:
                # vLLM would read even a null as 16.
                ceiling = {"max_tokens": self._max_model_len}
                return _OpenEndedCompletion.model_validate(request.body | ceiling)
            return _REQUEST_TYPES[request.kind].validate_python(request.body)
        except Exception as error:
            raise _explained(error) from None

    async def call(self, kind: str, handler: Any, validated: Any) -> JsonObject:
        try:
            reply = await getattr(handler, KINDS[kind].vllm.method)(validated)
        except Exception as error:
            raise _explained(error) from None
        if problem := getattr(reply, "error", None):
            raise classify(problem.code, problem.message, problem.type)
        if isinstance(reply, pydantic.BaseModel):
            return reply.model_dump(mode="json")
        if not hasattr(reply, "body"):
            raise InvalidRecord("Answers that are streamed as bytes are not supported.")
        return dict(msgspec.json.decode(reply.body))


def _explained(error: Exception) -> Exception:
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        return InvalidRecord(f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    problem = create_error_response(error).error
    return classify(problem.code, problem.message, problem.type)
