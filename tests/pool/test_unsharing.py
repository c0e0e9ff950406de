"""If `replicas_per_gpu: auto` shares a GPU and no sharer starts, one replica gets it whole."""

from batchgen.pool import pools
from batchgen.pool.context import Context
from batchgen.pool.pool_spec import PoolSpec
from batchgen.preflight import checks
from batchgen.preflight.findings import Gpu, NodeFacts
from batchgen.survey.survey import survey_input
from tests.pool.test_pools import Idle
from tests.preflight.test_sharing import GIB, SMALL
from tests.support.jobs import make_job, prompts


def checked_pool_spec(folder, monkeypatch, **engine):
    request = {"params": {"max_tokens": 300}}
    job = make_job(folder, prompts(12_000), request=request, engine=engine)
    facts = NodeFacts("h", {"vllm": "0.35.0"}, gpus=[Gpu("H100", 80 * GIB)] * 2)
    node = checks.Node("n", {"CPU": 32, "GPU": 2}, facts)
    monkeypatch.setattr(checks, "inspect_nodes", lambda *_: [node])
    monkeypatch.setattr(checks.models, "look_up", lambda *_: SMALL)
    monkeypatch.setattr(pools, "Pool", Idle)
    preflight = checks.Preflight(checks.ThisMachine(), job)
    list(preflight.run(survey_input(job), None))
    settled = job.model_copy(update={"engine": preflight.engine})
    return PoolSpec("key", None, Context(settled), preflight.placement)


def test_the_next_pool_has_whole_gpus_and_vllms_own_cache(tmp_path, monkeypatch):
    pool_spec = checked_pool_spec(tmp_path, monkeypatch, args={"max_model_len": 999})
    owner = pools.Pools(is_warm=True)
    shared, _ = owner.attach(pool_spec)
    assert shared.spec.placement.gpus == 0.5 and owner.stop_sharing(shared)
    alone, _ = owner.attach(pool_spec)
    spec, placement = alone.spec.context.job.engine, alone.spec.placement
    assert (placement.replicas, placement.gpus) == (2, 1)
    assert (spec.sharers, spec.args) == (1, {"max_model_len": 999})
    assert not owner.stop_sharing(alone)


def test_a_number_that_the_user_set_is_kept(tmp_path, monkeypatch):
    owner = pools.Pools()
    shared, _ = owner.attach(checked_pool_spec(tmp_path, monkeypatch, replicas_per_gpu=2))
    assert not owner.stop_sharing(shared)
