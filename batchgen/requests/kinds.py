"""Registers the kinds of request. A new kind is one file, and one line here."""

from batchgen.requests import chat, completion, embedding
from batchgen.requests.base import Kind

KINDS: dict[str, Kind] = {
    kind.name: kind
    for kind in (
        chat.Chat(),
        completion.Completion(),
        embedding.Embedding(),
    )
}
PROMPT_KEYS = frozenset(kind.prompt_key for kind in KINDS.values())
