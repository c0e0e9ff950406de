"""Weighs labels by following their tokens, and stops when the rest cannot matter.

A label weighs no more than any prefix of it. So the heaviest prefixes are followed first, until
those that are left could not move any share by `TOLERANCE`. Nothing here talks to an engine.
"""

import math
from collections.abc import Mapping

from batchgen.requests.likelihood import MIN_LABEL_WEIGHT

TOLERANCE = 0.005

Tokens = tuple[int, ...]


class LabelTree:
    """Holds distinct spellings of labels. With `has_end`, the last token of each ends the turn."""

    def __init__(self, spellings: tuple[Tokens, ...], has_end: bool) -> None:
        self.spellings = spellings
        self.has_end = has_end
        self.longer: dict[Tokens, list[Tokens]] = {}  # the spellings that go on from a prefix
        self.owner: dict[Tokens, Tokens] = {}  # the longest spelling that a prefix begins with
        for spelling in sorted(spellings, key=len):
            for length in range(len(spelling)):
                self.longer.setdefault(spelling[:length], []).append(spelling)
            self.owner[spelling] = spelling
        for prefix in sorted(self.longer, key=len):
            if prefix not in self.owner and prefix[:-1] in self.owner:
                self.owner[prefix] = self.owner[prefix[:-1]]
        self.next_tokens = {
            prefix: list(dict.fromkeys(spelling[len(prefix)] for spelling in longer))
            for prefix, longer in self.longer.items()
        }


class LabelSearch:
    """Weighs the labels for one prompt. Call `add` for each of `wanted`, until there are none."""

    def __init__(self, tree: LabelTree) -> None:
        self._tree = tree
        self._logprobs: dict[Tokens, float] = {(): 0.0}  # of each prefix that has been reached
        self._open: set[Tokens] = {()}  # prefixes whose next tokens are not weighed yet
        self._resolved: list[Tokens] = [()] if () in tree.owner else []

    def add(self, prefix: Tokens, logprobs: Mapping[int, float]) -> None:
        """Takes the log-probability of each token that may come after the prefix."""
        self._open.remove(prefix)
        for token in self._tree.next_tokens[prefix]:
            longer = (*prefix, token)
            self._logprobs[longer] = self._logprobs[prefix] + logprobs[token]
            if longer in self._tree.longer:
                self._open.add(longer)
            if self._tree.owner.get(longer) == longer:
                self._resolved.append(longer)

    def wanted(self) -> list[Tokens]:
        """Returns the heaviest open prefix, and all others that would be followed in any case."""
        certain, unsettled = self._weights()
        known = sum(certain.values())
        left = sum(unsettled.values())
        if left <= TOLERANCE * known:
            return self._could_save_the_row()
        negligible = TOLERANCE * (known + left)  # however the open prefixes turn out
        wanted = []
        for prefix in sorted(unsettled, key=unsettled.__getitem__, reverse=True):
            wanted.append(prefix)
            left -= unsettled[prefix]
            if left <= negligible:
                break
        return wanted

    def shares(self) -> list[float]:
        """Spellings that were not followed divide their prefix's weight, so that they rank."""
        certain, unsettled = self._weights()
        weights = dict.fromkeys(self._tree.spellings, 0.0) | certain
        for prefix, weight in unsettled.items():
            heirs = self._tree.longer[prefix]
            if prefix in self._tree.owner:
                heirs = [*heirs, self._tree.owner[prefix]]
            for spelling in heirs:
                weights[spelling] += weight / len(heirs)
        total = sum(weights.values())
        return [weight / total for weight in weights.values()]

    def label_weight(self) -> float:
        """Returns how likely the model is, at least, to begin a label and in a chat to end it."""
        return sum(self._first_token_weights().values())

    def _weights(self) -> tuple[dict[Tokens, float], dict[Tokens, float]]:
        """Returns what each resolved spelling is sure to keep, and each open prefix's weight."""
        logprobs, owner = self._logprobs, self._tree.owner
        top = max(logprobs[prefix] for prefix in (*self._resolved, *self._open))
        whole = {spelling: math.exp(logprobs[spelling] - top) for spelling in self._resolved}
        unsettled = {prefix: math.exp(logprobs[prefix] - top) for prefix in sorted(self._open)}
        certain = dict(whole)
        # In a completion, a label gives up what belongs to longer ones that begin with it.
        for spelling, weight in whole.items():
            if spelling and spelling[:-1] in owner:
                certain[owner[spelling[:-1]]] -= weight
        for prefix, weight in unsettled.items():
            if prefix in owner:
                certain[owner[prefix]] -= weight
        return {spelling: max(0, weight) for spelling, weight in certain.items()}, unsettled

    def _first_token_weights(self) -> dict[int, float]:
        """The tokens between the first and the end are left out, or no long label would count."""
        logprobs = self._logprobs
        if not self._tree.has_end:
            return {token: math.exp(logprobs[token,]) for token in self._tree.next_tokens[()]}
        weights: dict[int, float] = {}
        for spelling in self._resolved:
            end = logprobs[spelling] - logprobs[spelling[:-1]] if len(spelling) > 1 else 0
            weight = math.exp(logprobs[spelling[:1]] + end)
            weights[spelling[0]] = max(weights.get(spelling[0], 0), weight)
        return weights

    def _could_save_the_row(self) -> list[Tokens]:
        """Returns prefixes to follow while `label_weight` is too low, but could rise enough."""
        weights = self._first_token_weights()
        if sum(weights.values()) >= MIN_LABEL_WEIGHT:
            return []
        at_most = {prefix[0]: math.exp(self._logprobs[prefix[:1]]) for prefix in self._open}
        if sum((weights | at_most).values()) < MIN_LABEL_WEIGHT:
            return []
        likeliest = max(at_most, key=at_most.__getitem__)
        return sorted(prefix for prefix in self._open if prefix[0] == likeliest)
