"""Holds requests back until vLLM's cache will have room for their answers.

vLLM starts whatever fits now. Long answers then outgrow the cache together, and it drops some and
computes them again. This looks ahead, from each request's `max_tokens` and the lengths seen so far.
Lengths are counted in the engine's steps. Nothing here imports vLLM.
"""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchgen import jsontext
from batchgen.records import Request
from batchgen.requests.kinds import KINDS
from batchgen.requests.likelihood import choices_in

# An answer this short hardly grows the cache, and vLLM needs a deep queue of them.
_SHORT_ANSWER_TOKENS = 32
_TEMPLATE_BYTES = 64  # that a chat template is taken to add to a prompt
_MAX_ANSWERS = 1024  # that are counted for one request
_STEPS_BETWEEN_FORECASTS = 4
# A forecast looks one step ahead for so many tokens of cache. A small cache means small batches, in
# which an empty slot costs more than a token that is computed again.
_CACHE_TOKENS_PER_STEP = 320
_MIN_STEPS_AHEAD = 128
_MAX_STEPS_AHEAD = 2048
# Answers' lengths are counted in buckets, which begin at these lengths.
_BUCKETS = np.array([0, *np.geomspace(16, 1 << 20, 65)])
_REMEMBERED_ANSWERS = 2000
# Room is kept for this many standard deviations of what the running answers will hold.
_DEVIATIONS = 0.5
# A request may wait in vLLM for a slot that is expected within so many steps. Many answers can
# end in one step, and the device would stand idle while their successors are being sent.
_MAX_WAIT_STEPS = 32


@dataclass(slots=True, eq=False)
class Claim:
    """Stands for one request in the cache."""

    prompt_bytes: int
    max_tokens: int
    answers: int = 1
    first_step: int | None = None  # the step at which it was first seen running


def claim_of(request: Request, context: int) -> Claim | None:
    """Returns None for a request that need not wait."""
    kind = KINDS[request.kind]
    body = request.body
    limit = kind.answer_tokens(body)
    if limit is not None and limit <= _SHORT_ANSWER_TOKENS:
        return None
    if choices_in(body):  # a label is short, whatever `max_tokens` says
        return None
    prompt_bytes = len(jsontext.encode(body.get(kind.prompt_key))) + _TEMPLATE_BYTES
    max_tokens = min(limit or context, context)
    answers = min(kind.answer_count(body) or 1, _MAX_ANSWERS)
    return Claim(prompt_bytes, max_tokens, answers)


class AnswerLengths:
    """Estimates how likely an answer is to reach each length, with the Kaplan-Meier estimator."""

    def __init__(self) -> None:
        self._seen = np.zeros(len(_BUCKETS))
        self._ended = np.zeros(len(_BUCKETS))  # by themselves, and not at `max_tokens`

    def add(self, length: int, *, was_cut: bool) -> None:
        bucket = _BUCKETS.searchsorted(length, "right") - 1
        self._seen[bucket] += 1
        if not was_cut:
            self._ended[bucket] += 1
        if self._seen.sum() > _REMEMBERED_ANSWERS:  # a later job's answers may differ
            self._seen /= 2
            self._ended /= 2

    def survival(self, running_lengths: Any) -> Any:
        """Returns the share that reaches each of `_BUCKETS`. Where none has ended, all go on."""
        buckets = _BUCKETS.searchsorted(running_lengths, "right") - 1
        seen = self._seen + np.bincount(buckets, minlength=len(_BUCKETS))
        reached = seen[::-1].cumsum()[::-1]  # the answers in each bucket or a later one
        hazard = self._ended / (reached + 1)
        return np.append(1, (1 - hazard[:-1]).cumprod())


class Admission:
    def __init__(self, cache_tokens: int, max_running: int) -> None:
        self._cache_tokens = cache_tokens
        # A slot is a place in vLLM's batch. A few more are counted, for answers that end early.
        self._slots = max_running + max_running // 32
        horizon = cache_tokens / _CACHE_TOKENS_PER_STEP
        horizon = min(_MAX_STEPS_AHEAD, max(_MIN_STEPS_AHEAD, horizon))
        # The steps ahead are divided into 24 stretches, which get longer. The first has 8 steps.
        self._ahead = np.array([0, *np.geomspace(8, horizon, 24)])

        self._waiting: OrderedDict[Claim, asyncio.Future[None]] = OrderedDict()
        self._unstarted: OrderedDict[Claim, None] = OrderedDict()  # sent, and not yet running
        self._admitted: set[Claim] = set()
        self._running_answers = 0
        self._step = 0
        self._worst_case_tokens = 0  # of all the admitted claims

        # vLLM's own count. It is None while vLLM and the claims differ on which answers run.
        self._used_tokens: float | None = None
        # The cache's tokens for each byte of a prompt, and for each token of an answer.
        self._tokens_per_byte = 0.25
        self._held_per_token = 1.0
        self._lengths = AnswerLengths()
        self._forecast: _Forecast | None = None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def enter(self, claim: Claim) -> None:
        """Requests go in the order in which they came. Call `leave` afterwards, in any case."""
        if self._waiting or not self._admit(claim):
            admitted = asyncio.get_running_loop().create_future()
            self._waiting[claim] = admitted
            await admitted

    def leave(self, claim: Claim) -> None:
        self._waiting.pop(claim, None)
        self._unstarted.pop(claim, None)
        if claim in self._admitted:
            self._admitted.remove(claim)
            self._worst_case_tokens -= _worst_case_tokens(claim)
        if claim.first_step is not None:
            self._running_answers -= claim.answers
            self._used_tokens = None
            length = self._step - claim.first_step
            # A count of steps is only roughly the length, so one near `max_tokens` counts as cut.
            was_cut = length >= 0.95 * claim.max_tokens - 2
            self._lengths.add(length, was_cut=was_cut)
        if not self._admitted:  # no step will come
            self._forecast = None
            self._admit_waiting()

    def note_step(self, running: int, usage: float) -> None:
        """Takes how many answers vLLM is writing, and the share of its cache that they hold."""
        self._step += 1
        if self._running_answers <= running:
            self._used_tokens = usage * self._cache_tokens
        else:  # vLLM has ended answers for which `leave` has not been called yet
            self._used_tokens = None
        while self._unstarted and self._running_answers < running:
            claim, _ = self._unstarted.popitem(last=False)
            claim.first_step = self._step
            self._running_answers += claim.answers
        if self._step % _STEPS_BETWEEN_FORECASTS == 0:
            self._forecast = None
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._waiting:
            oldest = next(iter(self._waiting))
            if not self._admit(oldest):
                break
            _, admitted = self._waiting.popitem(last=False)
            if not admitted.done():
                admitted.set_result(None)

    def _admit(self, claim: Claim) -> bool:
        """Admits the claim if it will fit. While even the worst case fits, it needs no forecast."""
        worst_case = self._worst_case_tokens + _worst_case_tokens(claim)
        if not self._forecast and self._admitted and worst_case > self._cache_tokens:
            self._forecast = self._new_forecast()
        if self._forecast and not self._forecast.try_add(claim):
            return False
        self._admitted.add(claim)
        self._unstarted[claim] = None
        self._worst_case_tokens = worst_case
        return True

    def _new_forecast(self) -> "_Forecast":
        running = [claim for claim in self._admitted if claim.first_step]
        first_steps = np.array([claim.first_step for claim in running])
        ages = self._step - first_steps + 1
        if self._used_tokens and running:
            # vLLM's own count shows what prompts take, with their shared prefixes held once.
            written = ages @ [claim.answers for claim in running]
            prompt_bytes = sum(claim.prompt_bytes for claim in running)
            self._tokens_per_byte = max(0, self._used_tokens - written) / prompt_bytes
            # A model with a sliding window holds fewer tokens than it has written.
            self._held_per_token = min(1, self._used_tokens / written)
        forecast = _Forecast(
            cache_tokens=self._cache_tokens,
            slots=self._slots,
            ahead=self._ahead,
            survival=self._lengths.survival(ages),
            tokens_per_byte=self._tokens_per_byte,
            held_per_token=self._held_per_token,
        )
        forecast.add_running(running, ages)
        forecast.add_unstarted(list(self._unstarted))
        return forecast


@dataclass
class _Forecast:
    """Holds the mean and the variance of the cache's use in each stretch of the steps ahead."""

    cache_tokens: int
    slots: int
    ahead: Any  # the step at which each stretch begins, and then the last one's end
    survival: Any
    tokens_per_byte: float
    held_per_token: float

    def __post_init__(self) -> None:
        stretches = len(self.ahead) - 1
        self._mean = np.zeros(stretches)
        self._variance = np.zeros(stretches)
        self._free_slots = np.full(stretches, float(self.slots))
        self._unstarted_answers = 0
        self._is_full = False

    def try_add(self, claim: Claim) -> bool:
        """Tells whether the claim fits. Once one has not, the forecast takes no more."""
        if self._is_full:
            return False
        (wait,) = self.add_unstarted([claim])
        use = self._mean + _DEVIATIONS * self._variance**0.5
        # The first stretch is left out, so that a request is there when its room comes free.
        # Until then vLLM holds it back, or drops it before it has cost more than its prompt.
        self._is_full = use[1:].max() > self.cache_tokens or wait > _MAX_WAIT_STEPS
        return not self._is_full

    def add_running(self, claims: list[Claim], ages: Any) -> None:
        self._free_slots -= self._add(claims, ages)

    def add_unstarted(self, claims: list[Claim]) -> Any:
        """Returns for how many steps each is expected to wait for a slot."""
        answers = [claim.answers for claim in claims]
        positions = self._unstarted_answers + np.cumsum(answers)
        self._unstarted_answers += sum(answers)
        waits = self.ahead[self._free_slots.searchsorted(positions)]
        self._add(claims, ages=-waits)
        return waits

    def _add(self, claims: list[Claim], ages: Any) -> Any:
        """Adds their use of the cache. Returns how many answers should run in each stretch."""
        # Each array has a row for each claim, and a column for each stretch.
        prompt_bytes = _column([claim.prompt_bytes for claim in claims])
        answers = _column([claim.answers for claim in claims])
        ages = _column(ages)
        limits = _column([claim.max_tokens for claim in claims])
        # An age counts the steps in which the answer did not run too, so it may pass the limit.
        limits = np.maximum(limits, ages + 1)
        first_lengths = ages + self.ahead[:-1]
        last_lengths = ages + self.ahead[1:]

        reaching = np.interp(first_lengths, _BUCKETS, self.survival)
        can_run = (last_lengths > 0) & (first_lengths < limits)
        chance = reaching / reaching[:, :1] * can_run
        written = np.minimum(last_lengths, limits) * answers
        held = prompt_bytes * self.tokens_per_byte + written * self.held_per_token
        self._mean += (chance * held).sum(0)
        self._variance += (chance * (1 - chance) * held**2).sum(0)
        return (chance * answers).sum(0)


def _column(values: Any) -> Any:
    return np.array(values, float).reshape(-1, 1)


def _worst_case_tokens(claim: Claim) -> int:
    """Allows a token for every two bytes of the prompt, and answers of the full length."""
    return claim.prompt_bytes // 2 + claim.max_tokens * claim.answers
