"""Whole jobs on several replicas, of which some misbehave."""

import asyncio
import itertools
import time
from collections import Counter

import pytest

from batchgen.state.output import Output
from batchgen.storage.disk import Disk
from tests.support.in_process import Echo, submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of
from tests.support.server import WARM_UP, prompt_of

pytestmark = pytest.mark.usefixtures("virtual_clock")


class Engines:
    """Numbers the engines as they are built, and notes what each is sent."""

    def __init__(self, seconds=lambda number: 0.01, may_start=lambda number: True):
        self.sent, self.sent_at, self.stopped = [], [], []
        self._seconds, self._may_start, self._numbers = seconds, may_start, itertools.count()

    def __call__(self, config):
        engines, number = self, next(self._numbers)

        class Numbered(Echo):
            async def start(self):
                while not engines._may_start(number):
                    await asyncio.sleep(0.1)

            async def send(self, request):
                if (prompt := prompt_of(request.body)) != WARM_UP:
                    engines.sent.append((number, prompt))
                    engines.sent_at.append(time.monotonic())
                    await asyncio.sleep(engines._seconds(number))
                return await super().send(request)

            async def stop(self):
                engines.stopped.append((number, len(engines.sent)))

        return Numbered(config)

    def shares(self):
        return Counter(number for number, *_ in self.sent)


def pool_job(folder, count, replicas, stall_s=300, **engine):
    engine = {"replicas": replicas, "max_concurrency": 8} | engine
    return make_job(folder, prompts(count), engine=engine, retry={"stall_timeout_s": stall_s})


def test_healthy_replicas_share_the_work_and_send_nothing_twice(tmp_path):
    engines = Engines(lambda number: 0.03)
    submit(job := pool_job(tmp_path, 600, 4), engines)
    assert_each_once(job, prompts(600))
    assert len(engines.sent) == 600 and len(engines.shares()) == 4


def test_a_replica_that_holds_the_long_answers_is_not_copied(tmp_path):
    sent = []

    class Writing(Echo):
        async def send(self, request):
            sent.append(prompt_of(request.body))
            await asyncio.sleep(0.04 * (tokens := request.body["max_tokens"]))
            usage = {"prompt_tokens": 1, "completion_tokens": tokens}
            return await super().send(request) | {"usage": usage}

    limits = [250] * 16 + [10] * 32
    records = [r | {"params": {"max_tokens": n}} for r, n in zip(prompts(48), limits, strict=True)]
    submit(make_job(tmp_path, records, engine={"replicas": 2, "max_concurrency": 16}), Writing)
    assert len(sent) - sent.count(WARM_UP) == 48


def test_a_replica_that_answers_only_the_probe_loses_its_work_and_is_restarted(tmp_path):
    engines = Engines(lambda number: 3600 if number == 0 else 0.3)
    summary = submit(job := pool_job(tmp_path, 900, 3, stall_s=3), engines)
    assert_each_once(job, prompts(900))
    assert summary.engine_restarts == 1 and engines.shares()[3]
    assert engines.stopped[0][0] == 0 and engines.stopped[0][1] < 900  # well before the end
    assert {row["attempts"] for row in rows_of(job)} == {1}


def test_the_last_tasks_do_not_wait_for_a_replica_that_is_far_behind(tmp_path):
    engines = Engines(lambda number: 300 if number == 0 else 0.1)
    submit(job := pool_job(tmp_path, 300, 2), engines)
    assert_each_once(job, prompts(300))
    assert engines.shares()[0] and engines.shares()[1] == 300  # it waited for no slow answer


def test_a_replica_that_joins_when_all_the_rest_is_reserved_gets_work(tmp_path):
    engines = Engines(lambda n: 0.1, lambda n: n == 0 or len(engines.sent) > 250)
    submit(pool_job(tmp_path, 400, 2), engines)
    assert engines.shares()[1] > 30 and len(engines.sent) == 400


@pytest.mark.parametrize("live", [1, 2])
def test_the_live_replicas_share_the_whole_rate(tmp_path, live):
    engines = Engines(lambda number: 0, lambda number: number < live)
    submit(pool_job(tmp_path, 128, 8, requests_per_minute=60 * 32), engines)
    assert len(engines.shares()) == live
    second = engines.sent_at[0] + 1
    sent = sum(second <= at < second + 1 for at in engines.sent_at)
    assert 30 <= sent <= 34  # it would be 4 for each, if the rate were divided by the pool


def test_a_replica_takes_no_more_while_its_engines_queue_will_last(tmp_path):
    holding, most = set(), []

    class Queueing(Echo):
        """Runs eight requests at a time, and would take 400."""

        async def send(self, request):
            holding.add(prompt := prompt_of(request.body))
            await asyncio.sleep(0 if most or prompt == WARM_UP else 1)
            most.extend([len(holding)] * (prompt != WARM_UP))
            holding.remove(prompt)
            return await super().send(request)

        def queued(self):
            return max(0, len(holding) - 8)

    class OneTaskAtATime(Disk):
        """On Ray, each task takes a round trip, in which the engine takes up the one before."""

        def read(self, url, *span):
            if "/tasks/" in url:
                tasks = [entry.url for entry in self.files(url.rpartition("/")[0])]
                time.sleep(0.01 * tasks.index(url))
            return super().read(url, *span)

    job = pool_job(tmp_path, 400, 1, max_concurrency=400)
    submit(job, Queueing, Output(job.output.path, OneTaskAtATime()))
    assert 50 < most[0] < 150
