"""Registers the kinds of request. A new kind is one file, and one line here."""

from batchgen.requests import (
    chat,
    classification,
    completion,
    embedding,
    likelihood,
    responses,
    scoring,
    transcription,
)
from batchgen.requests.base import Kind

# Where several have one endpoint or one prompt key, a batch line means the first.
KINDS: dict[str, Kind] = {
    kind.name: kind
    for kind in (
        chat.Chat(),
        completion.Completion(),
        embedding.Embedding(),
        scoring.Score(),
        scoring.Rerank(),
        classification.Classification(),
        likelihood.Likelihood(),
        likelihood.ChatLabels(),
        likelihood.CompletionLabels(),
        transcription.Transcription(),
        responses.Responses(),
    )
}
TASKS = tuple(name for name, kind in KINDS.items() if kind.is_task)
PROMPT_KEYS = frozenset({"messages", "prompt", "input"})  # these are never parameters
