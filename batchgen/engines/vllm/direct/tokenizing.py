"""Tokenizes texts in batches, and a prefix that neighbouring texts share only once.

A prefix's tokens are reused only up to a point where the tokenizer splits the text whatever comes
after the prefix. A tokenizer with no such points gets every text whole.
"""

import os
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

# A prefix is worth finding when it is this many characters longer than the one known.
_MIN_GAIN = 128
# A pre-tokenizer's pattern may look this many characters past the run that it is matching.
_LOOKAHEAD = 16
_MAX_TRIES = 4


class _Prefix(NamedTuple):
    text: str
    cut: int  # any text that begins with `text` is `ids`, and then its own tokens from here
    ids: list[int]


class PrefixTokenizer:
    """Gives the ids that a `tokenizers.Tokenizer` would. It is for one thread at a time."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self._specials = {id_: token.content for id_, token in added.items() if token.special}
        self._margin = _LOOKAHEAD + max((len(t.content) for t in added.values()), default=0)
        self._prefixes = [_Prefix("", 0, [])]  # each extends the one before it
        sample = backend.encode("a")
        own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence == 0]
        # The special tokens that go around a text, such as a start token.
        self.before: list[int] = sample.ids[: own[0]] if own else []
        self.after: list[int] = sample.ids[own[-1] + 1 :] if own else []

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's ids, with no special tokens added around them."""
        prefixes = [self._prefix(texts, at) for at in range(len(texts))]
        rests = [text[prefix.cut :] for text, prefix in zip(texts, prefixes, strict=True)]
        encoded = self._backend.encode_batch_fast(rests, add_special_tokens=False)
        return [prefix.ids + rest.ids for prefix, rest in zip(prefixes, encoded, strict=True)]

    def _prefix(self, texts: Sequence[str], at: int) -> _Prefix:
        """Returns the longest prefix of this text that is known, or that the next ones share."""
        text, known = texts[at], self._prefixes
        while not text.startswith(known[-1].text):
            known.pop()
        while len(text) >= (length := len(known[-1].text) + _MIN_GAIN):
            start, end = text[:length], at + 1
            while end < len(texts) and texts[end].startswith(start):
                end += 1
            if end == at + 1:
                break
            shared = os.path.commonprefix(texts[at:end])  # noqa: RUF071 (these are not paths)
            known.append(self._extend(known[-1], shared))
        return known[-1]

    def _extend(self, base: _Prefix, shared: str) -> _Prefix:
        text = shared[base.cut :]
        encoded = self._backend.encode(text, add_special_tokens=False)
        ids, words, offsets = encoded.ids, encoded.word_ids, encoded.offsets
        tries = 0
        for at in range(len(ids) - 1, 0, -1):
            cut = offsets[at][0]
            if words[at] == words[at - 1]:
                continue
            # Some tokenizers leave a word's leading space out of its offsets.
            if cut == offsets[at - 1][1] + 1 and text[cut - 1] == " ":
                cut -= 1
            if not self._is_firm(text, cut, ids[at]):
                continue
            # This catches a tokenizer that treats the start of a text differently.
            if self._backend.encode(text[cut:], add_special_tokens=False).ids == ids[at:]:
                return _Prefix(shared, base.cut + cut, base.ids + ids[:at])
            if (tries := tries + 1) == _MAX_TRIES:
                break
        return base._replace(text=shared)

    def _is_firm(self, text: str, cut: int, token: int) -> bool:
        """Tells whether nothing that may follow `text` could move the split at `cut`."""
        special = self._specials.get(token)
        if special and text.startswith(special, cut) and cut + len(special) < len(text):
            return not special.isspace()
        # A run of digits, letters or spaces may be split anew when it grows, and so may the
        # start of an added token when the rest of it comes.
        return (
            0 < cut <= len(text) - self._margin
            and _kind(text[cut - 1]) != _kind(text[cut])
            and _kind(text[cut + 1]) + _kind(text[cut]) != "  "
        )


def _kind(char: str) -> str:
    """Returns " " for white space, "L" for letters and marks, "N" for numbers, or "P"."""
    group = unicodedata.category(char)[0]
    return " " if char.isspace() else {"L": "L", "M": "L", "N": "N"}.get(group, "P")
