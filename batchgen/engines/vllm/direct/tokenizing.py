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
_MAX_CUTS_TRIED = 4


class _Prefix(NamedTuple):
    """In any text that begins with `text`, the first `cut` characters have the tokens `ids`."""

    text: str
    cut: int
    ids: list[int]


class PrefixTokenizer:
    """Gives the ids that a `tokenizers.Tokenizer` would. It is for one thread at a time."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self._specials = {id_: token.content for id_, token in added.items() if token.special}
        longest_added = max((len(token.content) for token in added.values()), default=0)
        self._margin = _LOOKAHEAD + longest_added
        self._prefixes = [_Prefix("", 0, [])]  # each extends the one before it
        # The special tokens that go around a text, such as a start token.
        self.before: list[int] = []
        self.after: list[int] = []
        sample = backend.encode("a")
        in_text = [index for index, sequence in enumerate(sample.sequence_ids) if sequence == 0]
        if in_text:
            self.before = sample.ids[: in_text[0]]
            self.after = sample.ids[in_text[-1] + 1 :]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's ids, with no special tokens added around them."""
        prefixes = [self._prefix(texts, index) for index in range(len(texts))]
        rests = [text[prefix.cut :] for text, prefix in zip(texts, prefixes, strict=True)]
        encoded = self._backend.encode_batch_fast(rests, add_special_tokens=False)
        return [prefix.ids + rest.ids for prefix, rest in zip(prefixes, encoded, strict=True)]

    def _prefix(self, texts: Sequence[str], index: int) -> _Prefix:
        """Returns the longest prefix of this text that is known, or that the next ones share."""
        text = texts[index]
        known = self._prefixes
        while not text.startswith(known[-1].text):
            known.pop()
        while True:
            min_length = len(known[-1].text) + _MIN_GAIN
            if len(text) < min_length:
                break
            beginning = text[:min_length]
            end = index + 1
            while end < len(texts) and texts[end].startswith(beginning):
                end += 1
            if end == index + 1:  # the next text does not share it
                break
            shared = os.path.commonprefix(texts[index:end])  # noqa: RUF071 (these are not paths)
            known.append(self._extend(known[-1], shared))
        return known[-1]

    def _extend(self, base: _Prefix, shared: str) -> _Prefix:
        """Returns the prefix for `shared`, which begins with `base`, cut as late as is safe."""
        text = shared[base.cut :]
        encoded = self._backend.encode(text, add_special_tokens=False)
        ids = encoded.ids
        words = encoded.word_ids
        offsets = encoded.offsets
        tries = 0
        for index in reversed(range(1, len(ids))):
            if words[index] == words[index - 1]:  # the token does not begin a word
                continue
            cut, _ = offsets[index]
            _, previous_end = offsets[index - 1]
            # Some tokenizers leave a word's leading space out of its offsets.
            if cut == previous_end + 1 and text[cut - 1] == " ":
                cut -= 1
            if not self._is_safe_cut(text, cut, ids[index]):
                continue
            # This catches a tokenizer that treats the start of a text differently.
            rest = self._backend.encode(text[cut:], add_special_tokens=False)
            if rest.ids == ids[index:]:
                return _Prefix(shared, base.cut + cut, base.ids + ids[:index])
            tries += 1
            if tries == _MAX_CUTS_TRIED:
                break
        return base._replace(text=shared)

    def _is_safe_cut(self, text: str, cut: int, token: int) -> bool:
        """Tells whether nothing that may follow `text` could move the split at `cut`."""
        special = self._specials.get(token)
        if special and text.startswith(special, cut) and cut + len(special) < len(text):
            return not special.isspace()
        # Near the end there may be the start of an added token, whose rest is yet to come.
        if not 0 < cut <= len(text) - self._margin:
            return False
        # A run of digits, letters or spaces may be split anew when it grows.
        char_class = _char_class(text[cut])
        if _char_class(text[cut - 1]) == char_class:
            return False
        begins_run_of_spaces = char_class == "space" and text[cut + 1].isspace()
        return not begins_run_of_spaces


def _char_class(char: str) -> str:
    if char.isspace():
        return "space"
    category = unicodedata.category(char)
    if category.startswith(("L", "M")):  # a mark, such as an accent, belongs to its letter
        return "letter"
    if category.startswith("N"):
        return "number"
    return "other"
