"""The wait for a node, under an autoscaler whose kinds of node are unknown."""

import pytest

from batchgen.errors import BatchgenError
from batchgen.pool.node_watch import NodeWatch, Outlook
from batchgen.pool.placement import Capacity, place
from batchgen.spec.job import EngineSpec

HEAD, EIGHT = {"head": {"CPU": 4}}, {"GPU": 8}


def watch_for(seconds, outlook, **spec):
    spec = EngineSpec(**{"tensor_parallel_size": 8} | spec)
    placement = place(spec, Capacity(list(HEAD.values()), None), vllm_is_cpu_build=False)
    now = 0
    watch = NodeWatch(placement, lambda: outlook, lambda: now)
    while (now := now + 5) < seconds:
        watch.check()


def test_a_replica_that_the_autoscaler_refuses_ends_the_job():
    with pytest.raises(BatchgenError, match=r"needs 8 GPU, .* says that it can add none"):
        watch_for(30, Outlook(HEAD | {"small": {"GPU": 4}}, refused=[EIGHT]))


def test_so_does_one_that_it_does_nothing_about():
    watch_for(60, Outlook(HEAD, refused=[{"CPU": 999}]))
    with pytest.raises(BatchgenError, match=r"(?s)asked for none.*accelerator_type:H100"):
        watch_for(600, Outlook(HEAD), accelerator_type="H100")


def test_a_replica_that_spans_nodes_needs_one_for_each_stage():
    one = HEAD | {"a": EIGHT}
    watch_for(600, Outlook(one | {"b": EIGHT}), pipeline_parallel_size=2)
    with pytest.raises(BatchgenError, match="needs 16 GPU"):
        watch_for(30, Outlook(one, refused=[{"GPU": 16}]), pipeline_parallel_size=2)


@pytest.mark.parametrize(
    ("outlook", "spec"),
    [
        (Outlook(HEAD, is_adding=True, refused=[EIGHT]), {}),
        (Outlook(HEAD | {"busy": EIGHT}, refused=[EIGHT]), {}),
        (Outlook(HEAD, refused=[EIGHT]), {"wait_for_nodes": True}),
    ],
)
def test_a_node_that_is_coming_or_busy_is_waited_for(outlook, spec):
    watch_for(86_400, outlook, **spec)
