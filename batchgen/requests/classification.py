"""Defines requests to a classifier or a reward model."""

from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import Result
from batchgen.requests.base import Kind, VllmHandler, finite, in_order, prompt_count
from batchgen.requests.chat import Chat, is_chat


class Classification(Kind):
    """A chat is stored under `input` as a text is, and sent as `messages`."""

    name = "classify"
    endpoint = "/classify"
    prompt_key = "input"
    takes_chats = True
    vllm = VllmHandler(
        "vllm.entrypoints.pooling.classify.protocol:ClassificationRequest",
        "serving_classification",
        "__call__",
    )

    def prompt_of_field(self, value: Any) -> str:
        return jsontext.as_text(value)

    def prompt_of_line(self, body: JsonObject) -> Any:
        if "messages" in body:
            return Chat().prompt_of_body(body.pop("messages"))
        return super().prompt_of_line(body)

    def as_sent(self, body: JsonObject) -> JsonObject:
        if isinstance(body["input"], str) or not is_chat(body["input"]):
            return body
        renamed = {"input": "messages"}
        return {renamed.get(key, key): value for key, value in body.items()}

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        """An engine adds the model's `labels` to the response: vLLM names only the likeliest."""
        count = 1 if is_chat(body["input"]) else prompt_count(body["input"])
        response = in_order(response, "data", count)
        values, *others = (finite(item["probs"]) for item in response["data"])
        result.response = jsontext.dumps(response)
        if others:  # the answers for several texts are only in `response`
            return result
        result.score = max(values)
        if len(values) > 1:  # a reward model has one number, and no labels
            labels = response.get("labels") or map(str, range(len(values)))
            result.probabilities = labelled(labels, values)
            result.text = response["data"][0].get("label") or str(values.index(result.score))
        return result


def labelled(labels: Any, values: list[float]) -> list[JsonObject]:
    return [
        {"label": label, "probability": value} for label, value in zip(labels, values, strict=True)
    ]
