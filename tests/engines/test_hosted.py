"""The `openai` engine against what hosted APIs do."""

import json

import pytest

from batchgen.engines import InvalidRecord, TryAgain
from batchgen.engines.replies import read_reply
from batchgen.errors import BatchgenError, UsageError
from batchgen.replica import health
from tests.support.gate import gate
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts, rows_of
from tests.support.server import WARM_UP, answer, error, prompt_of


def run(folder, server, records, params=None, **engine):
    section = {"type": "openai", "base_url": server.url} | engine
    submit(job := make_job(folder, records, engine=section, request={"params": params or {}}), None)
    return rows_of(job)


def wants_the_word_json(body, tries):
    if "json" not in json.dumps(body["messages"]).lower():
        return error(400, "'messages' must contain the word 'json'")
    return answer(body, "{}")


def reasons(body, tries):
    if "max_tokens" in body:
        return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
    return (
        error(400, "the limit was reached") if body.get("max_completion_tokens", 99) < 99 else None
    )


def minds_short_prompts(body, tries):
    return error(400, "too short") if prompt_of(body) == WARM_UP else None


@pytest.mark.parametrize(
    ("script", "params"),
    [
        (wants_the_word_json, {"response_format": {"type": "json_object"}}),
        (reasons, {"max_completion_tokens": 4000}),
        (reasons, {}),
        (minds_short_prompts, {}),
    ],
)
def test_the_warm_up_passes_where_the_real_requests_do(tmp_path, server, script, params):
    server.script = script
    rows = run(tmp_path, server, prompts(5, "json "), params)
    assert [row["status"] for row in rows] == ["ok"] * 5


@pytest.mark.parametrize("limit", [{"max_tokens": 500}, {"max_completion_tokens": 99_000}])
def test_the_warm_up_fails_where_the_jobs_own_limit_is_refused(tmp_path, server, limit):
    def script(body, tries):
        is_wrong = "max_tokens" in body or body.get("max_completion_tokens", 0) > 16_000
        return error(400, "that limit will not do") if is_wrong else None

    server.script = script
    with pytest.raises(UsageError, match="`request` settings: that limit will not do"):
        run(tmp_path, server, prompts(50), limit)
    assert rows_of(tmp_path / "out") == [] and server.seen.total() <= 3


@pytest.mark.parametrize(
    ("message", "reason", "reasoning_tokens", "says"),
    [
        ({"refusal": "I cannot help."}, "stop", 0, "refused: I cannot help"),
        ({}, "content_filter", 0, "content_filter"),
        ({"content": "Half an ans"}, "content_filter", 0, "content_filter"),
        ({"content": ""}, "length", 64, "still reasoning. Raise max_tokens"),
        ({"content": ""}, "stop", 64, "gave no answer"),
        ({"tool_calls": [{"id": "1"}]}, "tool_calls", 64, None),
        ({"content": "", "refusal": None}, "stop", 0, None),
    ],
)
def test_an_answer_that_was_withheld_is_not_ok(
    tmp_path, server, message, reason, reasoning_tokens, says
):
    choice = {"message": {"role": "assistant", "content": None} | message, "finish_reason": reason}
    usage = {
        "completion_tokens": 64,
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }
    server.script = lambda body, _: {"choices": [choice], "usage": usage}
    (row,) = run(tmp_path, server, prompts(1), {"temperature": 0, "max_tokens": 64})
    assert (row["status"], row["error_code"]) == (
        ("failed", "bad_output") if says else ("ok", None)
    )
    assert says in row["error_message"] if says else row["error_message"] is None


@pytest.mark.parametrize(
    ("message", "prompt", "outcome"),
    [
        ("Unknown tool: executor", "x", "bad_request"),
        ("Bad value 'CUDA error: my log'", "CUDA error: my log", "bad_request"),
        ("Bad value 'what is a context window?'", "what is a context window?", "bad_request"),
        ("Bad value: my model does not exist yet", "my model does not exist yet", "bad_request"),
        ("This model's maximum context length is 8 tokens", "On context length:", "context_length"),
        ("CUDA error: an illegal memory access", "Explain a CUDA error, please", None),
        ("The executor has been shut down", "x", None),
    ],
)
def test_words_that_may_be_the_users_decide_nothing(message, prompt, outcome):
    reply, sent = ({"error": {"message": message}}, {"prompt": prompt})
    with pytest.raises(InvalidRecord if outcome else TryAgain) as raised:
        read_reply(400, json.dumps(reply).encode(), sent=json.dumps(sent).encode())
    assert not outcome or raised.value.code == outcome


def test_headers_come_from_variables_and_stay_secret(tmp_path, server, monkeypatch):
    with pytest.raises(UsageError, match="api-key names is not set"):
        run(tmp_path, server, prompts(1), headers_env={"api-key": "AZURE"})
    monkeypatch.setenv("AZURE", "azure-hush\n")
    server.script = lambda body, _: (
        error(400, "no: azure-hush") if prompt_of(body) == "p0" else None
    )
    (row,) = run(tmp_path, server, prompts(1), headers_env={"api-key": "AZURE"})
    assert (server.headers["api-key"], row["error_message"]) == ("azure-hush", "no: ***")
    assert "Authorization" not in server.headers


def test_a_proxy_is_used_and_is_not_shown_the_key(tmp_path, server, monkeypatch):
    monkeypatch.setattr(health, "FIRST_CONTACT_S", 0.1)
    monkeypatch.setenv("KEY", "sk-hush-hush")
    for name in ("no_proxy", "NO_PROXY", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    tunnels = []

    def decide(request):
        if request.command == "CONNECT":
            tunnels.append((request.path, str(request.headers)))
            return 502, {}, b""
        return None

    with gate(server.url.removesuffix("/v1"), decide) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        monkeypatch.setenv("HTTP_PROXY", proxy)
        with pytest.raises(BatchgenError, match="502"):
            run(tmp_path, server, prompts(1), base_url="https://127.0.0.2:9/v1", api_key_env="KEY")
        (row,) = run(tmp_path, server, prompts(1), base_url="http://127.0.0.2:9/v1")
    assert tunnels[0][0] == "127.0.0.2:9" and "hush" not in tunnels[0][1]
    assert row["status"] == "ok"
