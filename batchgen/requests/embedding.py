"""Defines requests for a text's vector."""

import array
import base64
from typing import Any

import numpy as np
from msgspec.structs import replace

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Result
from batchgen.requests.base import (
    Kind,
    UnusableAnswer,
    VllmHandler,
    count_of,
    in_order,
    prompt_count,
)

_USUAL_MAX_DIMENSIONS = 4096
_FLOAT32_BYTES = 4


class Embedding(Kind):
    name = "embedding"
    endpoint = "/embeddings"
    prompt_key = "input"
    vllm = VllmHandler(
        "vllm.entrypoints.pooling.embed.protocol:EmbeddingRequest", "serving_embedding", "__call__"
    )

    def answer_bytes(self, params: JsonObject) -> int:
        return _FLOAT32_BYTES * count_of(params.get("dimensions"), _USUAL_MAX_DIMENSIONS)

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        response = in_order(response, "data", prompt_count(body.get("input")))
        vector, *others = (_vector(item["embedding"], body) for item in response["data"])
        if others:  # the vectors of several texts are only in `response`
            return replace(result, response=jsontext.dumps(response))
        rest = {key: value for key, value in response["data"][0].items() if key != "embedding"}
        without_vector = jsontext.dumps(response | {"data": [rest]})
        return replace(result, embedding=vector, response=without_vector)


def _vector(given: Any, body: JsonObject) -> np.ndarray:
    if isinstance(given, str):
        vector = _decoded(base64.b64decode(given, validate=True), body)
    elif isinstance(given, np.ndarray):
        vector = given
    else:
        vector = np.frombuffer(array.array("f", given), np.float32)
    if not vector.size:
        raise ValueError
    if not np.isfinite(vector).all():
        raise UnusableAnswer("The vector holds NaN or an infinite value.")
    wanted = count_of(body.get("dimensions"), vector.size)
    if vector.size != wanted:
        raise UnusableAnswer(f"The vector has {vector.size} dimensions, and not {wanted}.")
    return vector


def _decoded(data: bytes, body: JsonObject) -> np.ndarray:
    """Only the request says what the bytes are. NumPy has no bfloat16 and no 8-bit floats."""
    order = ">" if body.get("endianness") == "big" else "<"
    name = body.get("embed_dtype") or body.get("output_dtype") or "float32"
    match name:
        case "float32" | "float":
            values = np.frombuffer(data, f"{order}f4")
        case "float16":
            values = np.frombuffer(data, f"{order}f2")
        case "bfloat16":  # the upper half of a float32
            upper_halves = np.frombuffer(data, f"{order}u2").astype(np.uint32)
            values = (upper_halves << 16).view(np.float32)
        case "fp8_e5m2":  # the upper half of a float16
            bits = np.frombuffer(data, np.uint8).astype(np.uint16)
            values = (bits << 8).view(np.float16)
        case "fp8_e4m3":
            bits = np.frombuffer(data, np.uint8).astype(np.uint16)
            sign = bits & 0x80
            magnitude = bits & 0x7F  # all ones is NaN
            # Moved into a float16, its exponent is 8 too low.
            too_small = (sign << 8 | magnitude << 7).view(np.float16)
            values = np.where(magnitude == 0x7F, np.nan, too_small * 2**8)
        case _:
            raise InvalidRecord(f"Cannot read base64 vectors of {name}. Leave out encoding_format.")
    return values.astype(np.float32)
