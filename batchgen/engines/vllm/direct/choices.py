"""Tells when an answer's tokens fit only one of its choices. Nothing here imports vLLM.

From there the grammar forces the rest of the label, so the rest needs no step of the engine.
"""

import math
from collections.abc import Sequence
from itertools import chain

# vLLM's GPU runner raises above this, which kills the engine.
MAX_ALLOWED_TOKENS = 1024
# Sampling a first token alone wastes a step if that token decides nothing. So it is done only if
# this share of the labels is decided by the first token.
_MIN_SHARE_DECIDED = 0.75
_UNDECIDED = 1 << 62  # more room than any `max_tokens` gives


class Vocabulary:
    """Holds the bytes of each token, as the grammar sees them."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces
        self._longest = max(map(len, pieces))
        self._tokens: dict[bytes, list[int]] = {}
        for token, piece in enumerate(pieces):
            self._tokens.setdefault(piece, []).append(token)

    def tokens_that_begin(self, text: bytes) -> list[int]:
        """Returns the tokens with which the text can begin, the longest last."""
        tokens: list[int] = []
        for length in range(1, min(len(text), self._longest) + 1):
            tokens += self._tokens.get(text[:length], ())
        return tokens


class Choices:
    def __init__(self, labels: Sequence[str], vocabulary: Vocabulary) -> None:
        self.pieces = vocabulary.pieces
        self._labels = {label.encode(): label for label in labels}
        # The label that begins with each prefix, or None where several do.
        self._only_label: dict[bytes, bytes | None] = {}
        for label in self._labels:
            for length in range(1, len(label) + 1):
                prefix = label[:length]
                self._only_label[prefix] = None if prefix in self._only_label else label

        beginnings = [vocabulary.tokens_that_begin(label) for label in self._labels]
        self.first_tokens = sorted(set(chain.from_iterable(beginnings)))
        needed = {token: self._room_needed(self.pieces[token], 1) for token in self.first_tokens}
        # The `max_tokens` from which every first token decides a label.
        self._room_for_all = max(needed.values(), default=_UNDECIDED)
        # The same for most labels. A model usually begins one with the longest token that fits.
        usual = sorted(needed[tokens[-1]] if tokens else _UNDECIDED for tokens in beginnings)
        enough_labels = math.ceil(len(usual) * _MIN_SHARE_DECIDED)
        self._room_for_most = usual[enough_labels - 1]

    def label(self, written: bytes, count: int, max_tokens: int) -> str | None:
        """Returns the only label that begins with `written`, unless `max_tokens` could cut it.

        `count` is the number of tokens in `written`.
        """
        label = self._only_label.get(written)
        if label is None or self._room_needed(written, count) > max_tokens:
            return None
        return self._labels[label]

    def first_token_usually_decides(self, max_tokens: int) -> bool:
        return self._room_for_most <= max_tokens and len(self.first_tokens) <= MAX_ALLOWED_TOKENS

    def first_token_always_decides(self, max_tokens: int) -> bool:
        return self._room_for_all <= max_tokens

    def _room_needed(self, written: bytes, count: int) -> int:
        """Returns the `max_tokens` with which the label that begins so is sure to be complete."""
        label = self._only_label[written]
        if label is None:
            return _UNDECIDED
        # At worst the rest comes a byte at a time, and then the token that ends the answer.
        bytes_left = len(label) - len(written)
        return count + bytes_left + 1


class ChoiceWatcher:
    """Ends a request that runs under its grammar, as vLLM's detokenizer does at a stop string."""

    def __init__(self, choices: Choices, max_tokens: int) -> None:
        self._choices = choices
        self._max_tokens = max_tokens
        self._written = b""
        self._count = 0
        self.label: str | None = None

    def update(self, tokens: list[int], has_stopped: bool) -> str | None:
        if has_stopped:
            return None
        for token in tokens:
            self._written += self._choices.pieces[token]
        self._count += len(tokens)
        self.label = self._choices.label(self._written, self._count, self._max_tokens)
        return self.label
