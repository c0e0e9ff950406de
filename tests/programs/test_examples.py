"""The example programs, and testing one with no Ray and no model."""

import asyncio
import itertools
import json
import runpy

import pytest

import batchgen
from tests.programs.support import Engines
from tests.support.in_process import submit
from tests.support.jobs import ROOT, rows_of
from tests.support.server import answer, prompt_of
from tests.support.shared_engine import example


def test_the_manuals_unit_test(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "jobs")
    page = (ROOT / "docs/programs.md").read_text()
    code = page.partition("## Test")[2].split("```")[1].removeprefix("python")
    exec(code, names := {})
    names["test_it_asks_again"]()


def test_a_scripted_model_raises_what_it_is_given_and_says_when_it_runs_out():
    attempt = runpy.run_path(str(ROOT / "jobs/ask_again.py"))["attempt"]
    for replies, error in ([batchgen.RequestError("no")], "no"), ([], "no scripted reply"):
        with pytest.raises(Exception, match=error):
            asyncio.run(attempt({"question": "?"}, batchgen.ScriptedModel(replies)))
    assert batchgen.ScriptedModel([]).split("a b c d e", 2) == ["a b ", "c d ", "e"]


def test_the_tool_loop(tmp_path):
    def reply(body):
        if body["messages"][-1]["role"] == "tool":
            return None
        arguments = json.dumps({"number": prompt_of(body).partition("parcel ")[2][:4]})
        call = {
            "id": "c",
            "type": "function",
            "function": {"name": "track", "arguments": arguments},
        }
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        return answer(body) | {"choices": [{"message": message, "finish_reason": "tool_calls"}]}

    submit(job := example("tool-loop", tmp_path), Engines(reply))
    assert [row["text"] for row in rows_of(job)] == [
        "re: delivered on Monday",
        "re: held at customs",
    ]
    chat = json.loads(rows_of(job)[0]["response"])
    assert [turn["role"] for turn in chat["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert chat["tools"][0]["function"]["name"] == "track"


@pytest.mark.parametrize(("draws", "votes"), [(["Positive"], 3), (["Positive", "Negative"], 5)])
def test_the_vote_stops_once_it_is_decided(tmp_path, draws, votes):
    turns = {}

    def reply(body):
        return answer(body, next(turns.setdefault(prompt_of(body), itertools.cycle(draws))))

    submit(job := example("vote", tmp_path), engines := Engines(reply))
    assert {row["text"] for row in rows_of(job)} == {f'{{"label": "Positive", "votes": {votes}}}'}
    assert len(engines.sent) == votes * len(rows_of(job))


@pytest.mark.slow  # it needs a model's tokenizer
def test_a_document_gets_one_answer_from_the_pieces_that_chunk_makes(tmp_path):
    submit(job := example("merge", tmp_path), merging := Engines())
    rows = rows_of(job)
    assert len(rows) == len(list((ROOT / "jobs/data/handbook").iterdir()))
    assert any(row["text"].startswith("re: Merge these notes") for row in rows)
    (folder := tmp_path / "chunked").mkdir()
    source = {"path": "data/handbook", "format": "document", "chunk": {"tokens": 32, "overlap": 4}}
    chunked = example("merge", folder, input=source, request={"prompt": "Summarise:\n{{ chunk }}"})
    submit(chunked, chunking := Engines())
    assert {text for text in merging.sent if text.startswith("Summarise")} == set(chunking.sent)
