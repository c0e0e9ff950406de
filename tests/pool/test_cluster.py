"""A real head with more nodes, and the Ray Jobs API."""

import asyncio
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

import batchgen
from batchgen.engines import Misconfigured, TryAgain
from batchgen.engines.models import local_copy
from batchgen.storage.opening import storage_for
from tests.support import in_process, simulated
from tests.support import server as server_program
from tests.support.faults import Proxy
from tests.support.jobs import (
    assert_each_once,
    cli,
    finish,
    job_file,
    prompts,
    rows_of,
    start_cli,
    wait_for,
)
from tests.support.offline import CHAT_MODEL, COMPLETION_MODEL
from tests.support.server import WARM_UP, answer, prompt_of

pytestmark = pytest.mark.slow


def running_replicas(job):
    time.sleep(0.25)
    try:
        return [replica for replica in batchgen.status(job).replicas if replica.records]
    except batchgen.UsageError:
        return []


def own_server(delay, **engine):
    command = [sys.executable, server_program.__file__, "--port", "{port}", "--delay", str(delay)]
    return {
        "type": "openai",
        "command": command,
        "resources": {"GPU": 2},
        "max_concurrency": 4,
    } | engine


def test_replicas_hold_disjoint_gpus_and_free_them(tmp_path, cluster):
    cluster.add_node(4)
    records = [{"prompt": f"GPUS {n}"} for n in range(300)]
    job = job_file(tmp_path, records, engine=own_server(0.6))
    finish(cluster.submit(job))
    worked = Counter(row["text"] for row in rows_of(job))
    assert sorted(text.split()[0] for text in worked) == ["0,1", "0,1", "2,3"]
    assert batchgen.status(job).gpu_hours > 0
    wait_for(lambda: cluster.gpus_in_use() == 0)


def test_the_pool_grows_onto_a_new_node_and_outlives_its_loss(tmp_path, cluster, server):
    server.delay = 0.5
    engine = {
        "type": "openai",
        "base_url": server.url,
        "resources": {"GPU": 2},
        "max_concurrency": 4,
    }
    job = job_file(tmp_path, prompts(2000), engine=engine | {"replicas": {"min": 1, "max": 2}})
    driver = cluster.submit(job)
    wait_for(lambda: running_replicas(job))
    node = cluster.add_node(2)
    wait_for(lambda: len(running_replicas(job)) == 2)
    wait_for(lambda: "ray_batchgen_records_total" in cluster.metrics(), 60)
    # Ray Data has had the ten seconds that it leaves between two requests to the autoscaler.
    wait_for(lambda: time.time() - server.answered[0][0] > 15)
    assert cluster.load()["requestDemand"] == [] and cluster.gpus_in_use() == 4
    cluster.remove_node(node)
    server.delay = 0
    finish(driver)
    assert_each_once(job, prompts(2000))
    assert {row["attempts"] for row in rows_of(job)} == {1}


def served(server, gpus, **engine):
    sharing = {"resources": {"GPU": gpus}, "max_concurrency": 4}
    return {"type": "openai", "base_url": server.url} | sharing | engine


def test_a_frozen_replica_loses_its_work_and_is_restarted(tmp_path, cluster, server):
    server.delay = 0.5
    job = job_file(tmp_path, prompts(1200), engine=served(server, 1), retry={"stall_timeout_s": 2})
    driver = cluster.submit(job, "--json")
    wait_for(lambda: len(running_replicas(job)) == 2)
    pids = [replica.pid for replica in running_replicas(job)]
    psutil.Process(pids[0]).suspend()
    wait_for(lambda: {replica.pid for replica in running_replicas(job)} - set(pids))
    assert not psutil.pid_exists(pids[0])
    server.delay = 0
    assert json.loads(finish(driver).stdout)["engine_restarts"] == 1
    assert_each_once(job, prompts(1200))
    assert {row["attempts"] for row in rows_of(job)} == {1}


def test_the_last_record_keeps_only_its_own_replica_and_a_spare(tmp_path, cluster, server):
    may_answer = []

    async def hold(body, tries):
        while prompt_of(body) == "p0" and not may_answer:
            await asyncio.sleep(0.1)

    server.script = hold
    job = job_file(tmp_path, prompts(100), engine=served(server, 0.5, replicas=3))
    driver = cluster.submit(job)
    wait_for(lambda: server.seen["p0"] and cluster.gpus_in_use() == 1.5)
    wait_for(lambda: cluster.gpus_in_use() == 1)
    may_answer.append(True)
    finish(driver)
    assert_each_once(job, prompts(100))


def test_a_runs_second_pool_gets_the_gpus_of_its_first(tmp_path, cluster, server):
    def raising(error):
        class Raising(in_process.Echo):
            async def send(self, request):
                if error is Misconfigured or prompt_of(request.body) != WARM_UP:
                    raise error("no")
                return await super().send(request)

        return Raising

    path = job_file(tmp_path, prompts(2), engine=served(server, 2), retry={"max_attempts": 1})
    job = batchgen.load_job(path)
    in_process.submit(job, raising(TryAgain))
    with pytest.raises(Misconfigured):
        in_process.retry(job, raising(Misconfigured))
    # The open round is finished first, and cuts its answers. The new one then runs them again.
    server.script = lambda body, tries: answer(body, finish_reason="length") if tries == 1 else None
    finish(cluster.submit(path, "--truncated", command="retry"))
    assert [(row["round"], row["finish_reason"]) for row in rows_of(job)] == [(2, "stop")] * 2


def test_a_replica_spans_nodes(tmp_path, cluster):
    cluster.add_node(2)
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    job = job_file(
        tmp_path, prompts(40), engine={"type": "tests.support.engines:Reporting"} | sizes
    )
    finish(cluster.submit(job))
    (bundles,) = {row["text"] for row in rows_of(job)}
    assert list(Counter(bundles.split()).values()) == [2, 2]
    wait_for(lambda: cluster.gpus_in_use() == 0)


def test_a_record_that_kills_the_actor_itself_is_quarantined(tmp_path, cluster):
    engine = {"type": "tests.support.engines:Segfaulting"}
    job = job_file(tmp_path, [{"prompt": "KILL"}, *prompts(1)], engine=engine)
    finish(cluster.submit(job), 3)
    assert [row["error_code"] for row in rows_of(job)] == ["engine_crash", None]


def test_an_error_that_cannot_be_pickled_reaches_the_user(tmp_path, cluster):
    job = job_file(tmp_path, prompts(1), engine={"type": "tests.support.engines:Unpicklable"})
    error = finish(cluster.submit(job), 1).stderr
    assert "the real cause" in error
    assert os.path.exists(error.split("Log: ")[1].strip())


def test_what_the_cluster_cannot_do_is_refused_at_the_start(tmp_path, cluster, private_folder):
    job = job_file(tmp_path, prompts(3), engine=own_server(0), output=str(private_folder / "out"))
    error = cli("submit", job, "--address", cluster.url, env=cluster.environment, code=2).stderr
    assert f"does not see {private_folder}" in error
    assert not list(private_folder.iterdir())
    job = job_file(tmp_path, engine=own_server(0, resources={"GPU": 16}))
    error = cli("submit", job, "--address", cluster.address, env=cluster.environment, code=1).stderr
    assert "needs 16 GPU, but no node has more than 2 GPU" in error
    wrong = cluster.environment | {"RAY_AUTH_TOKEN": "wrong"}
    assert (
        "RAY_AUTH_TOKEN" in cli("submit", job, "--address", cluster.url, env=wrong, code=1).stderr
    )


def test_one_job_and_a_true_exit_code_whatever_the_scheduler_does(
    tmp_path, cluster, server, minio, bucket
):
    server.delay = 0.3
    engine = {
        "type": "openai",
        "base_url": server.url,
        "max_concurrency": 8,
        "api_key_env": "MY_KEY",
    }
    output = {"path": f"{bucket}/out", "storage_options": minio, "max_failed_fraction": 0}
    job = job_file(
        tmp_path,
        [*prompts(3000), {"prompt": ""}],
        engine=engine | {"args": {"padding": secrets.token_hex(150_000)}},  # no variable holds it
        output=output,
        name="scheduled",
    )
    environment = cluster.environment | {"MY_KEY": "sk-very-secret"}

    def submitter(address, *flags):
        return start_cli("submit", job, "--address", address, "--json", *flags, env=environment)

    def jobs():
        return [
            j
            for j in cluster.get("/api/jobs/")
            if (j["metadata"] or {}).get("job_name") == "scheduled"
        ]

    name = json.loads(finish(submitter(cluster.url, "--detach")).stdout)["ray_job_id"]
    assert batchgen.status(job).state == "running"
    wait_for(lambda: running_replicas(job))
    for number in (signal.SIGKILL, signal.SIGTERM):
        attached = submitter(cluster.url)
        assert f"Attached to the Ray job {name}" in attached.stderr.readline()
        assert [found["status"] for found in jobs()] == ["RUNNING"]
        attached.send_signal(number)
    finish(attached, 143)
    assert [found["status"] for found in jobs()] == ["STOPPED"]
    # Written after the journal, so both came within the 3 s that Ray allows.
    assert batchgen.status(job).exit_code == 143

    proxy = Proxy(cluster.url, is_flaky=True)
    resumed = submitter(proxy.url)
    wait_for(lambda: running_replicas(job))
    proxy.is_cut, server.delay = True, 0
    wait_for(lambda: "RUNNING" not in [found["status"] for found in jobs()])
    assert resumed.poll() is None
    proxy.is_cut = False
    summary = json.loads(finish(resumed, 3).stdout)
    proxy.shutdown()
    assert (summary["records"]["ok"], len(rows_of(job)), len(jobs())) == (3000, 3001, 2)
    assert server.headers["Authorization"] == "Bearer sk-very-secret"
    shown = json.dumps(
        [jobs(), [cluster.get(f"/api/jobs/{j['submission_id']}/logs") for j in jobs()]]
    )
    for kind in ("runtime_envs", "actors", "tasks", "jobs"):
        shown += json.dumps(cluster.get(f"/api/v0/{kind}?detail=1"))
    for variables in (found["runtime_env"]["env_vars"] for found in jobs()):
        package = variables.pop("BATCHGEN_COMMAND_PACKAGE").removeprefix("gcs://")
        assert variables.keys() == {"BATCHGEN_RAY_JOB_ID", "BATCHGEN_RAY_ADDRESS"}
        assert variables["BATCHGEN_RAY_ADDRESS"] in (cluster.url, proxy.url)
        with pytest.raises(OSError, match="404"):
            cluster.get(f"/api/packages/gcs/{package}")
    shown += (stored := cli("logs", job).stdout)
    assert "records, starting" in stored
    assert "very-secret" not in shown
    assert minio["secret"] not in shown


def test_a_plain_ray_job_uses_its_cluster(tmp_path, cluster):
    job = job_file(tmp_path, prompts(5), engine=own_server(0))  # only the cluster has GPUs
    submit = ["ray", "job", "submit", "--address", cluster.url, "--"]
    command = [*submit, "python", "-m", "batchgen", "submit", str(job)]
    subprocess.run(command, env=cluster.environment, check=True, capture_output=True)
    assert_each_once(job, prompts(5))


@pytest.mark.vllm
def test_real_vllm_through_the_jobs_api_with_its_model_in_a_bucket(
    tmp_path, cluster, minio, bucket
):
    from huggingface_hub import hf_hub_download

    storage = storage_for(bucket, minio)
    for file in Path(hf_hub_download(COMPLETION_MODEL, "config.json")).parent.iterdir():
        storage.put(f"{bucket}/model/{file.name}", file.read_bytes())
    storage.put(f"{bucket}/in/a.txt", b"one, two, three, four,\n")
    job = job_file(
        tmp_path,
        input={"path": f"{bucket}/in", "storage_options": minio},
        model=f"{bucket}/model",
        request={"task": "completion", "params": {"temperature": 0, "max_tokens": 1}},
        engine={"device": "cpu", "args": {"kv_cache_memory_bytes": 1 << 27}},
        output={"path": f"{bucket}/out", "storage_options": minio},
    )
    cli("submit", job, "--address", cluster.url, env=cluster.environment)
    assert [row["text"] for row in rows_of(job)] == [" five"]
    shutil.rmtree(local_copy(f"{bucket}/model", batchgen.load_job(job)))


@pytest.mark.vllm
def test_replicas_of_real_vllm_share_one_gpu(tmp_path, cluster):
    engine = simulated.engine_section(tmp_path) | {"replicas": 2, "replicas_per_gpu": 2}
    sections = {"model": CHAT_MODEL, "request": {"params": {"max_tokens": 500}}}
    job = job_file(tmp_path, prompts(1000), engine=engine | {"max_concurrency": 4}, **sections)
    process = cluster.submit(job)
    wait_for(lambda: time.sleep(1) or process.poll() or len(running_replicas(job)) == 2)
    first, second = running_replicas(job)
    assert (first.gpus, second.gpus, first.gpu_ids) == (0.5, 0.5, second.gpu_ids)
    assert first.direct and second.direct and cluster.gpus_in_use() == 1
    process.terminate()
    finish(process, code=143)


def test_gpu_hours_are_limited_over_runs(tmp_path, cluster, server):
    server.delay, limits = 0.5, {"max_gpu_hours": 2 * 8 / 3600}
    job = job_file(tmp_path, prompts(2000), engine=served(server, 2), limits=limits)
    assert "limits.max_gpu_hours" in finish(cluster.submit(job), 1).stderr
    summary = batchgen.status(job)
    assert summary.gpu_hours >= limits["max_gpu_hours"]
    assert server.seen.total() <= (8 + 5) / 0.5 * 4  # what four at a time could send in that long
    wait_for(lambda: cluster.gpus_in_use() == 0)
    sent = server.seen.total()
    finish(cluster.submit(job), 1)
    assert server.seen.total() == sent


def unreliable(folder, starts):
    return {
        "type": "tests.support.engines:Unreliable",
        "replicas": 3,
        "resources": {"GPU": 0.5},
        "start_timeout_s": 5,
        "max_concurrency": 4,
        "args": {"folder": str(folder), "starts": starts, "delay": 0.2},
    }


def test_of_three_replicas_one_fails_and_one_hangs_and_the_job_finishes(tmp_path, cluster):
    job = job_file(tmp_path, prompts(500), engine=unreliable(tmp_path, ["block", "fail", "work"]))
    driver = cluster.submit(job)
    wait_for(lambda: len(list(tmp_path.glob("start-*"))) >= 3 and cluster.gpus_in_use() == 1.5)
    wait_for(lambda: cluster.gpus_in_use() == 1)  # the one that hung has let go
    assert driver.poll() is None
    assert "did not start" in finish(driver).stdout
    assert_each_once(job, prompts(500))


def test_when_all_three_fail_the_job_ends_with_the_cause(tmp_path, cluster):
    job = job_file(tmp_path, prompts(500), engine=unreliable(tmp_path, ["fail"]))
    assert "uncorrectable ECC" in finish(cluster.submit(job), 1, timeout=120).stderr
    wait_for(lambda: cluster.gpus_in_use() == 0)


def test_a_drained_nodes_replica_saves_its_work_and_moves(tmp_path, cluster, server):
    server.delay = 0.25
    job = job_file(tmp_path, prompts(1500), engine=served(server, 3))
    cluster.add_node(3)
    driver = cluster.submit(job, "--json")
    (first,) = wait_for(lambda: running_replicas(job))
    cluster.drain(gpus=3)
    wait_for(lambda: not psutil.pid_exists(first.pid), 10)
    server.delay = 0
    cluster.add_node(3, expecting=3)
    assert json.loads(finish(driver).stdout)["engine_restarts"] == 0
    assert_each_once(job, prompts(1500))
    assert server.seen.total() <= 1500 + 4


def test_a_stage_stays_on_one_node(tmp_path, cluster):
    for _ in range(2):
        cluster.add_node(3)
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}
    job = job_file(tmp_path, prompts(2), engine={"type": "tests.support.engines:Reporting"} | sizes)
    finish(cluster.submit(job))
    assert list(Counter(rows_of(job)[0]["text"].split()).values()) == [2, 2, 2]


def test_ray_leaves_an_engine_its_threads_and_lists_no_command_line(tmp_path, cluster):
    engine = {"type": "tests.support.engines:Environment"}
    job = job_file(tmp_path, [{"prompt": "OMP_NUM_THREADS"}], engine=engine)
    finish(cluster.submit(job, "--set", "engine.args.token=typed-secret"))
    assert rows_of(job)[0]["text"] == cluster.environment.get("OMP_NUM_THREADS", "unset")
    assert "typed-secret" not in json.dumps(cluster.get("/api/jobs/"))


def test_every_node_of_a_replica_gets_its_model(tmp_path, cluster, minio, bucket):
    cache = Path(cluster.environment["XDG_CACHE_HOME"], "batchgen/models")
    cache.mkdir(parents=True, exist_ok=True)
    nodes = [cluster.add_node(3, hiding=cache) for _ in range(2)]
    storage_for(bucket, minio).put(f"{bucket}/model/model.safetensors", b"weights")
    sizes = {"tensor_parallel_size": 3, "pipeline_parallel_size": 2}
    engine = {"type": "tests.support.engines:Reporting"} | sizes
    source = {"path": "in", "storage_options": minio}
    job = job_file(tmp_path, prompts(1), input=source, model=f"{bucket}/model", engine=engine)
    finish(cluster.submit(job))
    for node in nodes:
        assert list(Path(f"/proc/{node.pid}/root{cache}").glob("*/model.safetensors"))
