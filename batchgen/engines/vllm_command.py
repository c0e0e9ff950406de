"""Reads and sets the seed in an `engine.command` that starts vLLM's server."""

import itertools
import os
import re

_SEED_OPTION = re.compile(r"(?<!\S)--seed[=\s]+(\S+)")


def starts_vllm(command: list[str]) -> bool:
    """Tells a command whose last words are vLLM's arguments. A script's may be anything."""
    for word, following in itertools.pairwise(command):
        if os.path.basename(word) == "vllm" and following == "serve":
            return True
        if word == "-m" and following.startswith("vllm.entrypoints."):
            return True
    return False


def seed_in(command: list[str]) -> str | None:
    seeds = _SEED_OPTION.findall(" ".join(command))
    return seeds[-1] if seeds else None


def with_seed(command: list[str], seed: int) -> list[str]:
    kept = [
        word
        for before, word in itertools.pairwise(["", *command])
        if "--seed" not in (before, word.partition("=")[0])
    ]
    return [*kept, "--seed", str(seed)]
