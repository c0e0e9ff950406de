"""`hf://datasets/`, against a local stand-in for the hub."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from batchgen.errors import UsageError
from batchgen.sources.files import list_input
from tests.sources.test_formats import as_jsonl, as_parquet
from tests.support.in_process import submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of

FIRST, SECOND = "a" * 40, "b" * 40
COMMITS = {
    FIRST: {"data/train.parquet": as_parquet(prompts(7)), "README.md": b"About"},
    SECOND: {"data/train.jsonl": as_jsonl(prompts(2, "new"))},
}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        if self.server.trouble and self.path not in self.server.troubled:
            self.server.troubled.add(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return self.send(self.server.trouble, b"{}")
        route = (
            r"/(?:api/)?datasets/acme/tickets(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?"
        )
        if not (found := re.fullmatch(route, urlsplit(self.path).path)):
            return self.send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        action, revision, path = found[1], found[2] or "main", unquote(found[3] or "")
        if (
            files := COMMITS.get(commit := self.server.main if revision == "main" else revision)
        ) is None:
            return self.send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            if not (span := re.findall(r"\d+", self.headers.get("Range", ""))):
                return self.send(200, files[path])
            return self.send(206, files[path][int(span[0]) : int(span[1]) + 1])
        if action == "tree":
            names = [name for name in files if name.startswith(f"{path}/".lstrip("/"))]
            if not names:
                return self.send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        elif action == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            names = [name for name in form["paths"] if name in files]
        else:
            return self.send(200, json.dumps({"id": "acme/tickets", "sha": commit}).encode())
        infos = [
            {
                "type": "file",
                "path": n,
                "size": len(files[n]),
                "oid": hashlib.sha1(files[n]).hexdigest(),
            }
            for n in names
        ]
        return self.send(200, json.dumps(infos).encode())

    do_GET = do_POST = answer

    def send(self, status, data, headers=None):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(data)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.main, server.trouble, server.troubled = FIRST, None, set()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}"}
        monkeypatch.setattr(constants, "ENDPOINT", options["endpoint"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        server.job = lambda path: make_job(
            tmp_path, input={"path": f"hf://datasets/{path}", "storage_options": options}
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "path", ["acme/tickets", "acme/tickets@main/data/", "acme/tickets/data/train.*"]
)
def test_a_job_stays_at_its_commit_until_it_is_told_to_follow(hub, path):
    submit(job := hub.job(path))
    assert {row["source"] for row in rows_of(job)} == {
        f"hf://datasets/acme/tickets@{FIRST}/data/train.parquet"
    }
    hub.main = SECOND
    assert FIRST in list_input(job.input, job.output)[0].url  # as `plan` does
    submit(job)
    assert_each_once(job, prompts(7))
    submit(job, sync_input=True)
    submit(job)
    assert_each_once(job, prompts(2, "new"))


@pytest.mark.parametrize("status", [429, 503, 520])
def test_each_request_outlasts_a_busy_hub(hub, monkeypatch, status):
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    hub.trouble = status
    submit(job := hub.job("acme/tickets/data"))
    assert_each_once(job, prompts(7))


@pytest.mark.parametrize(
    ("path", "says"),
    [
        ("acme/other", "is not on the hub"),
        ("acme/tickets@v9", "no such revision"),
        ("acme/tickets/test", "No input files"),
        ("tickets", "OWNER/NAME"),
    ],
)
def test_a_wrong_address_is_a_mistake(hub, path, says):
    with pytest.raises(UsageError, match=says):
        submit(hub.job(path))
