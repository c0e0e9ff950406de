"""Fills one record's answer into the response that vLLM built for its shape's sample."""

import random
import time
from typing import Any

from batchgen.engines.base import DirectResponse
from batchgen.engines.vllm.direct.feed import Sequence
from batchgen.jsontext import JsonObject

_random_bits = random.Random().getrandbits
# Each key of `prompt_tokens_details`, and the name of that count in vLLM's core.
_CACHE_COUNTS = {
    "cached_tokens": "num_cached_tokens",
    "created_cache_tokens": "num_cache_creation_tokens",
}


def with_vector(sample: JsonObject, vector: Any, prompt_tokens: int) -> JsonObject:
    """The vector stays a NumPy array."""
    item = sample["data"][0] | {"embedding": vector}
    return _pooled(sample, "data", [item], prompt_tokens)


def with_classes(
    sample: JsonObject, vector: Any, labels: dict[int, str], prompt_tokens: int
) -> JsonObject:
    item = sample["data"][0] | {
        "label": labels.get(int(vector.argmax())),
        "probs": vector.tolist(),
        "num_classes": len(vector),
    }
    return _pooled(sample, "data", [item], prompt_tokens)


def with_scores(sample: JsonObject, scores: list[float], prompt_tokens: int) -> JsonObject:
    sample_item = sample["data"][0]
    items = [sample_item | {"index": index, "score": score} for index, score in enumerate(scores)]
    return _pooled(sample, "data", items, prompt_tokens)


def with_ranking(
    sample: JsonObject, scores: list[float], texts: list[str], top_n: Any, prompt_tokens: int
) -> JsonObject:
    ranking = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    count = int(top_n or 0)
    if count:  # 0 means all
        ranking = ranking[:count]
    sample_document = sample["results"][0]["document"]
    items = []
    for index in ranking:
        document = sample_document | {"text": texts[index]}
        items.append({"index": index, "document": document, "relevance_score": scores[index]})
    return _pooled(sample, "results", items, prompt_tokens)


def with_text(
    sample: JsonObject, text: str, sequence: Sequence, prompt_tokens: int, completion_tokens: int
) -> JsonObject:
    choice = sample["choices"][0] | {
        "finish_reason": str(sequence.finish_reason),
        "stop_reason": sequence.stop_reason,
    }
    if "message" in choice:
        choice["message"] = choice["message"] | {"content": text}
    else:
        choice["text"] = text
    usage = sample["usage"] | {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
    prefill = sequence.prefill
    details = usage.get("prompt_tokens_details")
    if prefill and details:
        usage["prompt_tokens_details"] = details | {
            key: getattr(prefill, name)
            for key, name in _CACHE_COUNTS.items()
            if details[key] is not None
        }
    response = _new_response(sample)
    response["choices"] = [choice]
    response["usage"] = usage
    return response


def _pooled(sample: JsonObject, key: str, items: list[JsonObject], tokens: int) -> JsonObject:
    response = _new_response(sample)
    response[key] = items
    response["usage"] = sample["usage"] | {"prompt_tokens": tokens, "total_tokens": tokens}
    return response


def _new_response(sample: JsonObject) -> JsonObject:
    """Returns a shallow copy of the sample's response, with a new id and time."""
    id_prefix = sample["id"].partition("-")[0]
    response = DirectResponse(sample, id=f"{id_prefix}-{_random_bits(64):016x}")
    if "created" in sample:
        response["created"] = int(time.time())
    return response
