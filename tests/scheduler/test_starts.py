"""Replicas that do not start, on one event loop."""

import pytest

from batchgen.errors import BatchgenError, Failure
from batchgen.scheduler import starts
from batchgen.scheduler.scheduler import Scheduler
from tests.support.in_process import submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of

pytestmark = pytest.mark.usefixtures("virtual_clock")


def unreliable(folder, outcomes, replicas=3, delay=0.5):
    engine = {
        "type": "tests.support.engines:Unreliable",
        "replicas": replicas,
        "start_timeout_s": 0.5,
        "max_concurrency": 8,
        "args": {"folder": str(folder), "starts": outcomes, "delay": delay},
    }
    return make_job(folder, prompts(200), engine=engine)


def test_one_replica_that_starts_is_enough(tmp_path):
    job = unreliable(tmp_path, ["fail", "hang", "work"])
    summary = submit(job, None)
    assert_each_once(job, prompts(200))
    assert "did not start" in summary.warnings[0] and summary.engine_restarts == 0


@pytest.mark.parametrize(("what", "cause"), [("fail", "ECC"), ("hang", "start_timeout_s")])
def test_a_job_that_no_replica_can_start_ends_with_the_cause(tmp_path, what, cause):
    job = unreliable(tmp_path, [what])
    with pytest.raises(BatchgenError, match=cause):
        submit(job, None)
    assert len(list(tmp_path.glob("start-*"))) == 3 and rows_of(job) == []


@pytest.mark.parametrize(("then", "tries"), [("work", 2), ("fail", starts.MAX_TRIES)])
def test_a_failed_start_is_tried_again_a_few_times(tmp_path, monkeypatch, then, tries):
    monkeypatch.setattr(starts, "FIRST_PAUSE_S", 1)
    submit(unreliable(tmp_path, ["work", "fail", then], replicas=2), None)
    assert len(list(tmp_path.glob("start-*"))) == 1 + tries


def test_the_scheduler_times_a_start_from_before_it_could_block_its_replica(tmp_path, monkeypatch):
    join = Scheduler.join
    times = []

    async def noting_join(scheduler, slot, actor, report):
        times.append(report.starting_s)
        return await join(scheduler, slot, actor, report)

    monkeypatch.setattr(Scheduler, "join", noting_join)
    submit(unreliable(tmp_path, ["work"], replicas=1), None)
    assert times == [0]


def test_replicas_whose_nodes_have_yet_to_come_are_waited_for_a_while():
    failed, failure = starts.FailedStarts(expected=4), Failure("no")
    failed.add("slot", "node", failure, now=0, is_final=True)
    assert (failed.verdict(1, now=60), failed.verdict(1, now=601)) == (None, failure)
    assert failed.verdict(4, now=1) == failure
    assert failed.pause_s("slot", "another node") == 0 and failed.verdict(4, now=1) is None
