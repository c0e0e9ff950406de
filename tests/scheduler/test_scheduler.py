"""The scheduler's judgements about replicas, on a clock that the test moves."""

import asyncio
import functools
from dataclasses import replace

import pytest

from batchgen.results.summary import ReplicaStatus
from batchgen.scheduler import policy
from batchgen.scheduler.messages import Report
from batchgen.scheduler.policy import Pace
from batchgen.scheduler.scheduler import Scheduler
from batchgen.state.documents import Manifest, TaskRef
from batchgen.state.tally import PartInfo, Tally

STALL_S = 300
PART = PartInfo(1, 0, Tally(ok=1))


def on_a_loop(test):
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


def report(name, tasks="", records=1, latency_s=1.0, stalled_s=0.0):
    status = ReplicaStatus(name, state="running", records=records)
    return Report(status, dict.fromkeys(tasks, Tally()), latency_s, stalled_s)


class Pool:
    def __init__(self, tasks, expects_tasks=False, size=2):
        self.now, self.restarted = 1000.0, []
        refs = [TaskRef(name, "x", 1) for name in tasks]
        self.scheduler = Scheduler(
            refs, expects_tasks, size, STALL_S, self.restarted.append, lambda: self.now
        )

    async def join(self, *names, slot=None):
        for name in names:
            await self.scheduler.join(slot or name, name, report(name, records=0))

    async def ask(self, name):
        """Returns the replica's request for a task, which may still be waiting."""
        asking = asyncio.ensure_future(self.scheduler.take(name, 0))
        await asyncio.sleep(0)
        return asking

    async def after(self, seconds, *reports):
        self.now += seconds
        for one in reports:
            await self.scheduler.report(one)
        update = await self.scheduler.next_update(0)
        await asyncio.sleep(0.001)
        return update


@pytest.mark.parametrize(
    ("latency_s", "baseline_s", "stalled_s", "pace"),
    [
        (20, 10, 0, Pace.KEEPING_UP),
        (1, 0.01, 0, Pace.KEEPING_UP),  # too short to be worth a copy
        (40, 10, 0, Pace.BEHIND),
        (600, 500, 600, Pace.BEHIND),  # long answers everywhere
        (600, 10, 600, Pace.STUCK),
    ],
)
def test_a_replica_is_judged_against_the_others(latency_s, baseline_s, stalled_s, pace):
    one = report("one", latency_s=latency_s, stalled_s=stalled_s)
    assert policy.pace_of(one, policy.Baseline(baseline_s), STALL_S) is pace


@pytest.mark.parametrize(
    ("rates", "pace"),
    [
        ({"replica": 100, "request": 1, "steps": 4}, Pace.BEHIND),
        ({"replica": 100, "request": 30, "steps": 4}, Pace.KEEPING_UP),  # few and long answers
        ({"replica": 900, "request": 1, "steps": 4}, Pace.KEEPING_UP),  # a long queue
        ({"replica": 100, "request": 1, "steps": 40}, Pace.KEEPING_UP),  # none has ended lately
    ],
)
def test_a_late_replica_is_slow_only_if_it_does_less_work(rates, pace):
    baseline = policy.Baseline(1, {"replica": 1000, "request": 30, "steps": 40})
    assert (
        policy.pace_of(replace(report("one", latency_s=9), rates=rates), baseline, STALL_S) is pace
    )


def test_of_two_replicas_the_quicker_is_the_measure_unless_it_has_answered_nothing():
    slow, quick = report("a", latency_s=9), report("b", latency_s=1)
    assert policy.baseline_of([slow, quick]).latency_s == 1
    assert policy.baseline_of([slow, report("b", records=0)]).latency_s == 9


@on_a_loop
async def test_a_late_report_blames_no_record_and_gets_no_task_twice():
    pool = Pool("a")
    await pool.join("one")
    await (await pool.ask("one"))
    again = await pool.ask("one")
    for _ in range(3):
        assert (await pool.after(11)).replicas == []
        assert len((await pool.after(1, report("one", "a"))).replicas) == 1
    assert not again.done()
    await pool.join("two")
    other = await pool.ask("two")
    await pool.after(11, report("two"))
    assert (other.result().task.name, other.result().deaths) == ("a", 0)
    assert (await pool.scheduler.report(report("one", "a"))).dropped == ["a"]


@on_a_loop
async def test_a_replica_that_stays_silent_is_restarted_and_that_counts_as_a_death():
    pool = Pool("a")
    await pool.join("one", "loading")
    await pool.ask("one")
    await pool.after(STALL_S)
    assert pool.restarted == []
    await pool.after(11)
    await pool.after(1)
    assert pool.restarted == ["one"]
    await pool.join("next", slot="one")
    assert (await (await pool.ask("next"))).deaths == 1


@pytest.mark.parametrize(("stalled_s", "restarted"), [(1, []), (11, ["slow"])])
@on_a_loop
async def test_a_replica_is_restarted_if_it_answers_nothing_of_what_another_finishes(
    stalled_s, restarted
):
    pool = Pool("ab")
    await pool.join("slow", "quick")
    await pool.ask("slow"), await pool.ask("slow")
    copy, lagging = await pool.ask("quick"), report("slow", "ab", latency_s=11, stalled_s=stalled_s)
    await pool.after(1, lagging, report("quick"))
    await pool.scheduler.done(copy.result().task.name, PART, report("quick"))
    assert pool.restarted == restarted
    assert (await pool.scheduler.report(lagging)).dropped == ["a"]
    if restarted:
        await pool.join("next", slot="slow")
        assert (await (await pool.ask("next"))).deaths == 0


@pytest.mark.parametrize(("expects_tasks", "released"), [(False, 2), (True, 0)])
@on_a_loop
async def test_at_the_end_idle_replicas_are_released_but_for_a_spare(expects_tasks, released):
    pool, names = Pool("a", expects_tasks), ["busy", "x", "y", "z"]
    await pool.join(*names)
    _, *idle = [await pool.ask(name) for name in names]
    await pool.after(5, *map(report, names))
    assert not any(asking.done() for asking in idle)
    await pool.after(6, *map(report, names))
    assert [asking.result() for asking in idle if asking.done()] == [None] * released


@on_a_loop
async def test_a_window_that_is_reported_twice_is_queued_once():
    pool, manifest = (
        Pool("", expects_tasks=True),
        Manifest(1, 0, 0, [TaskRef("a", "x", 1)], {}, None),
    )
    await pool.join("one", "two")
    for name in ("one", "two"):
        await pool.scheduler.add_manifest(manifest)
        asking = await pool.ask(name)
    assert (await pool.after(0)).manifests == [manifest] and not asking.done()


@pytest.mark.parametrize(("has_loaded", "max_deaths"), [(False, 3), (True, 20)])
@on_a_loop
async def test_replicas_that_keep_dying_with_nothing_done_end_the_run(has_loaded, max_deaths):
    pool = Pool("a", size=1)
    for deaths in range(max_deaths + 2):
        await pool.join(str(deaths), slot="only")
        if has_loaded:
            await pool.ask(str(deaths))
        assert bool((await pool.after(0)).failure) == (deaths > max_deaths)


@on_a_loop
async def test_a_larger_pool_sends_no_more_reports():
    pool = Pool("")
    await pool.join(*map(str, range(1000)))
    assert 1000 / (await pool.scheduler.report(report("0"))).next_report_s == 125
