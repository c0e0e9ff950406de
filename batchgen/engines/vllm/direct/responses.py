"""Fills one record's answer into the response that vLLM built for its shape's sample."""

import random
import time
from collections.abc import Sequence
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
    return _pooled(pattern, "data", [pattern["data"][0] | {"embedding": vector}], prompt_tokens)


def with_classes(
    pattern: JsonObject, vector: Any, labels: dict[int, str], prompt_tokens: int
) -> JsonObject:
    own = {"label": labels.get(int(vector.argmax())), "probs": vector.tolist()}
    found = pattern["data"][0] | own | {"num_classes": len(vector)}
    return _pooled(pattern, "data", [found], prompt_tokens)


def with_scores(pattern: JsonObject, scores: Sequence[float], prompt_tokens: int) -> JsonObject:
    data = [pattern["data"][0] | {"index": n, "score": score} for n, score in enumerate(scores)]
    return _pooled(pattern, "data", data, prompt_tokens)


def ranked(
    pattern: JsonObject, scores: Sequence[float], texts: list[str], top: Any, prompt_tokens: int
) -> JsonObject:
    document = pattern["results"][0]["document"]
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: int(top or 0) or None]
    results = [
        {"index": n, "document": document | {"text": texts[n]}, "relevance_score": scores[n]}
        for n in best
    ]
    return _pooled(pattern, "results", results, prompt_tokens)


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


def _pooled(pattern: JsonObject, key: str, found: list[JsonObject], tokens: int) -> JsonObject:
    response = _fresh(pattern)
    response[key] = found
    response["usage"] = pattern["usage"] | {"prompt_tokens": tokens, "total_tokens": tokens}
    return response


def _fresh(pattern: JsonObject) -> JsonObject:
    id_ = f"{pattern['id'].partition('-')[0]}-{_random_bits(64):016x}"
    response = DirectResponse(pattern, id=id_)
    if "created" in pattern:
        response["created"] = int(time.time())
    return response
