import os
import signal
import threading
from types import SimpleNamespace

import pytest

from batchgen.errors import BatchgenError
from batchgen.pool.growth import GrowthWatch
from batchgen.pool.interruptible import interruptible
from batchgen.pool.placement import Capacity, place
from batchgen.spec.job import EngineSpec


def sizes(free_gpus, *, running=2, open_tasks=100, all_gpus=10, **engine):
    """Returns the size that a pool of two wants after each poll, with so many GPUs free."""
    placement = place(EngineSpec(**engine), Capacity([{"GPU": 2}]), vllm_is_cpu_build=False)
    now = SimpleNamespace(s=0, free=0)
    nodes = {"all": {"GPU": all_gpus}}
    watch = GrowthWatch(placement, lambda: nodes, lambda: {"new": {"GPU": now.free}}, lambda: now.s)
    wanted = []
    for now.free in free_gpus:
        now.s += 2
        wanted.append(watch.wanted_size(2, running, open_tasks))
    return wanted


def test_a_pool_grows_onto_gpus_that_stay_free():
    assert sizes([0, 8, 8]) == [2, 2, 10]


def test_it_leaves_a_node_that_was_added_for_another_job():
    assert sizes([8, 0, 0]) == [2, 2, 2]


def test_a_node_that_replaces_a_lost_one_adds_no_replica():
    assert sizes([2, 2], running=0) == [2, 2]


def test_the_free_gpus_of_its_own_failing_replicas_are_not_new_ones():
    assert sizes([2, 2], all_gpus=2) == [2, 2]


def test_it_grows_no_further_than_its_tasks_or_its_own_number():
    assert sizes([8, 8], open_tasks=3) == [2, 3]
    assert sizes([8, 8], replicas=2) == [2, 2]


def test_a_call_that_blocks_signals_is_still_interrupted():
    done = threading.Event()

    @interruptible
    def deaf():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        os.kill(os.getpid(), signal.SIGINT)
        done.wait()

    # A suite that a shell runs in the background starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            deaf()
    finally:
        done.set()
        signal.signal(signal.SIGINT, inherited)


def test_a_head_that_never_answers_is_named_before_ray_ends_the_process(monkeypatch):
    monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "0.4")
    done = threading.Event()
    with pytest.raises(BatchgenError, match="its head has not answered"):
        interruptible(done.wait)()
    done.set()
