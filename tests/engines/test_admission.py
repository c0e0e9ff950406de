"""Admission, over a cache that is only counted. Each running answer gains a token at each step."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass, field

import pytest

from batchgen.engines.vllm.admission import Admission, Claim, claim_of
from batchgen.records import Request

CACHE = 140_000


@dataclass
class Answer:
    claim: Claim
    length: int
    made: int = 0


@dataclass
class Core:
    """Schedules as vLLM does: it starts what fits now, and drops the newest when it is full."""

    limit: int | None = None
    prompt: int = 50
    shared: int = 0
    places: int = 10_000
    used: list[float] = field(default_factory=list)  # the share of the cache, at each step
    held_back: list[int] = field(default_factory=list)  # by the admission, at each step
    dropped: list[int] = field(default_factory=list)  # how many tokens each of those had made

    def __post_init__(self):
        self.admission = Admission(CACHE, self.places)
        self.queue = deque()
        self.running = []

    def write(self, lengths):
        asyncio.run(self._write(lengths))
        return self

    async def _write(self, lengths):
        tasks = [asyncio.create_task(self._send(length)) for length in lengths]
        while self.running or self.queue or not all(task.done() for task in tasks):
            await asyncio.sleep(0)
            self._schedule()
            self._step()

    async def _send(self, length):
        claim = Claim(4 * (self.prompt + self.shared), self.limit or length)
        await self.admission.enter(claim)
        self.queue.append(Answer(claim, length))

    def _schedule(self):
        def wanted_by(answer):
            return self.prompt + answer.made + 1

        wanted = self.shared + sum(map(wanted_by, self.running))
        while wanted > CACHE and len(self.running) > 1:
            self.queue.appendleft(self.running.pop())
            self.dropped.append(self.queue[0].made)
            wanted -= wanted_by(self.queue[0])
        while self.queue and len(self.running) < self.places:
            wanted += wanted_by(self.queue[0])
            if wanted > CACHE and self.running:
                break
            self.running.append(self.queue.popleft())

    def _step(self):
        for answer in self.running:
            answer.made += 1
        ended = [answer for answer in self.running if answer.made == answer.length]
        self.running = [answer for answer in self.running if answer.made < answer.length]
        held = self.shared + sum(self.prompt + answer.made for answer in self.running)
        self.used.append(held / CACHE)
        self.admission.note_step(len(self.running), held / CACHE)
        self.held_back.append(self.admission.waiting)
        for answer in ended:  # as in a replica, only after vLLM's count
            self.admission.leave(answer.claim)


def test_answers_of_set_lengths_fill_the_cache_and_next_to_nothing_is_written_twice():
    lengths = [400] * 700 + [200] * 700 + [60] * 700
    core = Core().write(lengths)
    assert max(core.used) > 0.9
    assert sum(core.dropped) < sum(lengths) / 500


def test_those_that_wait_for_a_place_are_not_taken_to_be_over_early():
    lengths = [400, 400, 200] * 500
    core = Core(places=400).write(lengths)
    assert sum(core.dropped) < sum(lengths) / 500


def test_when_many_answers_free_their_places_at_once_their_successors_are_there():
    core = Core(places=400).write([250] * 1600)
    assert core.used[250] == 400 * (core.prompt + 1) / CACHE
    assert not core.dropped


def test_when_many_answers_free_their_room_at_once_their_successors_are_there():
    core = Core().write([400] * 620)
    assert core.held_back[380] > 300
    assert core.held_back[396] == 0  # the first ones end at step 400


def test_a_generous_max_tokens_does_not_keep_the_cache_empty():
    dice = random.Random(0)
    lengths = [min(900, 5 + int(dice.lognormvariate(5, 0.6))) for _ in range(6000)]
    core = Core(limit=30_000).write(lengths)
    middle = core.used[400:1000]
    assert sum(middle) / len(middle) > 0.8
    assert sum(core.dropped) < sum(lengths) / 500


def test_a_shared_prefix_is_counted_once():
    assert max(Core(shared=35_000).write([100] * 3000).used) > 0.85


def test_one_that_is_larger_than_the_cache_runs_alone():
    assert len(Core(prompt=2 * CACHE).write([40, 40]).used) >= 80


def test_one_that_is_cancelled_while_it_waits_holds_nobody_up():
    async def run():
        admission, claims = Admission(CACHE, 8), [Claim(3 * CACHE, 100) for _ in range(3)]
        first, second, third = (asyncio.create_task(admission.enter(one)) for one in claims)
        await first
        assert admission.waiting == 2
        second.cancel()
        admission.leave(claims[1])
        admission.leave(claims[0])
        await asyncio.wait_for(third, 60)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("kind", "params", "limit"),
    [
        ("chat", {}, 4096),
        ("chat", {"max_tokens": 10**30}, 4096),
        ("chat", {"max_tokens": 8}, None),
        ("embedding", {}, None),
    ],
)
def test_only_long_answers_wait(kind, params, limit):
    claim = claim_of(Request(kind, params), 4096)
    assert (claim and claim.max_tokens) == limit
