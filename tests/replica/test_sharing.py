"""Several jobs on one pool: they share its engines, and nothing else."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchgen
from batchgen.engines import Engine, EngineDied, InvalidRecord
from batchgen.errors import LimitError, UsageError
from tests.support.in_process import SharedPool, submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of, wait_for
from tests.support.server import WARM_UP, answer, prompt_of

pytestmark = pytest.mark.usefixtures("virtual_clock")


class Lab:
    """Is called in place of an engine's class. Its requests wait until it is open."""

    def __init__(self):
        self.starts, self.stops, self.bodies, self.waiting, self.is_open = 0, 0, [], [], True

    def __call__(self, config):
        lab = self

        class Fragile(Engine):
            is_dead = False

            async def start(self):
                lab.starts += 1

            async def stop(self):
                lab.stops += 1

            async def send(self, request):
                if request.body.get("top_k") == 0:
                    raise InvalidRecord("top_k is too low")
                lab.bodies.append(request.body)
                if (prompt := prompt_of(request.body)) != WARM_UP:
                    lab.waiting.append(prompt)
                    try:
                        while not lab.is_open:
                            await asyncio.sleep(0.005)
                        self.is_dead |= prompt == "KILL"
                        await asyncio.sleep(0.005)
                    finally:
                        lab.waiting.remove(prompt)
                if self.is_dead:
                    raise EngineDied("It blew up.")
                return answer(request.body)

        return Fragile(config)


@pytest.fixture
def lab():
    return Lab()


def job_in(folder, name, records, **sections):
    (folder / name).mkdir()
    return make_job(folder / name, records, **{"engine": {"max_concurrency": 8}} | sections)


def together(lab, *jobs):
    """Holds the engine until each job has a request in it. Returns each one's future."""
    with SharedPool(jobs[0], lab) as pool, ThreadPoolExecutor() as threads:
        lab.is_open = False
        futures = [threads.submit(submit, job, pool=pool) for job in jobs]
        wait_for(lambda: len({prompt[0] for prompt in lab.waiting} - {"K"}) == len(jobs), 60)
        lab.is_open = True
    return futures


def test_jobs_in_a_row_meet_one_engine_which_ends_with_its_pool(tmp_path, lab):
    jobs = [job_in(tmp_path, name, prompts(20, name)) for name in "ab"]
    with SharedPool(jobs[0], lab) as pool:
        for job in jobs:
            assert submit(job, pool=pool).spent.prompt_tokens == 3 * 21
        assert (lab.starts, lab.stops) == (1, 0)
    assert lab.stops == 1
    for job, name in zip(jobs, "ab", strict=True):
        assert_each_once(job, prompts(20, name))


def test_a_job_that_is_refused_leaves_the_engine_to_the_next(tmp_path, lab):
    wrong = job_in(tmp_path, "a", prompts(3), request={"params": {"top_k": 0}})
    with SharedPool(wrong, lab) as pool:
        with pytest.raises(UsageError, match="top_k is too low"):
            submit(wrong, pool=pool)
        assert submit(job_in(tmp_path, "b", prompts(3)), pool=pool).records.ok == 3
    assert lab.starts == 1


def test_each_job_has_its_own_limit_and_credentials(tmp_path, lab):
    own = {"limits": {"max_tokens": 100}, "request": {"params": {"api_key": "of-job-a"}}}
    jobs = job_in(tmp_path, "a", prompts(300, "a"), **own), job_in(tmp_path, "b", prompts(300, "b"))
    limited, free = together(lab, *jobs)
    assert isinstance(limited.exception(), LimitError)
    assert free.result().spent.prompt_tokens == 3 * 301
    assert_each_once(jobs[1], prompts(300, "b"))
    keys = {(prompt_of(body)[0], body.get("api_key")) for body in lab.bodies}
    assert keys - {("H", None), ("H", "of-job-a")} == {("a", "of-job-a"), ("b", None)}
    assert lab.starts == 1


@pytest.mark.parametrize("innocents", [1, 100])
def test_a_record_that_kills_the_engine_gets_no_other_jobs_blamed(tmp_path, lab, innocents):
    killers = [{"id": f"k{n}", "prompt": "KILL"} for n in range(2)]
    guilty = job_in(tmp_path, "a", [*killers, *prompts(3, "a")], optimize={"order": False})
    other = job_in(tmp_path, "b", prompts(innocents, "b"))
    _, spared = together(lab, guilty, other)
    assert_each_once(other, prompts(innocents, "b"))
    assert [row["error_code"] for row in rows_of(guilty)] == [*["engine_crash"] * 2, *[None] * 3]
    assert spared.result().engine_restarts <= 2 < batchgen.status(guilty).engine_restarts
