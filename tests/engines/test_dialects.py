"""The `openai` engine against servers that follow other stacks' documented behaviour."""

import asyncio
import itertools
import json
import sys

import pytest
from aiohttp import web

from batchgen.engines import InvalidRecord, Misconfigured, SlowDown, TryAgain
from batchgen.engines.replies import read_reply
from batchgen.engines.server import Server
from batchgen.errors import BatchgenError, UsageError
from tests.support import dialects
from tests.support.in_process import submit
from tests.support.jobs import ROOT, assert_each_once, is_listening, make_job, prompts, rows_of
from tests.support.server import answer, error, prompt_of
from tests.support.shared_engine import example, running

TEST_SERVER = [sys.executable, str(ROOT / "tests" / "support" / "server.py"), "--port", "{port}"]


def run(folder, server, records, retry=None, **engine):
    section = {"type": "openai", "base_url": server.url} | engine
    submit(make_job(folder, records, engine=section, retry=retry), engine=None)
    return rows_of(folder / "out")


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (*dialects.Tgi().overloaded(), SlowDown),
        (*dialects.TgiOnNeuron().overloaded(), SlowDown),
        (*dialects.RayServe().overloaded(), SlowDown),
        (500, dialects.RayServe().overloaded()[1], SlowDown),
        (*dialects.RayServe().unknown_model("llama"), Misconfigured),
        (*dialects.LlamaCpp().too_long(300), InvalidRecord),
        (424, {"error": "Request failed during generation", "error_type": "generation"}, TryAgain),
        (*dialects.TensorRt().refusal("CUDA error: an illegal memory access"), TryAgain),
        (*dialects.TensorRt().refusal("top_p must be at most 1"), InvalidRecord),
        (408, {"error": {"message": "Request timed out"}}, TryAgain),
        (404, {"error": {"message": "Could not find model with id llama"}}, Misconfigured),
        (401, {"error": {"message": "Wrong key"}}, Misconfigured),
        (429, {"error": {"message": "No credit", "type": "insufficient_quota"}}, Misconfigured),
        (200, {"error": {"message": "Busy", "code": 503}}, SlowDown),
    ],
)
def test_an_error_is_understood(status, body, kind):
    with pytest.raises(kind):
        read_reply(status, (body if isinstance(body, str) else json.dumps(body)).encode())


def test_replies_that_hold_no_answer_are_errors(tmp_path, virtual_clock, server):
    bodies = {
        "html": "<html><body>Sign in to continue</body></html>",
        "cut": '{"choices": [{"message": {"content": "Hal',
        "empty": "",
        "no choices": '{"choices": []}',
        "no message": '{"choices": [{"message": {"role": "assistant", "content": null}}]}',
        "list": "[]",
    }
    server.script = lambda body, tries: (
        web.Response(text=bodies[prompt]) if (prompt := prompt_of(body)) in bodies else None
    )
    records = [{"prompt": prompt} for prompt in (*bodies, "good")]
    *bad, good = run(tmp_path, server, records, retry={"max_attempts": 1})
    assert [(r["status"], r["error_code"], r["text"]) for r in bad] == [
        ("failed", "server_error", None)
    ] * len(bodies)
    assert "Sign in to continue" in bad[0]["error_message"] and good["status"] == "ok"


def test_a_slow_reply_is_a_timeout(tmp_path, virtual_clock, server):
    server.script = lambda body, tries: asyncio.sleep(5) if prompt_of(body) == "p0" else None
    rows = run(tmp_path, server, prompts(2), retry={"max_attempts": 1}, request_timeout_s=0.5)
    assert [row["error_code"] for row in rows] == ["timeout", None]


@pytest.mark.slow
@pytest.mark.parametrize("most", [4, None])
@pytest.mark.parametrize("name", ["Tgi", "TgiOnNeuron", "RayServe", "SageMaker"])
def test_a_fixed_batch_size_of_four_fails_no_record(tmp_path, server, monkeypatch, name, most):
    dialect, records = getattr(dialects, name)(slots=4), prompts(1000)
    section = dialects.engine_for(dialect, server, monkeypatch) | {"max_concurrency": most}
    submit(make_job(tmp_path, records, engine=section), engine=None)
    assert_each_once(tmp_path / "out", records)
    assert {(r["attempts"], r["finish_reason"]) for r in rows_of(tmp_path / "out")} == {(1, "stop")}
    assert dialect.refused == 0 if most else 0 < dialect.refused < 500


def gaps_between_answers(server):
    """On the virtual clock, time passes only while something holds the requests back."""
    times = [at for at, _ in server.answered]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def test_requests_a_minute(tmp_path, virtual_clock, server):
    run(tmp_path, server, prompts(10), requests_per_minute=120)
    assert gaps_between_answers(server) == pytest.approx([0.5] * 10, abs=0.01)


def test_tokens_a_minute_go_by_the_usage_that_is_reported(tmp_path, virtual_clock, server):
    usage = {"usage": {"prompt_tokens": 100, "completion_tokens": 200}}
    server.script = lambda body, tries: answer(body) | usage
    run(tmp_path, server, prompts(7), tokens_per_minute=9000, max_concurrency=1)
    # A second's worth may go at once. After that, 300 tokens take two seconds.
    assert gaps_between_answers(server)[-5:] == pytest.approx([2] * 5, abs=0.01)


def test_the_key_is_sent_and_never_shown(tmp_path, server, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", "sk-hush-hush")
    server.script = lambda body, tries: error(401, "sk-hush-hush is not a key")
    with pytest.raises(BatchgenError, match="api_key_env") as raised:
        run(tmp_path, server, prompts(1), api_key_env="SERVER_KEY")
    assert server.headers["Authorization"] == "Bearer sk-hush-hush"
    assert "hush" not in str(raised.value) and not server.seen


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("ray-serve-llm", dialects.RayServe),
        ("llama-cpp", dialects.LlamaCpp),
        ("tensorrt-llm", dialects.TensorRt),
        ("tgi-neuron", dialects.TgiOnNeuron),
        ("sagemaker", dialects.SageMaker),
    ],
)
def test_example_jobs(tmp_path_factory, server, monkeypatch, name, dialect):
    example(name, tmp_path_factory.mktemp("as-written"))
    section = dialects.engine_for(dialect(), server, monkeypatch)
    job = example(name, tmp_path_factory.mktemp("local"), engine=section)
    submit(job, engine=None)
    assert [row["status"] for row in rows_of(job)] == ["ok", "ok"]


def test_a_commands_server_ends_with_its_engine(tmp_path):
    with running(make_job(tmp_path, engine={"type": "openai", "command": TEST_SERVER})) as engine:
        port = int(engine.engine._server.url.rpartition(":")[2])
        assert engine.answer(tmp_path, prompts(1))[0]["text"] == "re: p0"
    assert not is_listening(port)


@pytest.mark.parametrize(
    ("command", "kind", "said"),
    [
        (["sh", "-c", "echo OSError: no weights; exit 9", "{port}"], BatchgenError, "no weights"),
        (["sh", "-c", "sleep 60", "{port}"], BatchgenError, "start_timeout_s"),
        (["no-such-server", "{port}"], UsageError, "no-such-server, which cannot be found"),
        (["sh"], UsageError, "its port"),
    ],
)
def test_a_command_that_does_not_start_says_why(tmp_path, command, kind, said):
    section = {"type": "openai", "command": command, "start_timeout_s": 0.4}
    with pytest.raises(kind, match=said):
        submit(make_job(tmp_path, prompts(1), engine=section), engine=None)


def test_a_command_that_is_gone_after_the_checks_is_a_mistake_too():
    with pytest.raises(UsageError, match="cannot run no-such-server"):
        Server(["no-such-server", "{port}"])


@pytest.mark.parametrize(
    ("name", "said"),
    [("absent:Engine", "Cannot load"), ("json:Absent", "Cannot load"), ("json:loads", "subclass")],
)
def test_an_engine_of_your_own_that_cannot_be_loaded(tmp_path, name, said):
    with pytest.raises(UsageError, match=said):
        submit(make_job(tmp_path, prompts(1), engine={"type": name}), engine=None)
