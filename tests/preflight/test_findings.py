"""The checks before a job, over made-up machines."""

from dataclasses import replace
from unittest import mock

import pytest

from batchgen.engines import EngineConfig
from batchgen.engines.models import ModelFacts
from batchgen.engines.vllm.settings import engine_arguments
from batchgen.errors import BatchgenError
from batchgen.preflight import checks as preflight
from batchgen.preflight import findings
from batchgen.preflight.checks import Node, Preflight
from batchgen.preflight.findings import Gpu, NodeFacts
from batchgen.spec.job import EngineSpec, Job
from batchgen.survey.survey import Survey, survey_input
from tests.support.jobs import make_job

VERSIONS = {"batchgen": "0.1.0", "python": "3.12.3", "ray": "2.61.0", "vllm": "0.35.0"}
HEALTHY = NodeFacts("node-1", VERSIONS, 8 << 30, True, 13, 13, [Gpu("H100", 80 << 30)] * 8)
LLAMA_70B = ModelFacts(None, {"num_attention_heads": 64}, 131 << 30)


@pytest.mark.parametrize(
    ("change", "size", "says"),
    [
        ({}, 4, None),
        ({}, 1, "It would fit on 4"),
        ({"driver_cuda": None}, 4, "libcuda.so.1"),
        ({"driver_cuda": 12}, 4, "needs CUDA 13"),
        ({"driver_cuda": 12, "has_cuda_compatibility": True}, 4, None),
        ({"missing_build_tools": ["Python's headers"]}, 4, "python3.12-dev"),
        ({"gpus": [Gpu("H200", 141 << 30)]}, 1, None),
        ({"shared_memory_bytes": 64 << 20}, 4, "--shm-size"),
        ({"versions": {"vllm": "0.32.0+cpu"}}, 4, "has a GPU, but its vLLM is a CPU build"),
        ({"versions": {}}, 4, "pip install '.[vllm]'"),
    ],
)
def test_a_node_that_cannot_run_the_model_says_what_to_do(change, size, says):
    spec = EngineSpec(tensor_parallel_size=size)
    found = findings.check_vllm_node(spec, replace(HEALTHY, **change), LLAMA_70B, size)
    assert [(f.level, says in f.message) for f in found] == ([("error", True)] if says else [])


def test_replicas_that_share_a_gpu_share_its_memory():
    def share(**engine):
        config = EngineConfig(Job(input="in", model="m", output="out", engine=engine))
        return engine_arguments(config, "m", on_cpu=False).get("gpu_memory_utilization")

    assert share() is None and share(replicas_per_gpu=3) == pytest.approx(0.3)
    assert share(replicas_per_gpu=2, args={"gpu_memory_utilization": 0.8}) == 0.4
    model = ModelFacts(None, {}, 30 << 30)
    assert findings.check_vllm_node(EngineSpec(replicas_per_gpu=2), HEALTHY, model, 0.5) == []
    (finding,) = findings.check_vllm_node(EngineSpec(replicas_per_gpu=4), HEALTHY, model, 0.25)
    assert "18.0 GiB" in finding.message and "Lower engine.replicas_per_gpu" in finding.message


@pytest.mark.parametrize(
    "other",
    [
        {"tensor_parallel_size": 2},
        {"resources": {"GPU": 1}},
        {"type": "openai", "base_url": "http://host/v1"},
    ],
)
def test_only_a_vllm_replica_on_one_gpu_can_share_it(tmp_path, other):
    with pytest.raises(BatchgenError, match="has `replicas_per_gpu`"):
        make_job(tmp_path, engine={"replicas_per_gpu": 2} | other)


@pytest.mark.parametrize("count", [1, 4, 9])
@pytest.mark.parametrize("args", [{}, {"max_loras": 1}, {"max_cpu_loras": 1}])
def test_on_a_cpu_one_adapter_slot_stays_empty(count, args):
    model = {"name": "m", "adapters": {f"a{number}": "a/x" for number in range(count)}}
    config = EngineConfig(Job(input="in", model=model, output="out", engine={"args": args}))
    arguments = engine_arguments(config, "m", on_cpu=True)
    assert arguments["max_cpu_loras"] >= arguments["max_loras"] > count
    assert engine_arguments(config, "m", on_cpu=False)["max_loras"] <= count


def test_heads_must_divide():
    job = Job(input="in", model="m", output="out", engine={"tensor_parallel_size": 3})
    (finding,) = findings.check_model(job, LLAMA_70B)
    assert (finding.exit_code, "one of 1, 2, 4, 8, 16" in finding.message) == (2, True)


def test_an_answer_as_long_as_the_context_is_a_mistake():
    sections = {
        "request": {"params": {"max_tokens": 512}},
        "engine": {"args": {"max_model_len": 512}},
    }
    (finding,) = findings.check_model(
        Job(input="in", model="m", output="out", **sections), LLAMA_70B
    )
    assert (finding.exit_code, "no room for a prompt" in finding.message) == (2, True)


def test_versions_are_compared():
    assert findings.check_versions(HEALTHY, VERSIONS | {"python": "3.12.9"}) == []
    (finding,) = findings.check_versions(HEALTHY, VERSIONS | {"batchgen": "0.2.0"})
    assert (finding.level, "0.1.0" in finding.message, "0.2.0" in finding.message) == (
        "error",
        True,
        True,
    )


@pytest.mark.parametrize(
    ("task", "record", "is_refused"),
    [
        ("chat", {"prompt": "a"}, True),
        ("embedding", {"prompt": "a"}, False),
        ("chat", {"url": "/v1/embeddings", "body": {"input": "a"}}, False),
    ],
)
def test_an_encoder_that_is_asked_for_text_is_refused(tmp_path, task, record, is_refused):
    (tmp_path / "bert").mkdir()
    (tmp_path / "bert" / "config.json").write_text('{"model_type": "bert"}')
    job = make_job(tmp_path, [record], model="./bert", request={"task": task})
    no_ray = mock.Mock(is_private=True, **{"connect.side_effect": BatchgenError("no Ray")})
    found = Preflight(no_ray, job).run(survey_input(job), None)
    assert any("request.task: embedding" in finding.message for finding in found) == is_refused


@pytest.mark.parametrize("has_large", [True, False])
def test_a_small_node_refuses_a_job_only_if_there_is_no_other(tmp_path, monkeypatch, has_large):
    small = replace(HEALTHY, host="small", gpus=[Gpu("L4", 24 << 30)] * 4)
    nodes = [Node("s", {"GPU": 4}, small), Node("l", {"GPU": 8}, HEALTHY)][: 1 + has_large]
    monkeypatch.setattr(preflight, "inspect_nodes", lambda *_: nodes)
    monkeypatch.setattr(preflight.models, "look_up", lambda *_: LLAMA_70B)
    job = make_job(tmp_path, engine={"tensor_parallel_size": 4})
    checks = Preflight(mock.Mock(is_private=True), job)
    levels = [f.level for f in checks.run(Survey(job, []), None) if f.check == "gpu memory"]
    assert levels == ["warning" if has_large else "error"]
    if has_large:
        assert (checks.placement.replicas, checks.placement.unfit) == (2, ("s",))
