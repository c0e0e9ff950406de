"""Whole jobs on real vLLM, held against what its own server says when asked directly."""

import json
import sys
import urllib.request

import pytest

import batchgen
from batchgen.engines.registry import build_engine
from batchgen.errors import BatchgenError, UsageError
from batchgen.storage.opening import storage_for
from tests.engines.test_contract import VllmContract
from tests.support.in_process import submit
from tests.support.jobs import ROOT, is_alive, job_file, make_job, rows_of
from tests.support.shared_engine import SMALL, running
from tests.support.vllm_forks import server_arguments

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

GREEDY = {"temperature": 0, "max_tokens": 16}
THINGS = ["owl", "violin", "glacier", "tram", "fern", "kiln", "comet", "otter", "loom", "reef"]
RECORDS = [{"id": thing, "prompt": f"Describe the {thing}."} for thing in THINGS]
LINES = [*map(json.dumps, RECORDS), json.dumps({"id": "long", "prompt": "word " * 300}), "{broken"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory, tiny_model):
    """vLLM's own server, started through `engine.command`."""
    command = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "tests.support.vllm_server"]
    command += server_arguments(tiny_model, SMALL, "{port}")
    section = {"type": "openai", "command": command}
    job = make_job(tmp_path_factory.mktemp("server"), model=tiny_model, engine=section)
    with running(job) as engine:
        yield engine


@pytest.fixture(scope="module")
def base_url(engine):
    return f"{engine.engine._server.url}/v1"


@pytest.fixture(scope="module")
def bare_answers(base_url, tiny_model):
    def ask(prompt):
        body = {"model": tiny_model, "messages": [{"role": "user", "content": prompt}]} | GREEDY
        request = urllib.request.Request(
            f"{base_url}/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    answers = [ask(record["prompt"]) for record in RECORDS]
    assert len(set(answers)) == len(RECORDS)
    return answers


def bucket_job(folder, bucket, options, model, engine):
    storage_for(bucket, options).put(f"{bucket}/in/a.jsonl", "\n".join([*LINES, ""]).encode())
    return job_file(
        folder,
        input={"path": f"{bucket}/in", "storage_options": options},
        model=model,
        request={"params": GREEDY},
        engine=engine,
        output={"path": f"{bucket}/out", "storage_options": options, "max_failed_fraction": 0.2},
    )


def assert_results(path, answers):
    *good, long, broken = rows_of(batchgen.load_job(path))
    assert [(row["id"], row["status"], row["attempts"], row["text"]) for row in good] == [
        (thing, "ok", 1, text) for thing, text in zip(THINGS, answers, strict=True)
    ]
    assert (long["status"], long["error_code"]) == ("invalid", "context_length")
    assert (broken["status"], broken["error_code"]) == ("invalid", "parse_error")


class TestVllmServer(VllmContract):
    pass


def test_gcs_to_gcs_through_vllms_server(tmp_path, gcs, tiny_model, base_url, bare_answers):
    section = {"type": "openai", "base_url": base_url}
    path = bucket_job(tmp_path, "gs://prompts", gcs, tiny_model, section)
    # The emulator ignores conditional writes.
    submit(batchgen.load_job(path, {"output.single_writer": True}), engine=None)
    assert_results(path, bare_answers)


def test_s3_to_s3_gives_bare_vllms_answers_though_its_engine_is_killed(
    tmp_path, minio, bucket, tiny_model, bare_answers, forked_vllm
):
    engines = []

    def build(config):
        engine = build_engine(config)
        engines.append(engine)
        send = engine.send

        async def send_or_kill(request):
            if len(engines) == 1 and "fern" in str(request.body):
                [core] = engine._processes
                core.kill()
            return await send(request)

        engine.send = send_or_kill
        return engine

    path = bucket_job(tmp_path, bucket, minio, tiny_model, {"args": SMALL, "max_concurrency": 1})
    summary = submit(batchgen.load_job(path), build)
    assert summary.engine_restarts == 1
    assert_results(path, bare_answers)
    assert not any(is_alive(process) for engine in engines for process in engine._processes)


def test_tensor_parallelism_changes_no_answer(tmp_path, tiny_model, bare_answers, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    section = {"tensor_parallel_size": 2, "args": SMALL}
    with running(make_job(tmp_path, model=tiny_model, engine=section)) as engine:
        rows = engine.answer(tmp_path / "job", RECORDS, params=GREEDY)
        processes = engine.engine._processes
        assert len(processes) == 3  # the core and its two workers
    assert [row["text"] for row in rows] == bare_answers
    assert not any(map(is_alive, processes))


def test_a_cache_too_small_to_start_gives_vllms_error_and_what_to_change(
    tmp_path, tiny_model, forked_vllm
):
    args = {"dtype": "float32", "kv_cache_memory_bytes": 1 << 20, "max_model_len": 1024}
    job = make_job(tmp_path, RECORDS, model=tiny_model, engine={"args": args})
    with pytest.raises(BatchgenError) as raised:
        submit(job, engine=None)
    assert raised.value.exit_code == 1
    assert "KV cache is needed" in str(raised.value)
    assert "engine.args.max_model_len" in str(raised.value)


@pytest.mark.parametrize(
    ("args", "said"),
    [({"max_model_length": 9}, "Did you mean `max_model_len`"), ({"dtype": "big"}, "dtype")],
)
def test_a_wrong_engine_argument_is_a_usage_error(tmp_path, tiny_model, args, said):
    job = make_job(tmp_path, model=tiny_model, engine={"args": args})
    with pytest.raises(UsageError, match=said), running(job):
        pass
