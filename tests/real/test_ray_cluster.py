"""A Ray cluster that gains a node, or loses its head."""

import signal
import time
from contextlib import closing

import pytest

import batchgen
from tests.pool.test_cluster import running_replicas, served
from tests.support.cluster import Cluster
from tests.support.jobs import assert_each_once, finish, job_file, prompts, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def own_cluster():
    with closing(Cluster()) as cluster:
        cluster.add_node(2)
        yield cluster


def test_with_no_number_of_replicas_a_job_takes_a_node_that_joins(tmp_path, server, own_cluster):
    server.delay = 0.5
    records = prompts(3000)
    job = job_file(tmp_path, records, engine=served(server, 2))
    driver = own_cluster.submit(job)
    wait_for(lambda: len(running_replicas(job)) == 1)
    own_cluster.add_node(4)
    wait_for(lambda: len(running_replicas(job)) == 3, 120)
    server.delay = 0
    finish(driver)
    assert_each_once(job, records)
    wait_for(lambda: own_cluster.gpus_in_use() == 0)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGUSR1, 143), (0, 1)])
def test_with_the_head_gone_the_driver_still_ends_cleanly(
    tmp_path, server, own_cluster, number, code
):
    """If the driver did not hear the signal, it would end with code 1 as it does with none."""
    server.delay = 0.5
    job = job_file(tmp_path, prompts(3000), engine=served(server, 2))
    driver = own_cluster.submit(job)
    wait_for(lambda: running_replicas(job))
    for process in own_cluster.head_processes("gcs_server"):
        process.kill()
    time.sleep(2)  # by now the driver is waiting for the head
    driver.send_signal(number)
    printed = finish(driver, code).stderr
    assert ("Stopped, with finished records saved" if number else "cluster was lost") in printed
    assert batchgen.status(job).error in printed
