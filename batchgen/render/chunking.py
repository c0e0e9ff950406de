"""Cuts a text into chunks of a bounded number of tokens, at a paragraph or a sentence if it can.

A job that resumes must get the same chunks again, so the rule must not change.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from batchgen.engines import models
from batchgen.engines.hub_retries import with_retries
from batchgen.errors import BatchgenError, UsageError, missing_extra
from batchgen.spec.job import Job

# Where a chunk may end, the best first.
_BOUNDARIES = (
    re.compile(r"\n\s*\n"),  # a paragraph
    re.compile(r"[.!?][\"')\]]*\s+|[。！？]"),  # a sentence  # noqa: RUF001
    re.compile(r"\n"),
    re.compile(r"\s+"),
)
# A chunk does not end at a boundary until it has this share of the new tokens that it may have.
_MIN_FILLED = 0.5
_USUAL_MAX_CHARS_IN_TOKEN = 6


def tokenizer_of(job: Job, needed_by: str = "input.chunk") -> Any:
    """For a job that has begun, `model.revision` must be the commit that it is pinned to."""
    name, revision = models.tokenizer_name(job, job.model.revision)
    with _explaining_failure(name, needed_by):
        location = models.local_copy(name, job, weights=False)
        return _load(location, revision, job.engine.args.get("hf_token"))


def commit_to_pin(job: Job) -> str | None:
    """Returns the tokenizer's commit, for a job that cuts chunks with its hub model's tokenizer.

    A server's model is not otherwise looked up, but that commit decides where the chunks end.
    """
    name, revision = models.tokenizer_name(job, job.model.revision)
    if not (job.input.chunk and name == job.model.name and models.is_hub_id(name)):
        return None
    with _explaining_failure(name):
        path = _download(name, revision, job.engine.args.get("hf_token"))
        return Path(path).parent.name  # the hub's cache has a folder for each commit


@contextmanager
def _explaining_failure(name: str, needed_by: str = "input.chunk") -> Iterator[None]:
    try:
        yield
    except BatchgenError:
        raise
    except Exception as error:
        raise UsageError(
            f"{needed_by} needs a tokenizer.json, and {name} gave none ({type(error).__name__}).\n"
            "Set engine.args.tokenizer to a hub id or a folder that has one."
        ) from None


@cache
def _load(name: str, revision: str | None, token: str | None) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise missing_extra("Cutting a text into pieces", "tokenizer") from None
    path = f"{name}/tokenizer.json" if os.path.isdir(name) else _download(name, revision, token)
    tokenizer = Tokenizer.from_file(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _download(name: str, revision: str | None, token: str | None) -> str:
    from huggingface_hub import hf_hub_download

    return str(
        with_retries(hf_hub_download, name, "tokenizer.json", revision=revision, token=token)
    )


def chunks(text: str, tokenizer: Any, tokens: int, overlap: int) -> Iterator[tuple[int, str]]:
    """Yields each chunk's offset and text. Only about a chunk's worth is tokenized at a time."""

    def token_starts(start: int, end: int) -> list[int]:
        encoded = tokenizer.encode(text[start:end], add_special_tokens=False)
        return [start + offset for offset, _ in encoded.offsets]

    min_tokens = overlap + int((tokens - overlap) * _MIN_FILLED)
    start = 0
    previous_end = 0
    while True:
        # Read ahead until there are more tokens than fit, or the text ends.
        span = (tokens + 2) * _USUAL_MAX_CHARS_IN_TOKEN
        while len(starts := token_starts(start, start + span)) <= tokens:
            if start + span >= len(text):
                yield start, text[start:]
                return
            span *= 2

        earliest = max(starts[min_tokens], previous_end)
        latest = max(starts[tokens], previous_end + 1)
        end = _best_end(text, earliest, latest)
        # On its own, a chunk may tokenize differently at its end. Shrink it until it fits.
        while len(starts := token_starts(start, end)) > tokens:
            if end > previous_end + 1:
                end -= 1
            elif start < previous_end:
                start += 1
            else:  # one character takes more tokens than a chunk may have
                break
        yield start, text[start:end]

        if end == len(text):
            return
        previous_end = end
        has_overlap = 0 < overlap < len(starts)
        start = max(start + 1, starts[-overlap]) if has_overlap else end


def without_blanks(all_chunks: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """A text that is all blank keeps its first chunk, so that it has a row."""
    with_text = [(start, text) for start, text in all_chunks if text.strip()]
    return with_text or all_chunks[:1]


def _best_end(text: str, earliest: int, latest: int) -> int:
    for boundary in _BOUNDARIES:
        ends = [match.end() for match in boundary.finditer(text, earliest, latest)]
        if ends:
            return ends[-1]
    return latest
