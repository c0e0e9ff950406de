"""Admission, over a cache that is only counted. Each running answer gains a token at each step."""

import asyncio
import random

import pytest

from batchgen.engines.vllm.admission import Admission, Claim, claim_of
from batchgen.records import Request

CACHE = 140_000


async def use_of_cache(lengths, limit=None, prompt=50, shared=0, places=10_000):
    """Returns the share of the cache that the answers want at each step, if none is preempted."""
    admission, running, used = Admission(CACHE, places), {}, []

    queue = []

    async def write(length):
        claim = Claim(4 * (prompt + shared), limit or length)
        await admission.enter(claim)
        queue.append((claim, [0, length]))

    tasks = [asyncio.create_task(write(length)) for length in lengths]
    while running or queue or not all(task.done() for task in tasks):
        await asyncio.sleep(0)
        while queue and len(running) < places:
            running.update([queue.pop(0)])
        for progress in running.values():
            progress[0] += 1
        ended = [claim for claim, (made, length) in running.items() if made == length]
        for claim in ended:
            del running[claim]
        used.append((shared + sum(prompt + made for made, _ in running.values())) / CACHE)
        admission.note_step(len(running), used[-1])
        for claim in ended:  # as in a replica, only after vLLM's count
            admission.leave(claim)
    return used


def test_answers_of_set_lengths_fill_the_cache_and_never_outgrow_it():
    used = asyncio.run(use_of_cache([400] * 700 + [200] * 700 + [60] * 700))
    assert 0.9 < max(used) <= 1


def test_those_that_wait_for_a_place_are_not_taken_to_be_over_early():
    assert max(asyncio.run(use_of_cache([400, 400, 200] * 500, places=400))) <= 1


def test_when_many_answers_end_in_one_step_their_successors_already_wait_in_the_engine():
    used = asyncio.run(use_of_cache([250] * 1600, places=400))
    after_the_first_end = used[250]
    assert after_the_first_end == 400 * (50 + 1) / CACHE
    assert max(used) <= 1


def test_a_generous_max_tokens_does_not_keep_the_cache_empty():
    dice = random.Random(0)
    lengths = [min(900, 5 + int(dice.lognormvariate(5, 0.6))) for _ in range(6000)]
    middle = (used := asyncio.run(use_of_cache(lengths, limit=30_000)))[400:1000]
    assert sum(middle) / len(middle) > 0.8
    assert sum(share > 1 for share in used) < len(used) / 10


def test_a_shared_prefix_is_counted_once():
    assert max(asyncio.run(use_of_cache([100] * 3000, shared=35_000))) > 0.85


def test_one_that_is_larger_than_the_cache_runs_alone():
    assert len(asyncio.run(use_of_cache([40, 40], prompt=2 * CACHE))) >= 80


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
