"""The wait for a node, under an autoscaler whose kinds of node are unknown."""

import pytest

from batchgen.errors import BatchgenError
from batchgen.pool.node_watch import AutoscalerStatus, NodeWatch
from batchgen.pool.placement import Capacity, place
from batchgen.spec.job import EngineSpec

HEAD, EIGHT = {"head": {"CPU": 4}}, {"GPU": 8}


def watch_for(seconds, status, **spec):
    spec = EngineSpec(**{"tensor_parallel_size": 8} | spec)
    placement = place(spec, Capacity(list(HEAD.values()), None), vllm_is_cpu_build=False)
    now = 0
    watch = NodeWatch(placement, lambda: status, lambda: now)
    while (now := now + 5) < seconds:
        watch.check()


def test_a_replica_that_the_autoscaler_refuses_ends_the_job():
    with pytest.raises(BatchgenError, match=r"needs 8 GPU, .* says that it can add none"):
        watch_for(30, AutoscalerStatus(HEAD | {"small": {"GPU": 4}}, refused=[EIGHT]))


def test_so_does_one_that_it_does_nothing_about():
    watch_for(60, AutoscalerStatus(HEAD, refused=[{"CPU": 999}]))
    with pytest.raises(BatchgenError, match=r"(?s)asked for none.*accelerator_type:H100"):
        watch_for(600, AutoscalerStatus(HEAD), accelerator_type="H100")


def test_a_replica_that_spans_nodes_needs_one_for_each_stage():
    one = HEAD | {"a": EIGHT}
    watch_for(600, AutoscalerStatus(one | {"b": EIGHT}), pipeline_parallel_size=2)
    with pytest.raises(BatchgenError, match="needs 16 GPU"):
        watch_for(30, AutoscalerStatus(one, refused=[{"GPU": 16}]), pipeline_parallel_size=2)


@pytest.mark.parametrize(
    ("status", "spec"),
    [
        (AutoscalerStatus(HEAD, is_adding=True, refused=[EIGHT]), {}),
        (AutoscalerStatus(HEAD | {"busy": EIGHT}, refused=[EIGHT]), {}),
        (AutoscalerStatus(HEAD, refused=[EIGHT]), {"wait_for_nodes": True}),
    ],
)
def test_a_node_that_is_coming_or_busy_is_waited_for(status, spec):
    watch_for(86_400, status, **spec)
