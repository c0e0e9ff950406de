"""A server may ignore `tool_choice`, the list of tools or a grammar. No such answer is `ok`."""

import json

import pytest

from batchgen.errors import UsageError
from batchgen.records import Request
from tests.support.in_process import row_of, submit
from tests.support.jobs import make_job, prompts, rows_of
from tests.support.server import WARM_UP, answer, prompt_of
from tests.support.shared_engine import example

CLOCK = {"type": "function", "function": {"name": "clock"}}
MAP = {"type": "function", "function": {"name": "map"}}
ONLY_MAP = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [MAP]}}
GRAMMAR = 'root ::= "yes"'


def calling(*names, arguments="{}"):
    calls = [{"id": "c", "function": {"name": name, "arguments": arguments}} for name in names]
    return {"content": None, "tool_calls": calls} if names else {"content": "It is noon."}


def row(message, reason="stop", **body):
    request = Request("chat", {"model": "m", "tools": [CLOCK, MAP]} | body)
    return row_of(request, {"choices": [{"message": message, "finish_reason": reason}]})


@pytest.mark.parametrize(
    ("tool_choice", "called", "is_ok"),
    [
        ("required", [], False),
        ("required", ["shell"], False),
        ("required", ["clock", "shell"], False),
        ("required", ["clock", "map"], True),
        (MAP, [], False),
        (MAP, ["clock"], False),
        (MAP, ["map"], True),
        ("none", ["map"], False),
        ("none", [], True),
        ("auto", [], True),
        (None, ["shell"], False),
        (None, ["clock"], True),
        (ONLY_MAP, [], True),
        (ONLY_MAP, ["clock"], False),
    ],
)
def test_calls_are_held_to_the_request(tool_choice, called, is_ok):
    result = row(calling(*called), tool_choice=tool_choice)
    assert result.error_code == (None if is_ok else "bad_output")


def test_so_are_those_of_the_older_api():
    body = {"tools": None, "functions": [{"name": "map"}], "function_call": {"name": "map"}}
    assert row(calling(), **body).error_code == "bad_output"
    assert row({"function_call": {"name": "map", "arguments": ""}}, **body).status == "ok"


@pytest.mark.parametrize(
    ("item", "is_ok"),
    [
        ({"type": "function_call", "name": "map", "arguments": ""}, True),
        ({"type": "function_call", "name": "shell", "arguments": "{}"}, False),
        ({"type": "web_search_call"}, True),
        ({"type": "reasoning"}, False),
    ],
)
def test_and_those_of_the_responses_api(item, is_ok):
    tools = [{"type": "function", "name": "map"}, {"type": "web_search"}]
    request = Request("responses", {"model": "m", "tools": tools, "tool_choice": "required"})
    text = {"type": "message", "content": [{"type": "output_text", "text": "Here."}]}
    result = row_of(request, {"status": "completed", "output": [item, text]})
    assert result.error_code == (None if is_ok else "bad_output")


@pytest.mark.parametrize(
    ("given", "stored"), [("", {}), (" \n", {}), (None, {}), ({"of": "Rhine"}, {"of": "Rhine"})]
)
def test_arguments_are_always_json_text(given, stored):
    result = row(calling("clock", arguments=given), "tool_calls")
    (call,) = json.loads(result.response)["choices"][0]["message"]["tool_calls"]
    assert (result.status, json.loads(call["function"]["arguments"])) == ("ok", stored)


def test_the_shipped_tool_loop_takes_a_call_with_empty_arguments(tmp_path, server):
    def reply(body, tries):
        if body["messages"][-1]["role"] == "tool" or prompt_of(body) == WARM_UP:
            return None
        message = calling("track", arguments="")
        return {"choices": [{"message": message, "finish_reason": "tool_calls"}]}

    server.script = reply
    job = example("tool-loop", tmp_path, engine={"type": "openai", "base_url": server.url})
    submit(job, None)
    assert {row["text"] for row in rows_of(job)} == {"re: unknown"}


def test_a_call_that_was_cut_before_its_arguments_is_not_whole():
    assert row(calling("clock", arguments=""), "length").error_code == "bad_output"


def test_an_answer_that_was_cut_misses_its_grammar():
    grammar = {"structured_outputs": {"grammar": GRAMMAR}}
    assert row({"content": "ye"}, "length", **grammar).error_code == "bad_output"


def served(folder, server, records, params):
    """The server enforces a grammar as llama.cpp does: only in the field `grammar`."""

    def reply(body, tries):
        return answer(body, body["grammar"].split('"')[1]) if "grammar" in body else None

    server.script = reply
    engine = {"type": "openai", "base_url": server.url}
    return make_job(folder, records, engine=engine, request={"params": params})


@pytest.mark.parametrize(
    "params",
    [
        {"structured_outputs": {"grammar": GRAMMAR}},
        {"guided_grammar": GRAMMAR},
        {"extra_body": {"ebnf": GRAMMAR}},
    ],
)
def test_a_jobs_grammar_that_the_server_ignores_stops_it(tmp_path, server, params):
    job = served(tmp_path, server, prompts(3), params)
    with pytest.raises(UsageError, match="ignores the grammar"):
        submit(job, None)
    assert rows_of(job) == [] and not server.seen


def test_a_records_grammar_is_sent_only_in_a_field_that_the_server_enforces(tmp_path, server):
    records = [
        {"prompt": "ignored", "params": {"structured_outputs": {"grammar": GRAMMAR}}},
        {"prompt": "enforced", "params": {"grammar": GRAMMAR}},
        {"prompt": "free"},
    ]
    submit(job := served(tmp_path, server, records, {}), None)
    assert [(row["status"], row["text"]) for row in rows_of(job)] == [
        ("invalid", None),
        ("ok", "yes"),
        ("ok", "re: free"),
    ]
    assert "ignored" not in server.seen
