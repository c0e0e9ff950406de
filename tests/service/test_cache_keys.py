"""No team can name what another has left in the engine."""

import json

import pytest

from tests.programs.support import Engines
from tests.service.support import client, line, model_file, serving
from tests.support.server import answer

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TEXT = {"type": "text", "text": "What is it?"}


def sent_by_two_teams(folder, request, **params):
    engines = Engines()
    with serving(folder, model_file(folder, request={"params": params}), engine=engines) as port:
        for team in (client(port), client(port, "ads")):
            assert team.until(team.create([request])).request_counts.completed == 1
    return engines.bodies


@pytest.mark.parametrize("params", [{}, {"cache_salt": None}])
def test_no_key_of_a_clients_choosing_reaches_the_engine(tmp_path, params):
    request = line(
        "a",
        [TEXT, IMAGE | {"uuid": "chosen"}],
        cache_salt="chosen",
        prompt_cache_key="chosen",
        request_id="chosen",
        kv_transfer_params={"remote_request_id": "chosen"},
        extra_body={"session_id": "chosen"},
    )
    mine, theirs = sent_by_two_teams(tmp_path, request, **params)
    assert "chosen" not in json.dumps([mine, theirs])
    assert mine["messages"][0]["content"] == [TEXT, IMAGE]
    assert mine["prompt_cache_key"] != theirs["prompt_cache_key"]


def test_the_operators_keys_and_a_tools_uuid_are_left_alone(tmp_path):
    schema = {"type": "object", "properties": {"uuid": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "find", "parameters": schema}}]
    mine, _ = sent_by_two_teams(tmp_path, line("a", tools=tools), session_id="the operator's")
    assert (mine["tools"], mine["session_id"]) == (tools, "the operator's")


def test_a_request_that_builds_on_a_stored_one_is_refused(tmp_path):
    requests = [line("a", extra_body={"previous_response_id": "theirs"}), line("b")]
    engines = Engines(answer)
    with serving(tmp_path, engine=engines) as port:
        mine = client(port)
        (refused,) = mine.read(mine.until(mine.create(requests)).error_file_id)
    assert "previous_response_id" in refused["response"]["body"]["error"]["message"]
    assert engines.sent == ["b"]
