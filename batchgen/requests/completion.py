"""Defines requests to continue a text."""

from typing import Any

from batchgen.jsontext import JsonObject
from batchgen.records import Request
from batchgen.requests.answer_schema import with_inner_schemas
from batchgen.requests.base import VllmHandler, prompt_count
from batchgen.requests.generation import Generation

UNKNOWN_ROOM = (
    "A completion has no max_tokens, and this server does not say how much room a prompt leaves. "
    "It might end each answer at 16 tokens. Set request.params.max_tokens."
)


class Completion(Generation):
    name = "completion"
    endpoint = "/completions"
    prompt_key = "prompt"
    vllm = VllmHandler(
        "vllm.entrypoints.openai.completion.protocol:CompletionRequest",
        "openai_serving_completion",
        "create_completion",
    )

    def build(
        self, prompt: Any, params: JsonObject, system: str | None, images: list[JsonObject]
    ) -> JsonObject:
        body = super().build(prompt, with_inner_schemas(params), system, images)
        # Left out, `max_tokens` would be 16. A null lets the answer run to the end of the context.
        limit = body.pop("max_completion_tokens", None)
        body.setdefault("max_tokens", limit)
        return body

    def as_sent(self, body: JsonObject) -> JsonObject:
        """A retry may have set the length under a chat's name."""
        if "max_completion_tokens" not in body:
            return body
        sent = dict(body)
        sent.setdefault("max_tokens", sent.pop("max_completion_tokens"))
        return sent

    def answer_count(self, body: JsonObject) -> int:
        return super().answer_count(body) * prompt_count(body["prompt"])

    def choice_count(self, body: JsonObject) -> int:
        return super().choice_count(body) * prompt_count(body["prompt"])

    def read_choice(self, choice: JsonObject) -> tuple[JsonObject, Any]:
        return choice, choice["text"]


def is_open_ended(request: Request) -> bool:
    """Tells whether the request is a completion that may run to the end of the context."""
    return request.kind == Completion.name and request.body.get("max_tokens", 0) is None
