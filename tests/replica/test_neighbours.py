"""One job's trouble does not stop, slow or starve another on the same engine.

Time is virtual here, so a wait is a count of what the product asked for.
"""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchgen.engines import Engine, EngineDied
from batchgen.errors import PoisonRecordsError, StorageError
from batchgen.pool.in_process import InProcessPipeline
from batchgen.replica import isolation
from tests.support.in_process import SharedPool, submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of
from tests.support.server import WARM_UP, answer, prompt_of

pytestmark = pytest.mark.usefixtures("virtual_clock")

PLACES = 16
START_S = 5
ANSWER_S = 0.5


class Bench:
    """Is called in place of an engine's class. `KILL 9` kills the engine after 9 s."""

    def __init__(self):
        self.starts = []
        self.sent = []  # each prompt, with its time and how many were then in flight

    def __call__(self, config):
        bench = self

        class Fragile(Engine):
            in_flight = 0

            async def start(self):
                await asyncio.sleep(START_S)
                bench.starts.append(time.monotonic())

            async def send(self, request):
                prompt = prompt_of(request.body)
                if prompt == WARM_UP:
                    return answer(request.body)
                self.in_flight += 1
                bench.sent.append((prompt, time.monotonic(), self.in_flight))
                try:
                    if prompt.startswith("KILL"):
                        await asyncio.sleep(float(prompt.split()[1]))
                        raise EngineDied("It blew up.")
                    await asyncio.sleep(ANSWER_S)
                finally:
                    self.in_flight -= 1
                usage = {"usage": {"prompt_tokens": 1 << 64}} if prompt == "HUGE" else {}
                return answer(request.body) | usage

        return Fragile(config)

    def longest_wait_of(self, tag):
        """Leaves out the time in which the engine restarted."""
        times = [at for prompt, at, _ in self.sent if prompt.startswith(tag)]
        return max(
            later - earlier - START_S * sum(earlier < start <= later for start in self.starts)
            for earlier, later in itertools.pairwise(times)
        )


def job_in(folder, name, records, **engine):
    (folder / name).mkdir()
    sections = {"engine": {"max_concurrency": PLACES} | engine, "optimize": {"order": False}}
    return make_job(folder / name, records, **sections)


def beside_an_innocent_job(folder, bench, troubled, innocents=600):
    """Returns the troubled job, and the future of its run."""
    innocent = job_in(folder, "b", prompts(innocents, "b"))
    job = job_in(folder, "a", [{"prompt": prompt} for prompt in troubled])
    with SharedPool(job, bench) as pool, ThreadPoolExecutor() as threads:
        spared = threads.submit(submit, innocent, pool=pool)
        future = threads.submit(submit, job, pool=pool)
        assert spared.result().exit_code == 0
    assert_each_once(innocent, prompts(innocents, "b"))
    return job, future


def test_a_reply_that_claims_absurdly_many_tokens_fails_its_record(tmp_path):
    job, _ = beside_an_innocent_job(tmp_path, bench := Bench(), ["HUGE", "fine"], innocents=40)
    assert [row["error_code"] for row in rows_of(job)] == ["server_error", None]
    assert len(bench.starts) == 1


def test_a_job_that_cannot_open_its_output_on_the_replica_ends_alone(tmp_path, monkeypatch):
    visit = InProcessPipeline._visit

    async def visit_or_fail(pipeline, replica, run):
        if pipeline._work.job.output.path.endswith("/a/out"):
            raise StorageError("The bucket does not exist.")
        await visit(pipeline, replica, run)

    monkeypatch.setattr(InProcessPipeline, "_visit", visit_or_fail)
    _, run = beside_an_innocent_job(tmp_path, bench := Bench(), ["fine"], innocents=40)
    assert "The bucket does not exist" in str(run.exception())
    assert len(bench.starts) == 1


@pytest.mark.parametrize("kills_after_s", [0, 15])
def test_a_poison_record_neither_holds_up_nor_slows_another_job(tmp_path, kills_after_s):
    troubled = ["a0", "a1", f"KILL {kills_after_s}", "a3"]
    innocents = 3000 if kills_after_s else 1000
    job, _ = beside_an_innocent_job(tmp_path, bench := Bench(), troubled, innocents)
    assert [row["error_code"] for row in rows_of(job)] == [None, None, "engine_crash", None]
    assert bench.longest_wait_of("b") <= 2 * isolation.MAX_HOLD_S
    after_the_search = [load for _, at, load in bench.sent if at > bench.starts[-1]]
    assert max(after_the_search) == PLACES


def test_a_job_that_is_held_to_a_slow_rate_leaves_its_share_to_the_other(tmp_path):
    paced = job_in(tmp_path, "a", prompts(40, "a"), requests_per_minute=60)
    quick = job_in(tmp_path, "b", prompts(600, "b"))
    with SharedPool(paced, bench := Bench()) as pool, ThreadPoolExecutor() as threads:
        list(threads.map(lambda job: submit(job, pool=pool), [paced, quick]))
    loads = [load for prompt, _, load in bench.sent if prompt.startswith("b")]
    assert max(loads[200:400]) >= PLACES - 2


def test_a_job_that_keeps_killing_a_shared_engine_is_ended(tmp_path):
    _, run = beside_an_innocent_job(tmp_path, bench := Bench(), ["KILL 0"] * 50, innocents=2500)
    assert isinstance(run.exception(), PoisonRecordsError)
    assert len(bench.starts) <= isolation.MAX_SHARED_DEATHS + 2
