"""The routes, through OpenAI's own client."""

import asyncio
import base64
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest

import batchgen
from batchgen.engines import InvalidRecord, Misconfigured
from batchgen.errors import OutputBusyError, UsageError
from batchgen.service import queueing, routes, uploads
from batchgen.service.keys import Keys
from batchgen.state.lease import Lease
from tests.programs.support import Engines
from tests.service.support import (
    CHAT,
    KEYS,
    as_file,
    client,
    holding,
    line,
    lines,
    model_file,
    serving,
)
from tests.support.jobs import ROOT, wait_for
from tests.support.server import prompt_of


def stored_bytes(folder):
    """Files come and go while the service runs."""
    try:
        return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    except FileNotFoundError:
        return stored_bytes(folder)


def test_a_batch_is_an_ordinary_job_and_its_files_are_its_export(tmp_path):
    def reply(body):
        if body.get("max_tokens", 1) < 0:
            raise InvalidRecord("max_tokens must be at least 1")

    image = [{"type": "image_url", "image_url": {"url": "file:///etc/hostname"}}]
    requests = [*lines(3), line("odd", "a\u2028b"), line("bad", max_tokens=-1), line("file", image)]
    with serving(tmp_path, engine=Engines(reply)) as port:
        mine = client(port)
        created = mine.create(requests, metadata={"a": "<b>"})
        assert (created.status, created.request_counts.total) == ("validating", 0)
        mine.files.delete(created.input_file_id)
        batch = mine.until(created)
        openai.types.Batch.model_validate(batch.to_dict())
        assert (batch.status, batch.model, batch.metadata) == ("completed", "m", {"a": "<b>"})
        assert batch.request_counts.to_dict() == {"total": 6, "completed": 4, "failed": 2}
        assert (batch.usage.input_tokens, batch.usage.total_tokens) == (12, 20)
        assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
        assert mine.answers(batch) == [
            *((f"p{n}", f"re: p{n}") for n in range(3)),
            ("odd", "re: a\u2028b"),
        ]
        errors = mine.read(batch.error_file_id)
        causes = [one["response"]["body"]["error"] for one in errors]
        assert [cause["code"] for cause in causes] == ["bad_request"] * 2
        assert "input.media_paths" in causes[1]["message"]
        with pytest.raises(openai.ConflictError):
            mine.batches.cancel(batch.id)
        wait_for(lambda: not list((tmp_path / "state/open").iterdir()))
        assert not (tmp_path / f"state/contents/{created.input_file_id}.jsonl").exists()
        job = tmp_path / "state/batches" / batch.id
        assert batchgen.status(job).records.ok == 4
        batchgen.export(job, tmp_path / "export.jsonl", format="openai", status="ok")
        assert (tmp_path / "export.jsonl").read_bytes() == mine.files.content(
            batch.output_file_id
        ).read()
        text = httpx.get(f"http://127.0.0.1:{port}/metrics", headers=mine.auth_headers).text
        assert 'batchgen_requests_total{model="m",outcome="completed",team="search"} 4' in text
        for file_id in (batch.output_file_id, batch.error_file_id):
            mine.files.delete(file_id)
        assert not job.exists() and b"re: p" not in stored_bytes(tmp_path / "state")


def test_the_manuals_client(tmp_path, monkeypatch, capsys):
    code = (ROOT / "docs/serve.md").read_text().partition("```python")[2].partition("```")[0]
    with serving(tmp_path) as port:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEYS["ads"])
        exec(code, {})
    assert "re: Name a river." in capsys.readouterr().out


def test_each_bad_line_is_named_and_no_engine_starts(tmp_path):
    good = line("good")
    requests = [
        good,
        b"{broken",
        b"",
        {key: value for key, value in good.items() if key != "custom_id"},
        good | {"custom_id": "a", "body": {"model": "m"}},
        good | {"custom_id": "b", "url": "/v1/embeddings"},
        line("c", model="other"),
        line("d", stream=True),
        good,
        b"[1]",
    ]
    with serving(tmp_path, engine=pytest.fail) as port:
        mine = client(port)
        batch = mine.until(mine.create(requests))
        assert [(one.line, one.code, one.param) for one in batch.errors.data] == [
            (2, "invalid_json_line", None),
            (4, "missing_required_parameter", "custom_id"),
            (5, "missing_required_parameter", "body.messages"),
            (6, "invalid_url", "url"),
            (7, "model_not_found", "body.model"),
            (8, "streaming_unsupported", "body.stream"),
            (9, "duplicate_custom_id", "custom_id"),
            (10, "invalid_json_line", None),
        ]
        assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
        assert mine.until(mine.create([])).errors.data[0].code == "empty_file"
        asked = {"input_file_id": "x", "endpoint": CHAT, "completion_window": "24h"}
        wrongs = [{"endpoint": "/v1/x"}, {"completion_window": "1h"}, {"metadata": {"a": 1}}]
        for wrong in [*wrongs, {"metadata": dict.fromkeys(map(str, range(17)), "")}]:
            with pytest.raises(openai.BadRequestError) as raised:
                mine.batches.create(**asked | wrong)
            assert raised.value.param == next(iter(wrong))


def test_teams_are_sealed(tmp_path):
    with serving(tmp_path, engine=(engines := Engines())) as port:
        mine, theirs = client(port), client(port, "ads")
        request = line("same", temperature=0, cache_salt="chosen")
        batch, other = (team.until(team.create([request])) for team in (mine, theirs))
        salts = [body["cache_salt"] for body in engines.bodies]
        assert len(salts) == len(set(salts) - {"chosen"}) == 2
        for reach in (theirs.files.retrieve, theirs.files.content, theirs.files.delete):
            for id_ in (
                batch.input_file_id,
                batch.output_file_id,
                f"..%2Fsearch%2F{batch.input_file_id}",
            ):
                with pytest.raises(openai.NotFoundError):
                    reach(id_)
        for reach in (theirs.batches.retrieve, theirs.batches.cancel):
            with pytest.raises(openai.NotFoundError):
                reach(batch.id)
        assert [one.id for one in theirs.batches.list()] == [other.id]
        borrowed = theirs.batches.create(
            input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"
        )
        assert theirs.until(borrowed).errors.data[0].param == "file_id"
        assert mine.files.content(batch.input_file_id).read() == as_file([request])
        with pytest.raises(openai.AuthenticationError):
            client(port, "wrong").models.list()
        url = f"http://127.0.0.1:{port}"
        assert [httpx.get(f"{url}/{path}").status_code for path in ("health", "metrics")] == [
            200,
            401,
        ]
        assert "search" not in httpx.get(f"{url}/metrics", headers=theirs.auth_headers).text
    assert not any(key.encode() in stored_bytes(tmp_path / "state") for key in KEYS.values())


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_finished_answers_are_read_while_it_runs_and_kept_at_its_end(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(routes, "WINDOW_S", 4 if ending == "expired" else 3600)
    with serving(tmp_path, engine=holding(lambda prompt: prompt[-1] == "7")) as port:
        mine = client(port)
        batch = mine.until(mine.create(lines(40)), lambda b: b.request_counts.completed == 36)
        assert len(mine.answers(batch)) == 36
        if ending == "cancelled":
            assert mine.batches.cancel(batch.id).cancelling_at
        batch = mine.until(batch)
        assert (batch.status, batch.request_counts.failed, len(mine.answers(batch))) == (
            ending,
            4,
            36,
        )
        assert [
            (one["custom_id"], one["error"]["code"]) for one in mine.read(batch.error_file_id)
        ] == [(f"p{n}", f"batch_{ending}") for n in (7, 17, 27, 37)]


def test_a_restart_finishes_what_was_acknowledged_and_a_second_service_is_refused(tmp_path):
    with serving(tmp_path, engine=holding(lambda prompt: prompt[-1] == "7")) as port:
        mine = client(port)
        batch = mine.until(mine.create(lines(40)), lambda b: b.request_counts.completed == 36)
        again = {"input_file_id": batch.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
        keyed = mine.batches.create(**again, extra_headers={"Idempotency-Key": "k"})
        mine.batches.cancel(keyed.id)
        with pytest.raises(OutputBusyError, match="Another service"), serving(tmp_path):
            pass
    with serving(tmp_path, engine=(engines := Engines())) as port:
        mine = client(port)
        assert mine.answers(mine.until(batch)) == [(f"p{n}", f"re: p{n}") for n in range(40)]
        assert sorted(engines.sent) == ["p17", "p27", "p37", "p7"]
        assert mine.batches.create(**again, extra_body={"idempotency_key": "k"}).id == keyed.id
        cancelled = mine.until(keyed)
        files = cancelled.output_file_id, cancelled.error_file_id
        assert len({one["custom_id"] for id_ in files for one in mine.read(id_)}) == 40
        with pytest.raises(openai.ConflictError):
            mine.batches.create(**again, metadata={"a": "b"}, extra_body={"idempotency_key": "k"})


def test_a_second_service_names_the_first_whatever_the_lease_says(tmp_path, monkeypatch):
    def refuse(output):
        raise OutputBusyError("These words may change.")

    with serving(tmp_path):
        monkeypatch.setattr(Lease, "acquire", refuse)
        with pytest.raises(OutputBusyError) as raised, serving(tmp_path):
            pass
    assert str(raised.value) == (
        f"Another service holds {tmp_path}/state (process {os.getpid()} on {socket.gethostname()})."
        "\nStop it, or choose another --state."
    )


def test_files_are_listed_in_pages_and_expire(tmp_path, monkeypatch):
    with serving(tmp_path) as port:
        mine = client(port)
        ids = [mine.files.create(file=(f"../{n}<", b"x"), purpose="batch").id for n in range(5)]
        assert [file.id for file in mine.files.list(limit=2)] == ids[::-1]
        page = mine.files.list(limit=2, order="asc", after=ids[2])
        assert ([file.filename for file in page.data], page.has_more) == (["../3<", "../4<"], False)
        assert not mine.files.list(purpose="batch_output").data
        url, fields = f"http://127.0.0.1:{port}/v1/files", {"purpose": "batch"}
        unnamed = httpx.post(
            url, data=fields, files={"file": (None, b"\xff")}, headers=mine.auth_headers
        )
        assert mine.files.content(unnamed.json()["id"]).read() == b"\xff"
        soon = {"anchor": "created_at", "seconds": 1}
        brief = mine.files.create(file=b"ephemeral", purpose="batch", expires_after=soon)
        batch = mine.until(mine.create(lines(2), output_expires_after=soon))
        wait_for(lambda: not list((tmp_path / "state/expiries").iterdir()))
        assert not any(
            text in stored_bytes(tmp_path / "state") for text in (b"ephemeral", b"re: p")
        )
        for id_ in (brief.id, batch.output_file_id):
            with pytest.raises(openai.NotFoundError):
                mine.files.retrieve(id_)
        with socket.create_connection(("127.0.0.1", port)) as raw:  # it sends no body at all
            head = f"Authorization: Bearer {KEYS['ads']}\r\nContent-Length: 6000000000\r\n\r\n"
            raw.sendall(f"POST /v1/files HTTP/1.1\r\nHost: x\r\n{head}".encode())
            assert b" 413 " in raw.recv(100)
        monkeypatch.setattr(uploads, "MAX_FILE_BYTES", 10)
        with pytest.raises(openai.APIStatusError, match="413"):
            mine.files.create(file=b"x" * 11, purpose="batch")


def test_a_limit_holds_for_each_batch_and_what_was_paid_for_is_delivered(tmp_path):
    file = model_file(tmp_path, limits={"max_tokens": 100}, engine={"max_concurrency": 1})
    with serving(tmp_path, file) as port:
        mine = client(port)
        for _ in range(2):
            batch = mine.until(mine.create(lines(200)))
            assert (batch.status, batch.errors.data[0].code) == ("failed", "limit_reached")
            assert 10 < len(mine.answers(batch)) == 200 - len(mine.read(batch.error_file_id)) < 30


def test_a_model_that_cannot_run_fails_its_batch_and_says_nothing_of_the_setup(tmp_path):
    def broken(config):
        raise Misconfigured("the operator's secret place")

    with serving(tmp_path, engine=broken) as port:
        batch = (mine := client(port)).until(mine.create(lines(2)))
        assert (batch.status, batch.request_counts.failed) == ("failed", 2)
        assert "secret" not in batch.to_json() + json.dumps(mine.read(batch.error_file_id))


def test_embeddings_and_completions(tmp_path):
    bodies = {"/v1/embeddings": {"input": ["a", "bb"]}, "/v1/completions": {"prompt": "a"}}
    with serving(tmp_path) as port:
        mine, found = client(port), []
        assert [model.id for model in mine.models.list()] == ["m"]
        for url, body in bodies.items():
            request = line("x") | {"url": url, "body": body | {"model": "m"}}
            found += mine.read(mine.until(mine.create([request], url)).output_file_id)
    vectors, completion = (one["response"]["body"] for one in found)
    assert [one["embedding"][0] for one in vectors["data"]] == [1, 2]
    assert completion["choices"][0]["text"] == "re: a"


def test_teams_share_an_engine_equally_and_a_small_batch_passes_a_large_one(tmp_path):
    gate = threading.Event()
    engines = Engines(lambda body: asyncio.sleep(0.005 if gate.is_set() else 0.2))
    with serving(
        tmp_path, model_file(tmp_path, engine={"max_concurrency": 8}), engine=engines
    ) as port:
        mine, theirs = client(port), client(port, "ads")
        for team, tag in zip((mine, mine, theirs), "abz", strict=True):
            team.create(lines(2000, tag))
        wait_for(lambda: {prompt[0] for prompt in engines.sent} == set("abz"))
        start = len(engines.sent)
        gate.set()
        assert mine.until(mine.create(lines(5, "s"))).status == "completed"
        wait_for(lambda: len(engines.sent) > start + 1500)
        firsts = [prompt[0] for prompt in engines.sent[start : start + 1500]]
        assert 600 < firsts.count("z") < 900 and firsts.count("a") > 3 * firsts.count("b") > 0
        assert "a1999" not in engines.sent[: engines.sent.index("s4")]


def test_models_that_do_not_fit_together_alternate(tmp_path, monkeypatch):
    monkeypatch.setattr(queueing, "TIME_SLICE_S", 0.5)
    files = model_file(tmp_path), model_file(tmp_path, "other")
    gpus_freed = threading.Event()

    async def reply(body):
        if prompt_of(body) == "q0":  # as on real GPUs, it waits for the other model to leave
            monkeypatch.setattr(queueing, "TIME_SLICE_S", 600)  # and keeps its turn meanwhile
            while not gpus_freed.is_set():
                await asyncio.sleep(0.01)
        elif "q0" not in engines.sent:
            try:
                await asyncio.sleep(600)
            finally:
                gpus_freed.set()

    engines = Engines(reply)
    with serving(tmp_path, *files, engine=engines, fit=False) as port:
        first = (mine := client(port)).create(lines(3))
        wait_for(lambda: len(engines.sent) == 3)
        second = mine.create(lines(1, "q", model="other"))
        assert [mine.until(batch).status for batch in (first, second)] == ["completed"] * 2
    assert engines.sent[3] == "q0" and len(engines.sent) == 7  # the first was stopped, and resumed


def test_the_client_verifies_a_webhook_which_is_tried_until_it_is_taken(tmp_path, monkeypatch):
    posts, secret = [], f"whsec_{base64.b64encode(b'a secret of the operator').decode()}"

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers)))
            self.send_response(200 if len(posts) > 1 else 503)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hook:
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{hook.server_port}/")
        file = model_file(tmp_path, notify={"url_env": "HOOK"})
        with pytest.raises(UsageError, match="BATCHGEN_WEBHOOK_SECRET"), serving(tmp_path, file):
            pass
        monkeypatch.setenv("BATCHGEN_WEBHOOK_SECRET", secret)
        with serving(tmp_path, file) as port:
            batch = (mine := client(port)).create([line("a", "private")], metadata={"a": "private"})
            wait_for(lambda: len(posts) == 2)
        hook.shutdown()
    assert "private" not in str(posts)
    event = mine.webhooks.unwrap(*posts[1], secret=secret)
    assert (event.type, event.data.id) == ("batch.completed", batch.id)


@pytest.mark.parametrize(
    ("sections", "said"),
    [
        ({"input": "a.jsonl"}, "has input.path"),
        ({"request": {"prompt": "x"}}, "has request.prompt"),
    ],
)
def test_a_model_file_is_not_a_job(tmp_path, sections, said):
    with pytest.raises(UsageError, match=said), serving(tmp_path, model_file(tmp_path, **sections)):
        pass


@pytest.mark.parametrize(
    "given", ["sk-no-team-secret", "a=same-secret,b=same-secret", "../a=secret", ","]
)
def test_bad_keys_are_refused_and_not_shown(monkeypatch, given):
    monkeypatch.setenv("BATCHGEN_API_KEYS", given)
    with pytest.raises(UsageError) as raised:
        Keys()
    assert "secret" not in raised.value.args[0]


def test_with_no_keys_one_is_made(monkeypatch):
    keys = Keys()
    assert keys.team_of(f"Bearer {keys.generated_key}") == "default"
    assert keys.team_of("Bearer ") is keys.team_of("Bearer None") is keys.team_of("") is None
