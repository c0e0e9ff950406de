"""Whole jobs on real vLLM, held against what its own server says when asked directly."""

import json
import os
import time
import urllib.request
from contextlib import suppress
from unittest import mock

import psutil
import pytest
import yaml

import batchgen
from batchgen.errors import BatchgenError, UsageError
from batchgen.storage.opening import storage_for
from tests.engines.test_contract import VllmContract
from tests.support.in_process import submit
from tests.support.jobs import (
    cli,
    finish,
    is_alive,
    job_file,
    make_job,
    rows_of,
    start_cli,
    wait_for,
)
from tests.support.offline import CHAT_MODEL, COMPLETION_MODEL
from tests.support.shared_engine import LIGHT, SMALL, running

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

GREEDY = {"temperature": 0, "max_tokens": 16}
THINGS = ["owl", "violin", "glacier", "tram", "fern", "kiln", "comet", "otter", "loom", "reef"]
RECORDS = [{"id": thing, "prompt": f"Describe the {thing}."} for thing in THINGS]
LINES = [*map(json.dumps, RECORDS), json.dumps({"id": "long", "prompt": "word " * 300}), "{broken"]


@pytest.fixture(scope="module")
def engine(chat_server):
    return chat_server


@pytest.fixture(scope="module")
def base_url(engine):
    return f"{engine.engine._server.url}/v1"


@pytest.fixture(scope="module")
def bare_answers(base_url):
    def ask(prompt):
        body = {"model": CHAT_MODEL, "messages": [{"role": "user", "content": prompt}]} | GREEDY
        request = urllib.request.Request(
            f"{base_url}/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    return [ask(record["prompt"]) for record in RECORDS]


def bucket_job(folder, bucket, options, engine):
    storage_for(bucket, options).put(f"{bucket}/in/a.jsonl", "\n".join([*LINES, ""]).encode())
    return job_file(
        folder,
        input={"path": f"{bucket}/in", "storage_options": options},
        model=CHAT_MODEL,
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


def engine_cores(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if "EngineCore" in " ".join(child.cmdline()[:1]) else []
    return found


class TestVllmServer(VllmContract):
    pass


def test_gcs_to_gcs_through_vllms_server(tmp_path, gcs, base_url, bare_answers):
    path = bucket_job(tmp_path, "gs://prompts", gcs, {"type": "openai", "base_url": base_url})
    # The emulator ignores conditional writes.
    submit(batchgen.load_job(path, {"output.single_writer": True}), engine=None)
    assert_results(path, bare_answers)


def test_s3_to_s3_gives_bare_vllms_answers_though_its_engine_is_killed(
    tmp_path, minio, bucket, bare_answers
):
    # One at a time, so that the job lasts long enough to be caught in the middle.
    path = bucket_job(tmp_path, bucket, minio, {"args": SMALL, "max_concurrency": 1})
    job, process = (
        batchgen.load_job(path),
        start_cli("submit", path, "--json", env=os.environ | LIGHT),
    )

    def has_answers():
        time.sleep(0.25)  # the engine needs the CPU
        with suppress(UsageError):  # until the job has begun
            return batchgen.status(job).records.ok

    try:
        wait_for(lambda: process.poll() is not None or has_answers())
        assert process.poll() is None, process.communicate()
        [core] = engine_cores(process)
        family = psutil.Process(process.pid).children(recursive=True)
        core.kill()
        summary = json.loads(finish(process).stdout)
    finally:
        process.kill()
    assert summary["engine_restarts"] == 1
    assert_results(path, bare_answers)
    wait_for(lambda: not any(map(is_alive, family)), timeout=20)


def test_tensor_parallelism_changes_no_answer_and_a_chain_loads_its_model_once(
    tmp_path, monkeypatch
):
    def job(size):
        return job_file(
            tmp_path / str(size),
            RECORDS[:4],
            model=COMPLETION_MODEL,
            request={"task": "completion", "params": GREEDY | {"min_tokens": 16}},
            engine={"tensor_parallel_size": size, "args": SMALL},
        )

    with mock.patch.dict(os.environ, LIGHT):
        submit(batchgen.load_job(job(1)), engine=None)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0|1")
    monkeypatch.setenv("BATCHGEN_LOG_DIR", str(tmp_path / "logs"))
    reading = {"input": {"path": "out", "allow_cut": True}, "output": "next"}
    following = yaml.safe_load(job(2).read_text()) | reading
    following["request"]["prompt"] = "Go on: {{ text }}"
    (later := tmp_path / "2/next.yaml").write_text(yaml.safe_dump(following))
    split = json.loads(cli("submit", job(2), later, "--json").stdout)
    (log,) = (tmp_path / "logs").iterdir()
    assert log.read_text().count("Initializing a V1 LLM engine") == 1
    assert [step["records"]["ok"] for step in split["steps"]] == [4, 4]
    one, two = ([row["text"] for row in rows_of(tmp_path / size / "out")] for size in "12")
    assert all(one) and one == two


def test_a_cache_too_small_to_start_gives_vllms_error_and_what_to_change(tmp_path):
    args = {"dtype": "float32", "kv_cache_memory_bytes": 8 << 20, "max_model_len": 1024}
    job = make_job(tmp_path, RECORDS, model=COMPLETION_MODEL, engine={"args": args})
    with pytest.raises(BatchgenError) as raised, mock.patch.dict(os.environ, LIGHT):
        submit(job, engine=None)
    assert raised.value.exit_code == 1
    assert "KV cache is needed" in str(raised.value)
    assert "engine.args.max_model_len" in str(raised.value)


@pytest.mark.parametrize(
    ("args", "said"),
    [({"max_model_length": 9}, "Did you mean `max_model_len`"), ({"dtype": "big"}, "dtype")],
)
def test_a_wrong_engine_argument_is_a_usage_error(tmp_path, args, said):
    job = make_job(tmp_path, model=COMPLETION_MODEL, engine={"args": args})
    with pytest.raises(UsageError, match=said), running(job):
        pass
