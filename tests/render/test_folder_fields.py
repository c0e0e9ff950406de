"""A Hive folder's field is data, and never a part of the request's settings."""

import json

import pytest

import batchgen
from batchgen.survey.aliases import first_alias
from batchgen.survey.survey import survey_input
from tests.programs.support import Engines
from tests.support.in_process import submit, typed
from tests.support.jobs import make_job, rows_of, write_jsonl

MODEL = {"name": "m", "adapters": {"sql": "x/sql"}}
TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]


def sent(tmp_path, folders, record, **request):
    write_jsonl(tmp_path / "in" / folders / "a.jsonl", [record])
    job = make_job(tmp_path, model=MODEL, request={"system": "Be brief."} | request)
    submit(job, engines := Engines())
    (body,) = engines.bodies
    return body, job


@pytest.mark.parametrize("record", [{"prompt": "hi"}, {"messages": TURNS[1:]}])
def test_a_folder_changes_no_request(tmp_path, record):
    folders = "temperature=1.5/n=3/Max-Tokens=1/system=crm/model=sql/params=%7B%22seed%22:1%7D"
    body, job = sent(tmp_path, folders, record)
    assert body == {"model": "m", "messages": TURNS}
    assert json.loads(rows_of(job)[0]["input"])["temperature"] == "1.5"


@pytest.mark.parametrize("folder", ["prompt=v2", "messages=all"])
def test_a_folder_is_not_taken_for_the_prompt(tmp_path, folder):
    assert sent(tmp_path, folder, {"question": "hi"})[0]["messages"] == TURNS


def test_a_records_own_field_of_that_name_still_counts(tmp_path):
    record = {"prompt": "hi", "temperature": 0.5, "model": "sql"}
    body, _ = sent(tmp_path, "temperature=0.5/model=sql/n=3", record)
    assert body == {"model": "sql", "messages": TURNS, "temperature": 0.5}


def test_a_template_sees_the_folder(tmp_path):
    body, _ = sent(tmp_path, "model=sql/n=3", {"a": 1}, prompt="{{ model }} {{ n + a }}")
    assert (body["model"], body["messages"][1]["content"]) == ("m", "sql 4")


def test_a_folder_does_not_use_up_the_models_other_name(tmp_path):
    write_jsonl(tmp_path / "in/model=a/a.jsonl", [{"prompt": "hi"}])
    write_jsonl(tmp_path / "in/model=b/a.jsonl", [{"prompt": "hi", "model": "gpt"}])
    job = make_job(tmp_path)
    assert first_alias(survey_input(job)) == "gpt"


def test_a_request_that_is_rebuilt_after_clean_is_the_one_that_was_sent(tmp_path):
    _, job = sent(tmp_path, "system=crm", {"prompt": "hi"})
    typed("clean", tmp_path / "out")
    batchgen.export(job, tmp_path / "chats.jsonl", format="chat")
    assert json.loads((tmp_path / "chats.jsonl").read_text())["messages"][:2] == TURNS
