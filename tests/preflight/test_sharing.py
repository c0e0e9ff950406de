from dataclasses import replace

import pytest

from batchgen.engines.models import ModelFacts
from batchgen.errors import UsageError
from batchgen.preflight import checks, sharing
from batchgen.preflight.findings import Gpu, NodeFacts
from batchgen.preflight.sharing import Host, Load
from batchgen.spec.job import EngineSpec, Job
from batchgen.survey.survey import Survey, survey_input
from tests.support.jobs import make_job, prompts

GIB = 1 << 30
SHAPE = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
CONFIG = SHAPE | {"num_hidden_layers": 16, "max_position_embeddings": 131_072}
SMALL = ModelFacts(None, CONFIG, int(2.5e9))
H100, LONG = Host(1, 80 * GIB, 16), Load(1e6, 256)


@pytest.mark.parametrize(
    ("change", "sharers"),
    [
        ({}, 4),
        ({"model": replace(SMALL, weight_bytes=16 * GIB)}, 1),
        ({"model": replace(SMALL, weight_bytes=None)}, 1),
        ({"model": replace(SMALL, config={})}, 1),
        ({"model": replace(SMALL, config=CONFIG | {"vision_config": {}})}, 1),
        ({"model": replace(SMALL, config=CONFIG | {"num_hidden_layers": 64})}, 2),  # its context
        ({"host": Host(1, 24 * GIB, 16)}, 1),
        ({"host": Host(1, 80 * GIB, 2)}, 2),
        ({"host": Host(1, 80 * GIB, 2), "load": Load(1e7, 4)}, 1),
        ({"host": Host(512, 80 * GIB, 16)}, 1),
        ({"load": Load(1000, 256)}, 1),
        ({"spec": EngineSpec(replicas=4)}, 1),
        ({"spec": EngineSpec(replicas_per_gpu=1)}, 1),
        ({"spec": EngineSpec(tensor_parallel_size=2)}, 1),
        ({"spec": EngineSpec(args={"kv_cache_memory_bytes": GIB})}, 1),
    ],
)
def test_auto_shares_a_gpu_only_where_it_pays(change, sharers):
    given = {"spec": EngineSpec(), "model": SMALL, "host": H100, "load": LONG} | change
    spec = sharing.decide_sharing(
        given["spec"], given["model"], given["host"], lambda: given["load"]
    )
    assert spec.sharers == sharers
    assert spec.args == given["spec"].args or sharers > 1


def test_each_replica_gets_a_stated_cache_within_its_share():
    spec = sharing.decide_sharing(EngineSpec(replicas_per_gpu=3), SMALL, H100, pytest.fail)
    assert spec.args["kv_cache_memory_bytes"] == pytest.approx(24 * GIB - 2.5e9 - 6 * GIB)


def test_a_run_is_placed_by_what_was_settled(tmp_path, monkeypatch):
    job = make_job(tmp_path, prompts(12_000), request={"params": {"max_tokens": 300}})
    facts = NodeFacts("h", {"vllm": "0.35.0"}, gpus=[Gpu("H100", 80 * GIB)] * 2)
    monkeypatch.setattr(checks, "inspect_nodes", lambda *_: [node])
    node = checks.Node("n", {"CPU": 32, "GPU": 2}, facts)
    monkeypatch.setattr(checks.models, "look_up", lambda *_: SMALL)
    preflight = checks.Preflight(checks.ThisMachine(), job)
    list(preflight.run(survey_input(job), None))
    assert (preflight.placement.replicas, preflight.placement.gpus) == (4, 0.5)
    assert preflight.engine.args["kv_cache_memory_bytes"] > 20 * GIB


def test_the_key_takes_auto_or_a_count(tmp_path):
    assert make_job(tmp_path, engine={"replicas_per_gpu": "Auto"}).engine.replicas_per_gpu == "auto"
    with pytest.raises(UsageError, match="must be auto, or a whole number"):
        make_job(tmp_path, engine={"replicas_per_gpu": "many"})


def test_a_service_counts_as_a_long_job():
    served = Survey(Job(model="m", output="state"), [])
    assert (
        sharing.decide_sharing(EngineSpec(), SMALL, H100, lambda: sharing.load_of(served)).sharers
        == 4
    )
