"""A real head with a node of six made-up GPUs, and the Ray Jobs API.

Every process that a job starts imports Ray, so one job here shows several facts.
"""

import json
import os
import secrets
import signal
import sys
import time
import urllib.request
from collections import Counter

import psutil
import pytest
from huggingface_hub import hf_hub_download

import batchgen
from batchgen.storage.opening import storage_for
from tests.support import simulated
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
from tests.support.offline import CHAT_MODEL

pytestmark = pytest.mark.slow


def running_replicas(job):
    time.sleep(0.5)
    try:
        return [replica for replica in batchgen.status(job).replicas if replica.records]
    except batchgen.UsageError:
        return []


def served(server, gpus):
    sizes = {"resources": {"GPU": gpus}, "max_concurrency": 4}
    return {"type": "openai", "base_url": server.url} | sizes


def test_the_head_starts_in_an_empty_home_with_what_kuberay_sets_for_a_token(cluster):
    """These two variables are what a RayJob's `authOptions: {mode: token}` gives each pod."""
    given = {name for name in cluster.environment if name.startswith("RAY_AUTH")}
    assert given == {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN"}
    assert cluster.environment["HOME"] == str(cluster.home)
    assert not (cluster.home / ".ray/auth_token").exists()
    assert cluster.live_nodes() == 2
    with pytest.raises(OSError, match="401"):
        urllib.request.urlopen(f"{cluster.url}/api/jobs/")


def test_in_a_plain_ray_job_replicas_hold_disjoint_gpus_export_metrics_and_free_them(
    tmp_path, cluster
):
    program = [sys.executable, "-m", "tests.support.gpu_server"]
    engine = {
        "type": "openai",
        "command": [*program, "{port}", str(tmp_path)],
        "resources": {"GPU": 2},  # which only the cluster has
        "max_concurrency": 4,
    }
    job = job_file(tmp_path, prompts(600), engine=engine)
    entrypoint = ["python", "-m", "batchgen", "submit", job]
    submitter = cluster.run("ray", "job", "submit", "--address", cluster.url, "--", *entrypoint)
    try:
        wait_for(lambda: len(running_replicas(job)) == 3)
        began = time.monotonic()
        wait_for(lambda: cluster.gpus_in_use() == 6)
        # Ray Data has had the ten seconds that it leaves between two requests to the autoscaler.
        wait_for(lambda: time.monotonic() - began > 12)
        assert cluster.load()["requestDemand"] == []
        (tmp_path / "hurry").touch()
        # The last record keeps only its own replica and a spare.
        wait_for(lambda: cluster.gpus_in_use() == 4)
        wait_for(lambda: "ray_batchgen_records_total" in cluster.metrics(cluster.workers[0]))
    finally:  # the job is the cluster's, and would outlive its submitter
        (tmp_path / "hurry").touch()
        (tmp_path / "finish").touch()
    finish(submitter)

    rows = rows_of(job)
    assert [row["id"] for row in rows] == [record["id"] for record in prompts(600)]
    assert {row["text"] for row in rows} == {"0,1", "2,3", "4,5"}
    assert batchgen.status(job).gpu_hours > 0
    wait_for(lambda: cluster.gpus_in_use() == 0)


def test_a_replica_that_blocks_at_its_start_is_let_go_and_a_frozen_one_is_restarted(
    tmp_path, cluster
):
    engine = {
        "type": "tests.support.engines:SlowAtFirst",
        "replicas": 3,
        "resources": {"GPU": 0.5},
        "start_timeout_s": 5,
        "max_concurrency": 4,
        "args": {"folder": str(tmp_path), "starts": ["block", "work"]},
    }
    records = prompts(4000)
    job = job_file(tmp_path, records, engine=engine, retry={"stall_timeout_s": 2})
    driver = cluster.submit(job, "--json")
    wait_for(lambda: (tmp_path / "start-2").exists())
    wait_for(lambda: cluster.gpus_in_use() == 1.5)
    wait_for(lambda: cluster.gpus_in_use() == 1)

    wait_for(lambda: len(running_replicas(job)) == 2)
    pids = [replica.pid for replica in running_replicas(job)]
    psutil.Process(pids[0]).suspend()
    wait_for(lambda: {replica.pid for replica in running_replicas(job)} - set(pids))
    assert not psutil.pid_exists(pids[0])

    (tmp_path / "hurry").touch()
    summary = json.loads(finish(driver).stdout)
    assert summary["engine_restarts"] == 1
    assert any("did not start" in warning for warning in summary["warnings"])
    assert_each_once(job, records)
    assert {row["attempts"] for row in rows_of(job)} == {1}


def test_a_second_pool_gets_the_gpus_of_the_first_and_outlives_a_record_that_kills_its_actor(
    tmp_path, cluster
):
    """No sharer of the first pool starts, so the second has one replica with all the GPUs."""
    engine = {"type": "tests.support.unshareable:Unshareable", "resources": {"GPU": 6}}
    job = job_file(tmp_path, [{"prompt": "KILL"}, {"prompt": "OMP_NUM_THREADS"}], engine=engine)
    secret = ("--set", "engine.args.token=typed-secret")
    driver = cluster.submit(job, *secret, program=("-m", "tests.support.unshareable"))
    assert "too few blocks" in finish(driver, 3).stderr

    poison, threads = rows_of(job)
    assert (poison["error_code"], threads["error_code"]) == ("engine_crash", None)
    # Ray leaves an engine its threads, and lists no command line.
    assert threads["text"] == cluster.environment.get("OMP_NUM_THREADS", "unset")
    assert "typed-secret" not in json.dumps(cluster.get("/api/jobs/"))


def test_when_no_replica_starts_the_cause_reaches_the_user_though_it_cannot_be_pickled(
    tmp_path, cluster
):
    engine = {"type": "tests.support.engines:Unpicklable", "resources": {"GPU": 3}}
    job = job_file(tmp_path, prompts(500), engine=engine)
    error = finish(cluster.submit(job), 1).stderr
    assert "the real cause" in error
    assert os.path.exists(error.split("Log: ")[1].strip())
    wait_for(lambda: cluster.gpus_in_use() == 0)


def test_a_replica_spans_nodes_in_whole_stages_and_each_node_gets_its_model(
    tmp_path, cluster, minio, bucket
):
    cluster.add_node(5)  # packed GPU by GPU, the eight would be split as 6 and 2, or 5 and 3
    storage_for(bucket, minio).put(f"{bucket}/model/model.safetensors", b"weights")
    sizes = {"tensor_parallel_size": 4, "pipeline_parallel_size": 2}
    engine = {"type": "tests.support.engines:Reporting"} | sizes
    source = {"path": "in", "storage_options": minio}
    job = job_file(tmp_path, prompts(40), input=source, model=f"{bucket}/model", engine=engine)
    finish(cluster.submit(job))

    (bundles,) = {row["text"] for row in rows_of(job)}
    assert list(Counter(bundles.split()).values()) == [4, 4]
    for node in cluster.workers:
        copies = node.cache.glob("batchgen/models/*/model.safetensors")
        assert b"weights" in [copy.read_bytes() for copy in copies]
    wait_for(lambda: cluster.gpus_in_use() == 0)


def test_a_drained_nodes_replica_saves_its_work_and_moves_to_a_node_that_joins(
    tmp_path, cluster, server, private_folder
):
    server.delay = 0.5
    records = prompts(600)
    job = job_file(tmp_path, records, engine=served(server, 6))
    driver = cluster.submit(job, "--json")
    (first,) = wait_for(lambda: running_replicas(job))
    cluster.drain(gpus=6)
    try:
        wait_for(lambda: not psutil.pid_exists(first.pid), 60)  # the node has 120 s
    finally:  # the new node is the one that later tests use
        cluster.retire_node(cluster.workers[0])
        server.delay = 0
        cluster.add_node(6, hiding=private_folder)
    assert json.loads(finish(driver).stdout)["engine_restarts"] == 0
    assert_each_once(job, records)
    assert server.seen.total() <= len(records) + 4


def test_what_the_cluster_cannot_do_is_refused_at_the_start(
    tmp_path, cluster, server, private_folder
):
    job = job_file(
        tmp_path, prompts(3), engine=served(server, 2), output=str(private_folder / "out")
    )
    error = cli("submit", job, "--address", cluster.url, env=cluster.environment, code=2).stderr
    assert f"does not see {private_folder}" in error
    assert not list(private_folder.iterdir())
    job = job_file(tmp_path, engine=served(server, 16))
    error = cli("submit", job, "--address", cluster.address, env=cluster.environment, code=1).stderr
    assert "needs 16 GPU, but no node has more than 6 GPU" in error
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
        engine=engine
        | {"args": {"chat_template": secrets.token_hex(150_000)}},  # no variable holds it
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
    wait_for(lambda: time.sleep(0.5) or "RUNNING" not in [found["status"] for found in jobs()])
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


@pytest.mark.vllm
def test_through_the_jobs_api_real_vllm_shares_a_gpu_and_gets_its_model_from_a_bucket(
    tmp_path, cluster, minio, bucket
):
    """The simulated accelerator reads no weights."""
    storage = storage_for(bucket, minio)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        with open(hf_hub_download(CHAT_MODEL, name), "rb") as file:
            storage.put(f"{bucket}/model/{name}", file.read())
    storage.put(f"{bucket}/in/a.txt", b"".join(b"Count to %d.\n" % n for n in range(1000)))
    sharing = {"replicas": 2, "replicas_per_gpu": 2, "max_concurrency": 1}
    job = job_file(
        tmp_path,
        input={"path": f"{bucket}/in", "storage_options": minio},
        model=f"{bucket}/model",
        request={"params": {"max_tokens": 500}},
        engine=simulated.engine_section(tmp_path) | sharing,
    )
    submitter = start_cli("submit", job, "--address", cluster.url, env=cluster.environment)
    try:
        wait_for(lambda: submitter.poll() is not None or len(running_replicas(job)) == 2, 900)
        replicas = running_replicas(job)
        gpus_in_use = cluster.gpus_in_use()
    finally:  # unlike a kill, this stops the Ray job too
        submitter.terminate()
    finish(submitter, 143)

    first, second = replicas
    assert (first.gpus, second.gpus, gpus_in_use) == (0.5, 0.5, 1)
    assert first.gpu_ids == second.gpu_ids
    assert first.direct and second.direct
    assert first.failures == second.failures == 0
