"""Defines requests for a text's vector."""

import array
import base64

import numpy as np
from msgspec.structs import replace

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import Result
from batchgen.requests.base import Kind, VllmHandler, count_of

_USUAL_MOST_DIMENSIONS = 4096


class Embedding(Kind):
    name = "embedding"
    endpoint = "/embeddings"
    prompt_key = "input"
    vllm = VllmHandler(
        "vllm.entrypoints.pooling.embed.protocol:EmbeddingRequest", "serving_embedding", "__call__"
    )

    def answer_bytes(self, params: JsonObject) -> int:
        return 4 * count_of(params.get("dimensions"), _USUAL_MOST_DIMENSIONS)

    def read_answer(self, result: Result, body: JsonObject, response: JsonObject) -> Result:
        first, *others = response["data"]
        vector = first["embedding"]
        if not isinstance(vector, np.ndarray):
            values = array.array(
                "f", base64.b64decode(vector) if isinstance(vector, str) else vector
            )
            vector = np.frombuffer(values, np.float32)
        if not vector.size:
            raise ValueError
        if others:
            return replace(result, response=jsontext.dumps(response))
        rest = {key: value for key, value in first.items() if key != "embedding"}
        without = jsontext.dumps(response | {"data": [rest]})
        return replace(result, embedding=vector, response=without)
