"""Writes a vector as base64 where its request asked for that. A job's row holds only floats."""

import base64
import functools
from typing import Any, NamedTuple

import numpy as np

from batchgen.jsontext import JsonObject


class Encoding(NamedTuple):
    dtype: str
    byte_order: str  # as NumPy writes it

    def encode(self, vector: list[float]) -> str | list[float]:
        """This undoes the decoding in `requests/embedding.py`, and loses nothing."""
        values: Any = np.asarray(vector, np.float32)
        match self.dtype:
            case "float32" | "float":
                packed = values.astype(f"{self.byte_order}f4")
            case "float16":
                packed = values.astype(f"{self.byte_order}f2")
            case "bfloat16":  # the upper half of a float32
                packed = (values.view(np.uint32) >> 16).astype(f"{self.byte_order}u2")
            case "fp8_e5m2":  # the upper half of a float16
                packed = (values.astype(np.float16).view(np.uint16) >> 8).astype(np.uint8)
            case "fp8_e4m3":  # its exponent's bias is 8 less than a float16's, hence the 256
                bits = (values / 256).astype(np.float16).view(np.uint16)
                sign = (bits >> 8) & 0x80
                magnitude = (bits >> 7) & 0x7F
                packed = (sign | magnitude).astype(np.uint8)
            case _:
                return vector
        return base64.b64encode(packed.tobytes()).decode()


# A file has millions of requests, and few encodings.
_shared_encoding = functools.lru_cache(Encoding)


def encoding_of(body: JsonObject) -> Encoding | None:
    """Returns None for a request that wants a list of floats."""
    if isinstance(body.get("extra_body"), dict):
        body = body | body["extra_body"]
    if body.get("encoding_format") != "base64":
        return None
    dtype = body.get("embed_dtype") or body.get("output_dtype") or "float32"
    byte_order = ">" if body.get("endianness") == "big" else "<"
    return _shared_encoding(str(dtype), byte_order)
