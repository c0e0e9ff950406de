"""Defines requests to write down what is said in a recording."""

import base64
import io
import wave
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import LENGTH_KEYS, InvalidRecord, Result, max_tokens
from batchgen.requests.base import Kind, UnusableAnswer, VllmHandler, text_of

_TEXT_BYTES = 16 << 10


class Transcription(Kind):
    """Its prompt is a pair: where the recording is, and a text that guides the model, if any."""

    name = "transcription"
    endpoint = "/audio/transcriptions"
    prompt_key = "file_url"  # as in a line for vLLM's run_batch
    parameters = frozenset({"language", "to_language", "hotwords", "timestamp_granularities"})
    vllm = VllmHandler(
        "vllm.entrypoints.speech_to_text.transcription.protocol:TranscriptionRequest",
        "openai_serving_transcription",
        "create_transcription",
    )

    def prompt_of_line(self, body: JsonObject) -> Any:
        return (body.pop("file_url"), body.pop("prompt", None)) if "file_url" in body else None

    def build(
        self, prompt: Any, params: JsonObject, system: str | None, images: list[JsonObject]
    ) -> JsonObject:
        url, hint = prompt
        return {"file_url": url} | ({"prompt": hint} if hint else {}) | params

    def as_sent(self, body: JsonObject) -> JsonObject:
        """Leaves out the recording, which goes as a file."""
        sent = {key: value for key, value in body.items() if key not in ("file_url", *LENGTH_KEYS)}
        return sent | ({"max_completion_tokens": limit} if (limit := max_tokens(body)) else {})

    def probes(self, params: JsonObject) -> list[JsonObject]:
        with wave.open(silence := io.BytesIO(), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(bytes(8000))
        url = f"data:audio/wav;base64,{base64.b64encode(silence.getvalue()).decode()}"
        return [{"file_url": url, "max_tokens": 1}]

    def is_deterministic(self, params: JsonObject) -> bool:
        return not params.get("temperature")

    def answer_bytes(self, params: JsonObject) -> int:
        return _TEXT_BYTES

    def shorten(self, body: JsonObject) -> bool:
        return False

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        if response["text"] is None:
            raise UnusableAnswer("The reply holds no answer: its text is null.")
        result.text, result.response = text_of(response["text"]), jsontext.dumps(response)
        return result


def recording_in(body: JsonObject) -> tuple[str, bytes]:
    """Returns the media type and the bytes, once a replica has fetched them."""
    about, _, data = body["file_url"].partition(";base64,")
    try:
        return about.removeprefix("data:"), base64.b64decode(data)
    except ValueError:
        raise InvalidRecord("The recording's data URL is not valid Base64.") from None
