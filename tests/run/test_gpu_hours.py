"""`limits.max_gpu_hours`, on a replica that is said to hold two GPUs."""

from functools import partial

import pytest

import batchgen
from batchgen.pool import in_process
from batchgen.results.summary import ReplicaStatus
from tests.support.in_process import typed
from tests.support.jobs import job_file, prompts

GPUS, ALLOWED_S, SLACK_S = 2, 0.5, 5


@pytest.fixture(autouse=True)
def replicas_hold_gpus(monkeypatch):
    monkeypatch.setattr(in_process, "ReplicaStatus", partial(ReplicaStatus, gpus=GPUS))


def test_gpu_hours_are_limited_over_runs(tmp_path, server):
    server.delay = 0.1
    engine = {"type": "openai", "base_url": server.url, "max_concurrency": 4}
    limit = GPUS * ALLOWED_S / 3600
    job = job_file(tmp_path, prompts(400), engine=engine, limits={"max_gpu_hours": limit})

    assert "limits.max_gpu_hours" in typed("submit", job, code=1)
    assert batchgen.status(job).gpu_hours >= limit
    sent = server.seen.total()
    assert sent <= (ALLOWED_S + SLACK_S) / server.delay * engine["max_concurrency"]

    assert "limits.max_gpu_hours" in typed("submit", job, code=1)
    assert server.seen.total() == sent
