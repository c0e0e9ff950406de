"""Calls vLLM's own OpenAI serving objects in this process, with no HTTP in between."""

import copy
import dataclasses
import pkgutil
from typing import Any

import msgspec
import pydantic
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from batchgen.engines.replies import classify
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Request, max_tokens
from batchgen.requests.base import require_room
from batchgen.requests.generation import Generation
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
        handler, validated = self.handler(request.kind), self.validate(request)
        if request.needs_room and isinstance(KINDS[request.kind], Generation):
            handler = self._leaving_room(handler, request)
        return await self.call(request.kind, handler, validated)

    def _leaving_room(self, handler: Any, request: Request) -> Any:
        """vLLM would lower `max_tokens` to fit. Only a rendered prompt has its images' tokens."""
        name = f"render_{request.kind}_request"
        render, handler = getattr(handler, name), copy.copy(handler)

        async def checked(*arguments: Any, **options: Any) -> Any:
            rendered = await render(*arguments, **options)
            if not hasattr(rendered, "error"):
                for prompt in rendered[1] if request.kind == "chat" else rendered:
                    length = len(prompt.get("prompt_token_ids") or ())
                    require_room(length, max_tokens(request.body) or 1, self._max_model_len)
            return rendered

        setattr(handler, name, checked)
        return handler

    def handler(self, kind: str) -> Any:
        if not (handler := self._handlers[kind]):
            able = " or ".join(kind for kind, found in self._handlers.items() if found)
            raise InvalidRecord(f"This model cannot do the {kind} task{able and ', only '}{able}.")
        return handler

    def validate(self, request: Request) -> Any:
        try:
            if request.kind == "completion" and request.body.get("max_tokens") is None:
                # vLLM would read even a null as 16.
                ceiling = {"max_tokens": self._max_model_len}
                return _OpenEndedCompletion.model_validate(request.body | ceiling)
            return _REQUEST_TYPES[request.kind].validate_python(request.body)
        except Exception as error:
            raise _explained(error, request.body) from None

    async def call(self, kind: str, handler: Any, validated: Any) -> JsonObject:
        try:
            reply = await getattr(handler, KINDS[kind].vllm.method)(validated)
        except InvalidRecord:
            raise
        except Exception as error:
            raise _explained(error, validated) from None
        if problem := getattr(reply, "error", None):
            raise classify(problem.code, problem.message, problem.type, sent=str(validated))
        if isinstance(reply, pydantic.BaseModel):
            return reply.model_dump(mode="json")
        if not hasattr(reply, "body"):
            raise InvalidRecord("Answers that are streamed as bytes are not supported.")
        return dict(msgspec.json.decode(reply.body))


def _explained(error: Exception, request: object) -> Exception:
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        return InvalidRecord(f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    problem = create_error_response(error).error
    return classify(problem.code, problem.message, problem.type, sent=str(request))
