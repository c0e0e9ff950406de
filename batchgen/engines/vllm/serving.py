"""Calls vLLM's own OpenAI serving objects in this process, with no HTTP in between."""

import copy
import dataclasses
import io
import pkgutil
from collections.abc import Awaitable
from typing import Any

import msgspec
import pydantic
from fastapi import UploadFile
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.tokenize.protocol import TokenizeRequest

from batchgen.engines.logprobs import ServedLogprobs, needs_logprobs
from batchgen.engines.replies import classify
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Request, max_tokens
from batchgen.requests.base import require_room
from batchgen.requests.kinds import KINDS, TASKS
from batchgen.requests.transcription import recording_in

_REQUEST_TYPES = {
    name: pydantic.TypeAdapter(pkgutil.resolve_name(kind.vllm.request_type))
    for name, kind in KINDS.items()
}
_TOKENIZE_TYPE = pydantic.TypeAdapter(TokenizeRequest)


class _OpenEndedCompletion(CompletionRequest):  # type: ignore[misc]
    """Its `max_tokens` is only a ceiling, so vLLM must not refuse a prompt that leaves less."""

    def build_tok_params(self, model_config: Any) -> Any:
        return dataclasses.replace(super().build_tok_params(model_config), max_output_tokens=0)


class Serving:
    """Its methods raise the errors that an engine may raise, but never EngineDied."""

    def __init__(self, state: Any, max_model_len: int) -> None:
        self._max_model_len = max_model_len
        self._tokenization = state.serving_tokenization
        self._logprobs = ServedLogprobs(self._tokenize, self.send)
        self._handlers = {
            name: getattr(state, kind.vllm.attribute, None) for name, kind in KINDS.items()
        }

    async def send(self, request: Request) -> JsonObject:
        handler = self.handler(request.kind)
        if needs_logprobs(request):
            return await self._logprobs.answer(request)
        validated = self.validate(request)
        if request.needs_room and request.kind in ("chat", "completion"):
            handler = self._with_room_check(handler, request)
        return await self.call(request.kind, handler, validated)

    async def _tokenize(self, body: JsonObject) -> JsonObject:
        async def tokenize() -> Any:
            request = _TOKENIZE_TYPE.validate_python(body)
            return await self._tokenization.create_tokenize(request, None)

        return await _answer(tokenize(), body)

    def _with_room_check(self, handler: Any, request: Request) -> Any:
        """Returns a copy of the handler that refuses a prompt with no room for `max_tokens`.

        vLLM would lower `max_tokens` to fit. The check comes after rendering, because only then are
        the tokens of a prompt's images known.
        """
        name = f"render_{request.kind}_request"
        render = getattr(handler, name)

        async def render_and_check(*arguments: Any, **options: Any) -> Any:
            rendered = await render(*arguments, **options)
            if hasattr(rendered, "error"):
                return rendered
            # A chat is rendered to its conversation and its prompts.
            prompts = rendered[1] if request.kind == "chat" else rendered
            for prompt in prompts:
                length = len(prompt.get("prompt_token_ids") or ())
                require_room(length, max_tokens(request.body) or 1, self._max_model_len)
            return rendered

        checking = copy.copy(handler)
        setattr(checking, name, render_and_check)
        return checking

    def handler(self, kind: str) -> Any:
        if handler := self._handlers[kind]:
            return handler
        message = f"This model cannot do the {kind} task"
        supported = [task for task in TASKS if self._handlers[task]]
        if supported:
            message += f", only {' or '.join(supported)}"
        raise InvalidRecord(f"{message}.")

    def validate(self, request: Request) -> Any:
        try:
            body = KINDS[request.kind].as_sent(request.body)
            if request.kind == "completion" and body.get("max_tokens") is None:
                # vLLM would read even a null as 16.
                ceiling = {"max_tokens": self._max_model_len}
                return _OpenEndedCompletion.model_validate(body | ceiling)
            if request.kind == "transcription":
                _, recording = recording_in(request.body)
                body["file"] = UploadFile(io.BytesIO(recording))
            elif request.kind == "responses":
                body["store"] = False
            return _REQUEST_TYPES[request.kind].validate_python(body)
        except InvalidRecord:
            raise
        except Exception as error:
            raise _as_engine_error(error, request.body) from None

    async def call(self, kind: str, handler: Any, validated: Any) -> JsonObject:
        method = getattr(handler, KINDS[kind].vllm.method)
        if kind == "transcription":
            recording = validated.file.file.read()
            return await _answer(method(recording, validated), validated)
        return await _answer(method(validated), validated)


async def _answer(call: Awaitable[Any], request: object) -> JsonObject:
    """Awaits one of vLLM's handlers, and returns its reply as a response body."""
    try:
        reply = await call
    except InvalidRecord:
        raise
    except Exception as error:
        raise _as_engine_error(error, request) from None
    if problem := getattr(reply, "error", None):
        raise classify(problem.code, problem.message, problem.type, sent=str(request))
    if isinstance(reply, pydantic.BaseModel):
        return reply.model_dump(mode="json", by_alias=True)
    if not hasattr(reply, "body"):
        raise InvalidRecord("Answers that are streamed as bytes are not supported.")
    return dict(msgspec.json.decode(reply.body))


def _as_engine_error(error: Exception, request: object) -> Exception:
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        return InvalidRecord(f"{field}: {first['msg']}")
    problem = create_error_response(error).error
    return classify(problem.code, problem.message, problem.type, sent=str(request))
