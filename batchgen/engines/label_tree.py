"""Works out each label's probability token by token, and stops when the rest cannot matter.

A *spelling* is one way to write a label, as tokens. Its *weight* is the probability that the model
writes it, and its *share* is that weight divided by the weight of all spellings.

A spelling weighs no more than any prefix of it. So the heaviest prefixes are followed first, until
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
            parent = prefix[:-1]
            if prefix not in self.owner and parent in self.owner:
                self.owner[prefix] = self.owner[parent]
        self.next_tokens: dict[Tokens, list[int]] = {}  # the distinct tokens after a prefix
        for prefix, longer in self.longer.items():
            tokens = [spelling[len(prefix)] for spelling in longer]
            self.next_tokens[prefix] = list(dict.fromkeys(tokens))


class LabelSearch:
    """Weighs the labels for one prompt.

    Call `add` for each prefix that `next_prefixes` returns, until it returns none.
    """

    def __init__(self, tree: LabelTree) -> None:
        self._tree = tree
        self._logprobs: dict[Tokens, float] = {(): 0.0}  # of each prefix that has been reached
        self._open: set[Tokens] = {()}  # prefixes whose next tokens are not weighed yet
        self._resolved: list[Tokens] = []  # spellings that have been followed to their end
        if () in tree.owner:  # an empty label
            self._resolved.append(())

    def add(self, prefix: Tokens, logprobs: Mapping[int, float]) -> None:
        """Takes the log-probability of each token that may come after the prefix."""
        self._open.remove(prefix)
        for token in self._tree.next_tokens[prefix]:
            longer = (*prefix, token)
            self._logprobs[longer] = self._logprobs[prefix] + logprobs[token]
            if longer in self._tree.longer:
                self._open.add(longer)
            is_whole_spelling = self._tree.owner.get(longer) == longer
            if is_whole_spelling:
                self._resolved.append(longer)

    def next_prefixes(self) -> list[Tokens]:
        """Returns the heaviest open prefix, and all others that would be followed in any case."""
        certain, open_weights = self._weights()
        known = sum(certain.values())
        unknown = sum(open_weights.values())
        if unknown <= TOLERANCE * known:
            return self._prefixes_to_reach_min_weight()
        negligible = TOLERANCE * (known + unknown)  # however the open prefixes turn out
        prefixes = []
        for prefix in sorted(open_weights, key=open_weights.__getitem__, reverse=True):
            prefixes.append(prefix)
            unknown -= open_weights[prefix]
            if unknown <= negligible:
                break
        return prefixes

    def shares(self) -> list[float]:
        """Returns each spelling's share, in the tree's order.

        Spellings that were not followed divide their prefix's weight equally, so they still rank.
        """
        certain, open_weights = self._weights()
        weights = dict.fromkeys(self._tree.spellings, 0.0) | certain
        for prefix, weight in open_weights.items():
            candidates = self._tree.longer[prefix]
            if prefix in self._tree.owner:
                candidates = [*candidates, self._tree.owner[prefix]]
            for spelling in candidates:
                weights[spelling] += weight / len(candidates)
        total = sum(weights.values())
        return [weight / total for weight in weights.values()]

    def label_weight(self) -> float:
        """Returns how likely the model is, at least, to begin a label and in a chat to end it."""
        return sum(self._first_token_weights().values())

    def _weights(self) -> tuple[dict[Tokens, float], dict[Tokens, float]]:
        """Returns what each resolved spelling is sure to keep, and each open prefix's weight.

        All are relative to the heaviest, since the true weights may be too small for a float.
        """
        logprobs = self._logprobs
        owner = self._tree.owner
        top = max(logprobs[prefix] for prefix in (*self._resolved, *self._open))
        whole = {spelling: math.exp(logprobs[spelling] - top) for spelling in self._resolved}
        open_weights = {prefix: math.exp(logprobs[prefix] - top) for prefix in sorted(self._open)}
        kept = dict(whole)
        # In a completion, a label gives up what belongs to longer ones that begin with it.
        for spelling, weight in whole.items():
            if spelling and spelling[:-1] in owner:
                kept[owner[spelling[:-1]]] -= weight
        for prefix, weight in open_weights.items():
            if prefix in owner:
                kept[owner[prefix]] -= weight
        certain = {spelling: max(0, weight) for spelling, weight in kept.items()}
        return certain, open_weights

    def _first_token_weights(self) -> dict[int, float]:
        """Returns the probability of each first token, times that of then ending a chat's turn.

        The tokens in between are left out. Otherwise a long label would weigh next to nothing.
        """
        logprobs = self._logprobs
        if not self._tree.has_end:
            return {token: math.exp(logprobs[(token,)]) for token in self._tree.next_tokens[()]}
        weights: dict[int, float] = {}
        for spelling in self._resolved:
            end_logprob = 0.0
            if len(spelling) > 1:
                end_logprob = logprobs[spelling] - logprobs[spelling[:-1]]
            weight = math.exp(logprobs[spelling[:1]] + end_logprob)
            first_token = spelling[0]
            weights[first_token] = max(weights.get(first_token, 0), weight)
        return weights

    def _prefixes_to_reach_min_weight(self) -> list[Tokens]:
        """Returns prefixes to follow while `label_weight` is too low, but could rise enough.

        They cannot move a share, but a row whose `label_weight` is too low fails.
        """
        weights = self._first_token_weights()
        if sum(weights.values()) >= MIN_LABEL_WEIGHT:
            return []
        max_weights = {prefix[0]: math.exp(self._logprobs[prefix[:1]]) for prefix in self._open}
        best_case = weights | max_weights
        if sum(best_case.values()) < MIN_LABEL_WEIGHT:
            return []
        likeliest = max(max_weights, key=max_weights.__getitem__)
        return sorted(prefix for prefix in self._open if prefix[0] == likeliest)
