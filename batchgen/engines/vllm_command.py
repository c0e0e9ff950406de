"""Reads and sets the seed in an `engine.command` that starts vLLM's server."""

import itertools
import os
import re

_SEED_OPTION = re.compile(r"(?<!\S)--seed[=\s]+(\S+)")


def starts_vllm(command: list[str]) -> bool:
    """Tells whether the command starts vLLM itself. A script may not pass an added option on."""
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
    """Returns the command with this seed in place of any that it had."""
    kept = []
    for previous, word in itertools.pairwise(["", *command]):
        is_option = word.partition("=")[0] == "--seed"
        is_its_value = previous == "--seed"
        if not (is_option or is_its_value):
            kept.append(word)
    return [*kept, "--seed", str(seed)]
