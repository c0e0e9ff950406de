"""How many replicas run, and what each reserves, on made-up clusters."""

import pytest

from batchgen.errors import BatchgenError
from batchgen.pool.placement import Capacity, place
from batchgen.spec.job import EngineSpec

HEAD, EIGHT = {"CPU": 4}, {"CPU": 64, "GPU": 8, "accelerator_type:H100": 1}


def placed(nodes, growth=(), cpu_build=False, **spec):
    return place(EngineSpec(**spec), Capacity(nodes, list(growth)), vllm_is_cpu_build=cpu_build)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, (16, 1, False)),
        ({"tensor_parallel_size": 3}, (4, 3, False)),
        ({"tensor_parallel_size": 4, "pipeline_parallel_size": 2}, (2, 8, False)),
        ({"tensor_parallel_size": 8, "pipeline_parallel_size": 2}, (1, 16, True)),
        ({"replicas": {"min": 1, "max": 40}}, (40, 1, False)),
        ({"replicas_per_gpu": 4}, (64, 0.25, False)),
        ({"replicas_per_gpu": 3}, (48, 0.3333, False)),
        ({"type": "openai", "base_url": "http://host/v1"}, (1, 0, False)),
        ({"type": "openai", "command": ["x"], "resources": {"GPU": 2}}, (8, 2, False)),
    ],
)
def test_replicas_reserve_the_right_gpus(spec, expected):
    placement = placed([HEAD, EIGHT, EIGHT], **spec)
    assert (placement.replicas, placement.gpus, placement.spans_nodes) == expected


def test_the_cpu_is_taken_only_with_a_cpu_build_and_no_gpu():
    assert placed([HEAD], cpu_build=True).resources == {}
    assert placed([HEAD, EIGHT], cpu_build=True).gpus == 1
    with pytest.raises(BatchgenError, match="needs 1 GPU"):
        placed([HEAD])


def test_a_replica_that_can_never_fit_is_refused_and_one_that_may_is_waited_for():
    with pytest.raises(BatchgenError, match="needs 16 GPU, but no node has more than 8 GPU"):
        placed([HEAD], [(EIGHT, 4)], tensor_parallel_size=16)
    with pytest.raises(BatchgenError, match="GPU of type A100"):
        placed([EIGHT], accelerator_type="A100")
    assert placed([HEAD], [(EIGHT, 4)], tensor_parallel_size=8).resources_text == "8 GPU"
    assert placed([HEAD], wait_for_nodes=True).gpus == 1
    assert "room for 8 of 9" in placed([EIGHT], replicas=9).warning


def test_an_autoscaler_whose_nodes_are_unknown_is_waited_for():
    spec = EngineSpec(tensor_parallel_size=8, accelerator_type="H100", replicas=4)
    placement = place(spec, Capacity([HEAD], None), vllm_is_cpu_build=False)
    assert (placement.replicas, placement.gpus, placement.room) == (4, 8, None)
    assert "declares the resource accelerator_type:H100" in placement.warning


@pytest.mark.parametrize("name", ["data_parallel_size", "prefill_context_parallel_size"])
def test_a_replica_reserves_all_that_vllm_will_use(name):
    placement = placed([EIGHT, EIGHT], tensor_parallel_size=2, args={name: 4})
    assert (placement.replicas, placement.gpus) == (2, 8)
    with pytest.raises(BatchgenError, match="needs 16 GPU"):
        placed([EIGHT, EIGHT], args={name: 16})
