"""No two starts of an engine draw the same samples."""

import shutil
import sys
from unittest import mock

import pytest
from aiohttp import web

from batchgen.engines import Engine, EngineConfig, EngineDied, Misconfigured, openai
from batchgen.engines.vllm.settings import engine_arguments
from batchgen.records import Request
from tests.support.in_process import retry, submit
from tests.support.jobs import make_job, prompts, rows_of, write_jsonl
from tests.support.server import WARM_UP, answer, prompt_of
from tests.support.shared_engine import SMALL, running


def seeds_of_a_jobs_life(folder, **args):
    """Returns what vLLM is given at a start, a restart, two replicas' resume, and a retry."""
    seeds = []

    class Recording(Engine):
        async def start(self):
            seeds.append(engine_arguments(self.config, "m", on_cpu=False)["seed"])

        async def send(self, request):
            if len(seeds) == 1 and prompt_of(request.body) != WARM_UP:
                raise EngineDied("The device was lost.")
            return answer(request.body, finish_reason="length")

    submit(make_job(folder, prompts(1), engine={"args": args}), Recording)
    write_jsonl(folder / "in/b.jsonl", prompts(1, "b"))
    submit(make_job(folder, engine={"args": args, "replicas": 2}), Recording)
    retry(make_job(folder, engine={"args": args}), Recording, truncated=True)
    assert len(seeds) == 5
    return set(seeds)


def test_every_start_has_a_seed_of_its_own(tmp_path):
    assert len(seeds_of_a_jobs_life(tmp_path / "a") | seeds_of_a_jobs_life(tmp_path / "b")) == 10


def test_under_a_users_seed_starts_differ_as_a_function_of_it(tmp_path):
    first = seeds_of_a_jobs_life(tmp_path / "a", seed=0)
    assert len(first) == 5
    assert seeds_of_a_jobs_life(tmp_path / "b", seed=0) == first
    assert seeds_of_a_jobs_life(tmp_path / "c", seed=1).isdisjoint(first)


def test_a_run_that_finishes_one_retry_and_begins_another_has_two_seeds(tmp_path):
    seeds = []

    class Recording(Engine):
        async def start(self):
            seeds.append(self.config.seed)

        async def send(self, request):
            if len(seeds) == 2:
                raise Misconfigured("The key has expired.")
            return answer(request.body, finish_reason="length")

    job = make_job(tmp_path, prompts(1), engine={"args": {"seed": 0}})
    submit(job, Recording)
    with pytest.raises(Misconfigured):
        retry(job, Recording, truncated=True)
    retry(job, Recording, truncated=True, invalid=True)
    assert len(set(seeds)) == 4


def test_an_engine_that_is_left_warm_repeats_no_other_jobs_start(tmp_path):
    class Telling(Engine):
        async def send(self, request):
            return answer(request.body, str(self.config.seed))

    engine = {"args": {"seed": 0}, "keep_warm_s": 60}
    jobs = [make_job(tmp_path / name, prompts(1), engine=engine) for name in "ab"]
    for job in jobs:
        submit(job, Telling)
    assert len({rows_of(job)[0]["text"] for job in jobs}) == 2


@pytest.fixture
def launched(server, monkeypatch):
    """Has each `engine.command` lead to the test's server. Returns the commands."""
    commands = []

    def launch(command):
        commands.append(command)
        return mock.AsyncMock(url=server.url)

    monkeypatch.setattr(openai, "Server", launch)
    monkeypatch.setattr(shutil, "which", lambda program: program)
    server.models = lambda: web.json_response({"data": [{"id": "m", "max_model_len": 99}]})
    return commands


def run_twice(folder, command):
    for name in "ab":
        write_jsonl(folder / "in" / f"{name}.jsonl", prompts(2, name))
        submit(make_job(folder, engine={"type": "openai", "command": command}), None)


@pytest.mark.parametrize(
    "start",
    [["/opt/bin/vllm", "serve", "m"], [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]],
)
@pytest.mark.parametrize("own", [[], ["--seed", "7"], ["--seed=7"]])
def test_vllms_server_is_launched_with_a_new_seed(tmp_path, server, launched, start, own):
    for name in "ab":
        run_twice(tmp_path / name, [*start, *own, "--port", "{port}"])
    assert all(command[:-1] == [*start, "--port", "{port}", "--seed"] for command in launched)
    assert len({command[-1] for command in launched}) == (2 if own else 4)
    assert not any("seed" in body for body in server.bodies)


def test_behind_a_script_each_request_to_vllm_has_a_new_seed(tmp_path, server, launched):
    run_twice(tmp_path, ["serve.sh", "{port}"])
    assert launched == [["serve.sh", "{port}"]] * 2
    assert len({body["seed"] for body in server.bodies}) == 4


def test_a_requests_own_seed_stays_and_another_server_gets_none(tmp_path, server, launched):
    job = make_job(tmp_path, engine={"type": "openai", "command": ["serve.sh", "{port}"]})
    body = {"model": "m", "messages": [{"role": "user", "content": "Go"}]}
    with running(job) as engine:
        engine.call(engine.engine.send(Request("chat", body | {"seed": 0})))
    server.models = lambda: web.Response(status=404)
    with running(job) as engine:
        engine.call(engine.engine.send(Request("chat", body)))
    assert [body.get("seed") for body in server.bodies] == [0, None]


def test_vllm_gets_the_starts_seed_and_not_the_users(tmp_path):
    config = EngineConfig(make_job(tmp_path, engine={"args": {"seed": 1}}), seed=2)
    assert engine_arguments(config, "m", on_cpu=True)["seed"] == 2


@pytest.mark.slow
@pytest.mark.vllm
def test_two_starts_of_real_vllm_give_different_samples(tmp_path, tiny_model, forked_vllm):
    """One request at a time, since unlike batches would hide a repeated seed."""
    job = make_job(
        tmp_path,
        model=tiny_model,
        request={"task": "completion", "params": {"max_tokens": 12, "min_tokens": 12}},
        engine={"args": SMALL, "max_concurrency": 1},
    )
    for name in "ab":
        write_jsonl(tmp_path / "in" / f"{name}.jsonl", [{"prompt": "Once upon a time"}] * 3)
        submit(job, engine=None)
    assert len({row["text"] for row in rows_of(job)}) == 6
