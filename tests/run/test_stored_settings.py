"""A variable's value is never stored, and a change to it is still noticed."""

import pytest

from batchgen import secrets
from batchgen.errors import UsageError
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts

VALUE = "hunter2-hunter2"
SECTIONS = {
    "input.where": {"input": {"path": "in", "where": "prompt != '${WORD}'"}},
    "engine.args.tokenizer": {"engine": {"args": {"tokenizer": "acme/${WORD}"}}},
}


@pytest.fixture(autouse=True)
def word(monkeypatch):
    monkeypatch.setattr(secrets, "_expanded", {})
    monkeypatch.setenv("WORD", VALUE)


@pytest.mark.parametrize("key", SECTIONS)
def test_a_setting_is_stored_as_it_was_written(tmp_path, monkeypatch, key):
    job = make_job(tmp_path, prompts(3), **SECTIONS[key])
    submit(job)
    stored = [path.read_bytes() for path in tmp_path.glob("out/**/*.json")]
    assert not any(VALUE.encode() in data for data in stored)
    assert "${WORD}" in (tmp_path / "out/_state/job.json").read_text()
    assert submit(job, pytest.fail).exit_code == 0

    monkeypatch.setenv("WORD", "another-value")
    with pytest.raises(UsageError, match=f"{key}: a variable in it has another value") as refusal:
        submit(make_job(tmp_path, **SECTIONS[key]))
    assert "another-value" not in str(refusal.value)


def test_a_begun_job_may_drop_an_argument_that_its_server_never_saw(tmp_path):
    submit(make_job(tmp_path, prompts(1), engine={"args": {"dtype": "half"}}))
    with pytest.raises(UsageError, match=r"engine\.args\.dtype"):
        submit(make_job(tmp_path))
    server = {"type": "openai", "base_url": "http://127.0.0.1:9/v1"}
    assert submit(make_job(tmp_path, engine=server)).records.ok == 1


def test_the_same_value_may_be_written_out_later(tmp_path):
    submit(make_job(tmp_path, prompts(3), **SECTIONS["input.where"]))
    secrets._expanded.clear()
    job = make_job(tmp_path, input={"path": "in", "where": f"prompt != '{VALUE}'"})
    assert submit(job, pytest.fail).exit_code == 0
