"""Cuts a text into pieces of a bounded number of tokens, at a paragraph or a sentence if it can.

A begun job needs the same pieces again, so the rule must not change.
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

# A piece ends at the best of these that lies in the last part of its room.
_ENDS = [re.compile(p) for p in (r"\n\s*\n", r"[.!?][\"')\]]*\s+|[。！？]", r"\n", r"\s+")]  # noqa: RUF001
_MIN_FILLED = 0.5
_USUAL_MAX_CHARS_IN_TOKEN = 6


def tokenizer_of(job: Job, needed_by: str = "input.chunk") -> Any:
    """For a job that has begun, `model.revision` must be the commit that it is pinned to."""
    name, revision = models.tokenizer_name(job, job.model.revision)
    with _explained(name, needed_by):
        place = models.local_copy(name, job, weights=False)
        return _load(place, revision, job.engine.args.get("hf_token"))


def commit_to_pin(job: Job) -> str | None:
    """A server's model is not looked up, but its tokenizer decides where the pieces end."""
    name, revision = models.tokenizer_name(job, job.model.revision)
    if not (job.input.chunk and name == job.model.name and models.is_hub_id(name)):
        return None
    with _explained(name):
        return Path(_download(name, revision, job.engine.args.get("hf_token"))).parent.name


@contextmanager
def _explained(name: str, needed_by: str = "input.chunk") -> Iterator[None]:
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
    """Yields each piece with its place in the text. Only a piece's worth is tokenized at a time."""

    def token_starts(start: int, end: int) -> list[int]:
        encoded = tokenizer.encode(text[start:end], add_special_tokens=False)
        return [start + first for first, _ in encoded.offsets]

    start = reached = 0
    while True:
        span = (tokens + 2) * _USUAL_MAX_CHARS_IN_TOKEN
        while len(starts := token_starts(start, start + span)) <= tokens:
            if start + span >= len(text):
                yield start, text[start:]
                return
            span *= 2
        earliest = starts[overlap + int((tokens - overlap) * _MIN_FILLED)]
        end = _best_end(text, max(earliest, reached), max(starts[tokens], reached + 1))
        # On its own, a piece may tokenize differently at its end.
        while len(starts := token_starts(start, end)) > tokens:
            if end > reached + 1:
                end -= 1
            elif start < reached:
                start += 1
            else:  # one character takes more tokens than a piece may have
                break
        yield start, text[start:end]
        if (reached := end) == len(text):
            return
        start = max(start + 1, starts[-overlap]) if 0 < overlap < len(starts) else end


def without_blanks(pieces: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """A text that is all blank keeps one, so that it has a row."""
    return [piece for piece in pieces if piece[1].strip()] or pieces[:1]


def _best_end(text: str, earliest: int, latest: int) -> int:
    for pattern in _ENDS:
        if ends := [found.end() for found in pattern.finditer(text, earliest, latest)]:
            return ends[-1]
    return latest
