"""What a server says of room and of load, and what its errors must not give away."""

import json

import pytest
from aiohttp import web

from batchgen import secrets
from batchgen.engines import InvalidRecord, Request, SlowDown, TryAgain
from batchgen.engines.replies import read_reply
from batchgen.errors import UsageError
from batchgen.replica import health
from tests.support import dialects
from tests.support.in_process import row_of, submit
from tests.support.jobs import make_job, prompts, rows_of
from tests.support.server import error, prompt_of

COMPLETION = {"task": "completion"}


def run(folder, server, records, request=COMPLETION, **engine):
    section = {"type": "openai", "base_url": server.url} | engine
    job = make_job(folder, records, engine=section, request=request, retry={"max_attempts": 1})
    submit(job, None)
    return rows_of(job)


def serve_as(server, owner, failures=0):
    statuses = iter([503] * failures)
    cards = {"data": [{"id": "m", "owned_by": owner, "max_model_len": 100}]}
    server.models = lambda: web.json_response(cards, status=next(statuses, 200))
    counted = {"count": 10, "max_model_len": 100}
    server.script = lambda body, _: None if "max_tokens" in body else counted


def test_the_room_is_learned_after_the_list_of_models_has_failed(tmp_path, server):
    serve_as(server, "vllm", failures=2)
    assert {row["status"] for row in run(tmp_path, server, prompts(3))} == {"ok"}
    assert [body["max_tokens"] for body in server.bodies if "max_tokens" in body] == [90] * 3


@pytest.mark.parametrize("kind", ["plain", "sglang", "failing", "sagemaker"])
def test_where_the_room_is_unknown_max_tokens_is_asked_for(tmp_path, server, monkeypatch, kind):
    monkeypatch.setattr(health, "FIRST_CONTACT_S", 0.1)
    section = {"type": "openai", "base_url": server.url}
    if kind == "sagemaker":
        section = dialects.engine_for(dialects.SageMaker(), server, monkeypatch)
    elif kind != "plain":
        serve_as(server, "sglang" if kind == "sglang" else "vllm", 99 * (kind == "failing"))
    with pytest.raises(UsageError, match=r"Set request\.params\.max_tokens"):
        submit(make_job(tmp_path, prompts(2), engine=section, request=COMPLETION), None)
    assert not server.seen
    request = COMPLETION | {"params": {"max_tokens": 50}}
    submit(job := make_job(tmp_path, engine=section, request=request), None)
    assert [row["status"] for row in rows_of(job)] == ["ok"] * 2


def test_a_stray_completion_with_no_max_tokens_is_invalid(tmp_path, server):
    lines = [
        {"url": "/v1/completions", "body": {"prompt": "a"} | own} for own in ({}, {"max_tokens": 9})
    ]
    rows = run(tmp_path, server, [*prompts(1), *lines], {})
    assert [row["status"] for row in rows] == ["ok", "invalid", "ok"]
    assert "max_tokens" in rows[1]["error_message"]


@pytest.mark.parametrize(
    ("status", "message", "fits"),
    [
        (429, "Request too large for m on tokens per min (TPM)", False),
        (429, "Tokens per minute: Limit 30,000, Requested 41,200.", False),
        (429, "Rate limit reached: Limit 30000, Used 29000, Requested 2000.", True),
        (500, "Context size has been exceeded.", True),
        (400, "the request exceeds the available context size", False),
        (500, "input is too large to process. increase the physical batch size", False),
    ],
)
def test_a_full_server_is_told_from_a_request_that_can_never_fit(status, message, fits):
    with pytest.raises(SlowDown if fits else InvalidRecord) as raised:
        read_reply(status, json.dumps({"error": {"message": message}}).encode())
    assert fits or raised.value.code == "context_length"


def test_a_key_that_lies_across_a_cut_is_redacted(monkeypatch):
    monkeypatch.setattr(secrets, "_known", {key := "sk-hush-" + "z" * 30})

    def said(read, *arguments):
        with pytest.raises(TryAgain) as raised:
            read(*arguments)
        return str(raised.value)

    for before in (270, 290, 1990):
        text = "x" * before + key
        assert "hush" not in said(read_reply, 500, json.dumps({"error": text}).encode())
        assert "hush" not in said(read_reply, 500, text.encode())
        assert "hush" not in said(row_of, Request("chat", {"model": "m"}), {"a": text})
    assert "hush" not in said(read_reply, 500, f"<{'x' * 3988}>{key}".encode())


def test_no_part_of_an_addresses_query_or_login_is_in_a_row(tmp_path, server, monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())

    class Garbled(web.StreamResponse):
        async def prepare(self, request):
            request.transport.write(b"not HTTP\r\n\r\n")
            return await super().prepare(request)

    replies = {"p0": lambda: error(500, "No: hush/hush= of hushed"), "p1": Garbled}
    server.script = lambda body, _: replies.get(prompt_of(body), lambda: None)()
    url = server.url.replace("//", "//me:hushed@") + "?code=hush%2Fhush%3D&k=tiny"
    quoted, garbled = run(tmp_path, server, prompts(2), {}, base_url=url)
    assert quoted["error_message"] == "HTTP 500: No: *** of ***"
    assert "No whole reply from http://127.0.0.1" in garbled["error_message"]
    assert not any(word in garbled["error_message"] for word in ("hush", "tiny", "me:"))
