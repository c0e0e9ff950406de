"""Defines requests for how likely a model finds a text: a continuation, or each of some labels.

No server has a route for them. `engines/logprobs.py` makes each out of completions.
"""

from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, InvalidRecord, Result
from batchgen.requests.base import PROBE_TEXT, Kind, finite, without_middle
from batchgen.requests.chat import Chat
from batchgen.requests.completion import Completion
from batchgen.requests.generation import Generation

# SmolLM2-135M gives 5e-3 or more to labels that a prompt asks for, and about 1e-6 to others.
MIN_LABEL_WEIGHT = 1e-5


class Likelihood(Kind):
    """Its prompt is a pair: what comes before, and the continuation."""

    name = "likelihood"
    endpoint = Completion.endpoint
    prompt_key = "prompt"
    vllm = Completion.vllm

    def prompt_of_field(self, value: Any) -> str:
        return jsontext.as_text(value)

    def prompt_of_line(self, body: JsonObject) -> Any:
        prompt = body.pop("prompt", None)
        continuation = body.pop("continuation", None)
        if prompt is None or continuation is None:
            return None
        return jsontext.as_text(prompt), jsontext.as_text(continuation)

    def build(
        self, prompt: Any, params: JsonObject, system: str | None, images: list[JsonObject]
    ) -> JsonObject:
        before, continuation = prompt
        body = {"prompt": before, "continuation": continuation}
        for name, text in body.items():
            if not text:  # white space has a likelihood too
                raise InvalidRecord(f"The {name} is empty.", ErrorCode.EMPTY_PROMPT)
        return body | params

    def probes(self, params: JsonObject) -> list[JsonObject]:
        return [{"prompt": PROBE_TEXT, "continuation": " there"}]

    def cut(self, text: str, length: int) -> str:
        return without_middle(text, length)

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        result.score = sum(finite(response["logprobs"]))
        result.response = jsontext.dumps(response)
        return result


class Labels(Generation):
    """Weighs every one of a request's choices, where a chat or a completion would write one."""

    is_task = False

    def probes(self, params: JsonObject) -> list[JsonObject]:
        choices = {"structured_outputs": {"choice": choices_in(params) or ["yes", "no"]}}
        return [{self.prompt_key: self.probe_prompt(wants_json=False)} | choices]

    def is_deterministic(self, params: JsonObject) -> bool:
        return True

    def answer_tokens(self, params: JsonObject) -> int:
        """A label has at most a token for each byte, and then one that ends the turn."""
        longest = max((len(label.encode()) for label in choices_in(params)), default=0)
        return longest + 1

    def answer_count(self, body: JsonObject) -> int:
        return len(choices_in(body))

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        weight = response.get("label_weight", 1)
        if weight < MIN_LABEL_WEIGHT:
            return result.with_error(
                ErrorCode.BAD_OUTPUT,
                f"The model would answer with none of the choices: their probability is "
                f"{weight:.0e} in all. Name them in the prompt, and ask for one word, as in "
                '"Answer with one word." If the model thinks first, set '
                "request.params.reasoning_effort: none, or drop `probabilities`.",
            )
        labels = response["probabilities"]
        result.probabilities = labels
        _, result.text = self.read_choice(response["choices"][0])
        result.score = max(finite(label["probability"] for label in labels))
        result.finish_reason = "stop"
        result.response = jsontext.dumps(response)
        return result


class ChatLabels(Labels, Chat):
    name = "chat_labels"


class CompletionLabels(Labels, Completion):
    name = "completion_labels"


def choices_in(body: JsonObject) -> list[str]:
    """Returns the request's choices as text, with no duplicates."""
    structured = body.get("structured_outputs")
    choices = structured.get("choice") if isinstance(structured, dict) else None
    if not isinstance(choices, list):
        return []
    return list(dict.fromkeys(map(jsontext.as_text, choices)))
