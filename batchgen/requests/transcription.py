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
# A probe is a quarter of a second of silence.
_PROBE_SAMPLE_RATE = 16_000
_PROBE_SAMPLES = 4000
_PROBE_SAMPLE_BYTES = 2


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
        if "file_url" not in body:
            return None
        return body.pop("file_url"), body.pop("prompt", None)

    def build(
        self, prompt: Any, params: JsonObject, system: str | None, images: list[JsonObject]
    ) -> JsonObject:
        url, hint = prompt
        body = {"file_url": url}
        if hint:
            body["prompt"] = hint
        return body | params

    def as_sent(self, body: JsonObject) -> JsonObject:
        """Leaves out the recording, which goes as a file."""
        sent = {key: value for key, value in body.items() if key not in ("file_url", *LENGTH_KEYS)}
        if limit := max_tokens(body):
            sent["max_completion_tokens"] = limit
        return sent

    def probes(self, params: JsonObject) -> list[JsonObject]:
        silence = io.BytesIO()
        with wave.open(silence, "wb") as file:
            file.setnchannels(1)
            file.setsampwidth(_PROBE_SAMPLE_BYTES)
            file.setframerate(_PROBE_SAMPLE_RATE)
            file.writeframes(bytes(_PROBE_SAMPLES * _PROBE_SAMPLE_BYTES))
        data = base64.b64encode(silence.getvalue()).decode()
        return [{"file_url": f"data:audio/wav;base64,{data}", "max_tokens": 1}]

    def is_deterministic(self, params: JsonObject) -> bool:
        return not params.get("temperature")

    def answer_bytes(self, params: JsonObject) -> int:
        return _TEXT_BYTES

    def shorten(self, body: JsonObject) -> bool:
        return False

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        if response["text"] is None:
            raise UnusableAnswer("The reply holds no answer: its text is null.")
        result.text = text_of(response["text"])
        result.response = jsontext.dumps(response)
        return result


def recording_in(body: JsonObject) -> tuple[str, bytes]:
    """Returns the media type and the bytes, once a replica has fetched them."""
    header, _, data = body["file_url"].partition(";base64,")
    try:
        return header.removeprefix("data:"), base64.b64decode(data)
    except ValueError:
        raise InvalidRecord("The recording's data URL is not valid Base64.") from None
