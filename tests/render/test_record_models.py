"""Which model answers a record that names one."""

import json

import pytest

from batchgen.prepare import snapshots
from batchgen.render.renderer import Renderer
from batchgen.sources.base import RawRecord
from batchgen.spec.job import Job, Tenant
from tests.render.test_rendering import CHAT, body, rendered
from tests.support.in_process import submit, typed
from tests.support.jobs import make_job, write_jsonl

MODEL = {"name": "m", "adapters": {"support": "/a", "sql": "/b"}}
PLACES = [
    lambda name: {"prompt": "hi", "model": name},
    lambda name: {"prompt": "hi", "Model": name},
    lambda name: {"prompt": "hi", "params": {"model": name}},
    lambda name: {"body": {"messages": CHAT, "model": name}},
    lambda name: {"params": {"messages": CHAT, "model": name}},
]


@pytest.mark.parametrize("naming", PLACES)
def test_with_adapters_only_a_known_name_is_answered(naming):
    for name, answering in {"support": "support", "m": "m", "": "m", " ": "m", None: "m"}.items():
        assert body(naming(name), model=MODEL)["model"] == answering
    for name in ("Support", "suport", "support ", "gpt-4o"):
        record = rendered(naming(name), model=MODEL)
        assert record.error_code == "bad_request"
        assert "`support`, `sql`" in record.error_message


def test_a_served_model_with_adapters_still_goes_by_its_files_name():
    job = Job(name="local", input="/in", model=MODEL, output="/o").for_tenant(Tenant("t", 0, None))
    line = RawRecord({"body": {"messages": CHAT, "model": "local"}}, None, 1, 1)
    assert json.loads(Renderer(job).render(line, "/in/a", 0).body)["model"] == "m"


def planned_invalid(folder):
    return json.loads(typed("plan", folder / "job.yaml", "--json"))["invalid"]


def test_plan_and_submit_take_the_same_name_for_the_model_in_every_group(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "GROUP_FILES", 1)
    write_jsonl(tmp_path / "in/b.jsonl", [{"prompt": "hi", "model": "big"}])
    write_jsonl(tmp_path / "in/c.jsonl", [{"prompt": "hi", "model": "small"}] * 2)
    engine = {"type": "openai", "base_url": "http://127.0.0.1:1/v1"}  # it is never reached
    job = make_job(tmp_path, engine=engine, output={"path": "out", "max_failed_fraction": 1})
    assert planned_invalid(tmp_path) == submit(job).records.invalid == 2
    # A job that has begun keeps its name, though this file comes first.
    write_jsonl(tmp_path / "in/a.jsonl", [{"prompt": "hi", "model": "small"}] * 4)
    assert planned_invalid(tmp_path) == submit(job).records.invalid == 6
