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
_TEMPLATE_BYTES = 64
_STEPS_BETWEEN_PLANS = 4
# It looks one step ahead for so many tokens of cache. A small cache means small batches, in which
# an empty place costs more than a token that is computed again.
_CACHE_TOKENS_PER_STEP = 320
_MIN_STEPS, _MAX_STEPS = 128, 2048
_LENGTHS = np.array([0, *np.geomspace(16, 1 << 20, 65)])
_REMEMBERED_ANSWERS = 2000
# Room is kept for this many standard deviations of what the running answers will hold.
_DEVIATIONS = 0.5
# A request may wait in vLLM for a place that is expected within so many steps. Many answers can
# end in one step, and the device would stand idle while their successors are being sent.
_MAX_WAIT_STEPS = 32


@dataclass(slots=True, eq=False)
class Claim:
    """Stands for one request in the cache."""

    prompt_bytes: int
    max_tokens: int
    answers: int = 1
    began: int | None = None  # the step at which it was first seen running


def claim_of(request: Request, context: int) -> Claim | None:
    """Returns None for a request that need not wait."""
    kind, body = KINDS[request.kind], request.body
    if (limit := kind.answer_tokens(body)) is not None and limit <= _SHORT_ANSWER_TOKENS:
        return None
    if choices_in(body):  # a label is short, whatever `max_tokens` says
        return None
    size = len(jsontext.encode(body.get(kind.prompt_key))) + _TEMPLATE_BYTES
    return Claim(size, min(limit or context, context), min(kind.answer_count(body) or 1, 1024))


class Lengths:
    """Estimates how likely an answer is to go on, as Kaplan and Meier do."""

    def __init__(self) -> None:
        self._ended, self._seen = np.zeros(len(_LENGTHS)), np.zeros(len(_LENGTHS))

    def add(self, length: int, *, was_cut: bool) -> None:
        at = _LENGTHS.searchsorted(length, "right") - 1
        self._seen[at] += 1
        self._ended[at] += not was_cut
        if self._seen.sum() > _REMEMBERED_ANSWERS:  # a later job's answers may differ
            self._seen /= 2
            self._ended /= 2

    def survival(self, unfinished: Any) -> Any:
        """Returns the share that reaches each of `_LENGTHS`. Where none has ended, all go on."""
        places = _LENGTHS.searchsorted(unfinished, "right") - 1
        seen = self._seen + np.bincount(places, minlength=len(_LENGTHS))
        hazard = self._ended / (seen[::-1].cumsum()[::-1] + 1)
        return np.append(1, (1 - hazard[:-1]).cumprod())


class Admission:
    def __init__(self, cache_tokens: int, max_running: int) -> None:
        self._room = cache_tokens
        self._places = max_running * 33 // 32  # a few more, for answers that end unexpectedly
        furthest = min(_MAX_STEPS, max(_MIN_STEPS, cache_tokens / _CACHE_TOKENS_PER_STEP))
        self._ahead = np.array([0, *np.geomspace(8, furthest, 24)])
        self._waiting: OrderedDict[Claim, asyncio.Future[None]] = OrderedDict()
        self._unstarted: OrderedDict[Claim, None] = OrderedDict()  # sent, and not yet running
        self._admitted: set[Claim] = set()
        self._running = self._step = self._worst_case_tokens = 0
        self._used: float | None = None  # tokens of the cache, while that count fits the claims
        self._tokens_per_byte, self._held_per_token = 0.25, 1.0
        self._lengths = Lengths()
        self._plan: _Plan | None = None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def enter(self, claim: Claim) -> None:
        """Requests go in the order in which they came. Call `leave` afterwards, in any case."""
        if self._waiting or not self._admit(claim):
            self._waiting[claim] = turn = asyncio.get_running_loop().create_future()
            await turn

    def leave(self, claim: Claim) -> None:
        self._waiting.pop(claim, None)
        self._unstarted.pop(claim, None)
        if claim in self._admitted:
            self._admitted.remove(claim)
            self._worst_case_tokens -= _worst_case_tokens(claim)
        if claim.began is not None:
            self._running, self._used = self._running - claim.answers, None
            length = self._step - claim.began
            self._lengths.add(length, was_cut=length >= 0.95 * claim.max_tokens - 2)
        if not self._admitted:  # no step will come
            self._plan = None
            self._admit_waiting()

    def note_step(self, running: int, usage: float) -> None:
        """Takes how many answers vLLM is writing, and the share of its cache that they hold."""
        self._step += 1
        # vLLM tells of an end before the request leaves here.
        self._used = usage * self._room if self._running <= running else None
        while self._unstarted and self._running < running:
            claim, _ = self._unstarted.popitem(last=False)
            claim.began = self._step
            self._running += claim.answers
        if self._step % _STEPS_BETWEEN_PLANS == 0:
            self._plan = None
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._waiting and self._admit(next(iter(self._waiting))):
            _, turn = self._waiting.popitem(last=False)
            if not turn.done():
                turn.set_result(None)

    def _admit(self, claim: Claim) -> bool:
        most = self._worst_case_tokens + _worst_case_tokens(claim)
        if self._plan or (self._admitted and most > self._room):
            self._plan = self._plan or self._new_plan()
            if not self._plan.takes(claim):
                return False
        self._admitted.add(claim)
        self._unstarted[claim], self._worst_case_tokens = None, most
        return True

    def _new_plan(self) -> "_Plan":
        """vLLM's own count shows what prompts take, with their shared prefixes held once."""
        running = [claim for claim in self._admitted if claim.began]
        ages = np.array([self._step - claim.began + 1 for claim in running if claim.began])
        if self._used and running:
            written = ages @ [claim.answers for claim in running]
            prompt_bytes = sum(claim.prompt_bytes for claim in running)
            self._held_per_token = min(1, self._used / written)  # less with a sliding window
            self._tokens_per_byte = max(0, self._used - written) / prompt_bytes
        plan = _Plan(
            room=self._room,
            places=self._places,
            ahead=self._ahead,
            survival=self._lengths.survival(ages),
            tokens_per_byte=self._tokens_per_byte,
            held_per_token=self._held_per_token,
        )
        plan.add_running(running, ages)
        plan.add_unstarted(list(self._unstarted))
        return plan


@dataclass
class _Plan:
    """Holds the mean and the variance of the cache's use in each stretch of the steps ahead."""

    room: int
    places: int
    ahead: Any  # the step at which each stretch begins, and then the last one's end
    survival: Any
    tokens_per_byte: float
    held_per_token: float

    def __post_init__(self) -> None:
        stretches = len(self.ahead) - 1
        self._mean = np.zeros(stretches)
        self._variance = np.zeros(stretches)
        self._free_places = np.full(stretches, float(self.places))
        self._unstarted_answers = 0
        self._is_full = False

    def takes(self, claim: Claim) -> bool:
        if not self._is_full:
            (wait,) = self.add_unstarted([claim])
            use = self._mean + _DEVIATIONS * self._variance**0.5
            # The first stretch is left out, so that a request is there when its room comes free.
            # Until then vLLM holds it back, or drops it before it has cost more than its prompt.
            self._is_full = use[1:].max() > self.room or wait > _MAX_WAIT_STEPS
        return not self._is_full

    def add_running(self, claims: list[Claim], ages: Any) -> None:
        self._free_places -= self._add(claims, ages)

    def add_unstarted(self, claims: list[Claim]) -> Any:
        """Returns for how many steps each is expected to wait for a place."""
        answers = [claim.answers for claim in claims]
        positions = self._unstarted_answers + np.cumsum(answers)
        self._unstarted_answers += sum(answers)
        waits = self.ahead[self._free_places.searchsorted(positions)]
        self._add(claims, ages=-waits)
        return waits

    def _add(self, claims: list[Claim], ages: Any) -> Any:
        """Returns how many of these answers are expected to run in each stretch."""
        # Each array has a row for each claim, and a column for each stretch.
        prompt_bytes = _column([claim.prompt_bytes for claim in claims])
        answers = _column([claim.answers for claim in claims])
        ages = _column(ages)
        limits = _column([claim.max_tokens for claim in claims])
        limits = np.maximum(limits, ages + 1)  # a step that it sat out ages it too
        first_lengths = ages + self.ahead[:-1]
        last_lengths = ages + self.ahead[1:]

        reaching = np.interp(first_lengths, _LENGTHS, self.survival)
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
    return claim.prompt_bytes // 2 + claim.max_tokens * claim.answers
