"""Which pool a run gets, and when a pool is released. Nothing here starts Ray."""

import os
import uuid
from types import SimpleNamespace

import pytest

from batchgen.pool import cluster, pools
from batchgen.pool.context import Context
from batchgen.pool.placement import Placement, fit_together
from batchgen.pool.pool_spec import PoolSpec, engine_key
from batchgen.spec.job import Job
from batchgen.storage import aws_keys

BASE = {"input": "in", "model": "m", "output": "out"}


class Idle:
    """Stands for a pool whose engines have loaded."""

    is_lost, warm_until, ending, executions = False, 0.0, None, ("running",)

    def __init__(self, pool_spec, is_kept):
        self.spec, self.is_kept, self.runs = pool_spec, is_kept, {}

    def add_run(self, name):
        self.runs[run := uuid.uuid4().hex] = name
        return run

    def close_run(self, run):
        return self.is_kept

    def release(self, was_idle):
        pass


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(pools, "Pool", Idle)
    monkeypatch.setattr(cluster, "live_nodes", lambda: {"node": {"GPU": 2}})
    monkeypatch.setattr(pools, "time", clock := SimpleNamespace(now=0, time=lambda: clock.now))
    return clock


def pool_spec(key, gpus=0, replicas=1, revision=None):
    return PoolSpec(
        key, revision, Context(Job(**BASE)), Placement(replicas, {"GPU": gpus} if gpus else {})
    )


def run(owner, wanted, keep_warm_s=0):
    pool, name = owner.attach(wanted)
    owner.tidy()
    held = keys_of(owner)
    owner.detach(pool, name, keep_warm_s)
    return pool, held


def keys_of(owner):
    return "".join(pool.spec.key for pool in owner.current)


@pytest.mark.parametrize(
    ("gpus", "held", "loads"), [(1, ["a", "ab", "a"], 2), (2, ["a", "b", "a"], 3)]
)
def test_a_chain_keeps_a_pool_for_a_later_step_unless_its_gpus_are_needed(clock, gpus, held, loads):
    owner, found = pools.Pools(), []
    for at, key in enumerate("aba"):
        owner.expect("chain", list("aba"[at:]))
        found.append(run(owner, pool_spec(key, gpus)))
    assert [keys for _, keys in found] == held
    assert (len({id(pool) for pool, _ in found}), keys_of(owner)) == (loads, "")


def test_a_pool_is_released_when_the_step_that_it_was_kept_for_had_nothing_to_do(clock):
    owner = pools.Pools()
    owner.expect("chain", ["a", "a", "b"])
    run(owner, pool_spec("a"))
    owner.expect("chain", ["a", "b"])
    assert keys_of(owner) == "a"
    owner.expect("chain", ["b"])
    assert keys_of(owner) == ""


def test_only_a_pool_that_is_not_kept_shrinks_to_its_run(clock):
    sizes = [
        pools.Pools(is_warm=is_warm)
        .attach(pool_spec("a", replicas=8), 2)[0]
        .spec.placement.replicas
        for is_warm in (False, True)
    ]
    assert sizes == [2, 8]


def test_a_warm_pool_lasts_its_time_and_serves_only_its_own_commit(clock):
    owner = pools.Pools(is_warm=True)
    first, _ = run(owner, pool_spec("a"), 60)
    clock.now = 59
    assert run(owner, pool_spec("a"))[0] is first
    assert run(owner, pool_spec("a", revision="newer"))[0] is not first
    assert owner.current == [first]
    clock.now = 60
    owner.tidy()
    assert not owner.current


def test_a_busy_pool_gives_way_only_once_it_is_idle(clock):
    owner = pools.Pools(is_warm=True)
    busy, name = owner.attach(pool_spec("a", 2))
    owner.attach(pool_spec("b", 2))
    owner.tidy()
    assert (owner.release_idle(), keys_of(owner)) == (0, "ab")
    owner.detach(busy, name, 600)
    assert keys_of(owner) == "b"


@pytest.mark.parametrize(
    ("sizes", "nodes", "fits"),
    [
        ([1, 1], [1, 1], True),
        ([2, 2], [3], False),
        ([1, 2], [3], True),
        ([1, 1, 4], [4, 4], False),  # the first two may be on different nodes
        ([0.25, 1], [2], False),
    ],
)
def test_pools_fit_together_only_if_no_placement_could_block_one(sizes, nodes, fits):
    placements = [Placement(1, {"GPU": size}) for size in sizes]
    assert fit_together(placements, [{"GPU": gpus} for gpus in nodes]) is fits


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        ({"request": {"prompt": "{{ a }}", "params": {"temperature": 0}}, "output": "o"}, True),
        ({"engine": {"tokens_per_minute": 9, "price_per_gpu_hour": 1, "keep_warm_s": 5}}, True),
        ({"limits": {"max_tokens": 1}, "retry": {"max_attempts": 1}}, True),
        ({"model": "other"}, False),
        ({"model": {"name": "m", "adapters": {"a": "b"}}}, False),
        ({"engine": {"args": {"max_model_len": 9}}}, False),
        ({"engine": {"tensor_parallel_size": 2}}, False),
        ({"optimize": {"direct": False}}, False),
    ],
)
def test_the_key_holds_what_decides_the_process_and_nothing_else(change, is_same):
    assert (engine_key(Job(**BASE | change)) == engine_key(Job(**BASE))) is is_same


@pytest.mark.parametrize("changed", ["own_engine.py", "helper.py", "model/model.safetensors"])
def test_changed_code_or_weights_are_another_key(tmp_path, monkeypatch, changed):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "model").mkdir()
    for name in ("own_engine.py", "helper.py", "model/model.safetensors", "notes.txt"):
        (tmp_path / name).write_text("1")
    own = {"type": "own_engine:E", "args": {"notes": str(tmp_path / "notes.txt")}}
    job = Job(
        **BASE | {"model": str(tmp_path / "model"), "engine": own if ".py" in changed else {}}
    )
    before = engine_key(job)
    (tmp_path / "notes.txt").write_text("22")
    assert engine_key(job) == before
    (tmp_path / changed).write_text("22")
    assert engine_key(job) != before


def test_a_job_never_falls_back_on_another_jobs_aws_keys(monkeypatch):
    monkeypatch.setattr(aws_keys, "_own", {})
    monkeypatch.setattr(aws_keys, "_is_lent", False)
    first, second = (
        dict(zip(aws_keys.NAMES, [f"{n}-key", "s", f"{n}-token"], strict=True)) for n in "ab"
    )
    Context(Job(**BASE), first).enter()
    jobs = [Context(Job(**BASE), keys).join() for keys in (second, {})]
    with_keys, without = (job.output.storage_options[aws_keys.JOB_KEYS_OPTION] for job in jobs)
    assert os.environ[aws_keys.NAMES[0]] == "a-key"
    assert aws_keys.login_for(with_keys, have_expired=False)["key"] == "b-key"
    for variables, have_expired in ((without, False), (with_keys, True)):
        (session,) = aws_keys.login_for(variables, have_expired=have_expired).values()
        providers = session.get_component("credential_provider").providers
        assert "env" not in [provider.METHOD for provider in providers]
