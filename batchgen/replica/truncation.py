"""Shortens a prompt that is too long. Only text is cut, so the chat template stays whole."""

from collections.abc import Iterator
from typing import Any

from batchgen.records import PROMPT_KEYS, Request

# An engine refuses a long prompt before it spends anything on it, so small steps are cheap.
_KEEP = 0.92
_SHORTEST = 16


def shorten(request: Request) -> bool:
    """Cut the longest text a little, in place. False if nothing is left to cut."""
    places = list(_texts(request.body, PROMPT_KEYS[request.kind]))
    if not places:
        return False
    holder, key = max(places, key=lambda place: len(place[0][place[1]]))
    text = holder[key]
    if len(text) <= _SHORTEST:
        return False
    keep = int(len(text) * _KEEP)
    # Instructions sit at either end of a prompt, so a generation loses its middle.
    head = keep if request.kind == "embedding" else (keep + 1) // 2
    holder[key] = text[:head] + text[len(text) - (keep - head) :]
    return True


def _texts(holder: Any, key: Any) -> Iterator[tuple[Any, Any]]:
    value = holder[key]
    if isinstance(value, str):
        yield holder, key
    elif isinstance(value, list):
        for index in range(len(value)):
            yield from _texts(value, index)
    elif isinstance(value, dict):
        for name in value.keys() & {"content", "text"}:
            yield from _texts(value, name)
