"""Ray's own autoscaler, over nodes that are processes with made-up GPUs."""

import time
from contextlib import closing, suppress

import pytest

import batchgen
from tests.support.cluster import Cluster
from tests.support.jobs import assert_each_once, finish, job_file, prompts, rows_of, wait_for

pytestmark = pytest.mark.slow

RESOURCES = {"GPU": 2, "accelerator_type:H100": 1, "object_store_memory": 100_000_000}
# On KubeRay, the driver cannot read the autoscaler's configuration.
AS_ON_KUBERAY = """
from batchgen.launch.session import RAY_ENVIRONMENT
import os
os.environ.update(RAY_ENVIRONMENT)
from batchgen.cli.main import main
from batchgen.pool import autoscaler
from batchgen.pool import node_watch
autoscaler.growth, node_watch._REFUSED_S = lambda: None, 5
main()
"""


def submit_as_on_kuberay(cluster, job, *options):
    return cluster.submit(job, *options, program=("-c", AS_ON_KUBERAY))


def working(job):
    time.sleep(0.5)
    with suppress(batchgen.UsageError):
        return {replica.id for replica in batchgen.status(job).replicas if replica.records}
    return set()


def test_a_job_grows_from_no_gpu_to_its_replicas_and_leaves_none_asked_for(tmp_path, server):
    server.delay, records = 1, prompts(2000)
    engine = {"type": "openai", "base_url": server.url, "max_concurrency": 4, "replicas": 2}
    job = job_file(
        tmp_path, records, engine=engine | {"resources": {"GPU": 2}, "accelerator_type": "H100"}
    )
    kinds = {"gpu": {"resources": RESOURCES, "node_config": {}, "min_workers": 0, "max_workers": 5}}
    with closing(Cluster(kinds)) as cluster:
        never = finish(cluster.submit(job, "--set", "engine.resources.GPU=4"), 1)
        assert "no node has more than 2 GPU" in never.stderr and cluster.live_nodes() == 1
        never = finish(submit_as_on_kuberay(cluster, job, "--set", "engine.resources.GPU=4"), 1)
        assert "needs 4 GPU" in never.stderr and "says that it can add none" in never.stderr

        driver = submit_as_on_kuberay(cluster, job)
        first = wait_for(lambda: len(found := working(job)) == 2 and found)
        # Ray Data has had the ten seconds that it leaves between two requests to the autoscaler.
        wait_for(lambda: time.time() - server.answered[0][0] > 12)
        assert len(cluster.raylets()) == 2
        cluster.raylets()[0].kill()
        wait_for(lambda: len(found := working(job)) == 2 and found != first)
        assert cluster.live_nodes() == 3
        server.delay = 0
        said = finish(driver).stderr
        assert "waiting for a replica to start with 2 GPU and a GPU of type H100" in said
        assert_each_once(job, records)
        assert {row["attempts"] for row in rows_of(job)} == {1}
        cluster.wait_for_nodes(1)
