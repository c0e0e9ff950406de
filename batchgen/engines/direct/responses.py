"""Fills one record's answer into the response that vLLM built for its shape's sample."""

import random
import time
from typing import Any

from batchgen.engines.base import DirectResponse
from batchgen.jsontext import JsonObject

_random_bits = random.Random().getrandbits
_CACHE_COUNTS = {
    "cached_tokens": "num_cached_tokens",
    "created_cache_tokens": "num_cache_creation_tokens",
}


def with_vector(pattern: JsonObject, vector: Any, prompt_tokens: int) -> JsonObject:
    """The vector stays a NumPy array."""
    response = _fresh(pattern)
    response["data"] = [pattern["data"][0] | {"embedding": vector}]
    counts = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}
    response["usage"] = pattern["usage"] | counts
    return response


def with_text(
    pattern: JsonObject, text: str, ending: JsonObject, tokens: tuple[int, int], prefill: Any
) -> JsonObject:
    """`tokens` are the prompt's and the answer's, and `prefill` is what vLLM says of its cache."""
    choice = pattern["choices"][0] | ending
    if "message" in choice:
        choice["message"] = choice["message"] | {"content": text}
    else:
        choice["text"] = text
    usage = pattern["usage"] | {
        "prompt_tokens": tokens[0],
        "completion_tokens": tokens[1],
        "total_tokens": tokens[0] + tokens[1],
    }
    if prefill and (details := usage.get("prompt_tokens_details")):
        usage["prompt_tokens_details"] = details | {
            key: getattr(prefill, name)
            for key, name in _CACHE_COUNTS.items()
            if details[key] is not None
        }
    response = _fresh(pattern)
    response["choices"], response["usage"] = [choice], usage
    return response


def _fresh(pattern: JsonObject) -> JsonObject:
    id_ = f"{pattern['id'].partition('-')[0]}-{_random_bits(64):016x}"
    return DirectResponse(pattern, id=id_, created=int(time.time()))
