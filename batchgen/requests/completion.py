"""Defines requests to continue a text."""

from typing import Any

from batchgen.jsontext import JsonObject
from batchgen.requests.base import VllmHandler, text_of
from batchgen.requests.generation import Generation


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
        body = super().build(prompt, params, system, images)
        # Left unset, it would be 16.
        body.setdefault("max_tokens", body.pop("max_completion_tokens", None))
        return body

    def answer_count(self, body: JsonObject) -> int:
        prompt = body["prompt"]
        is_several = isinstance(prompt, list) and not isinstance(prompt[0], int)
        return super().answer_count(body) * (len(prompt) if is_several else 1)

    def read_choice(self, choice: JsonObject) -> tuple[JsonObject, str | None]:
        return choice, text_of(choice["text"])
