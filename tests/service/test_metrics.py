"""The figures of `GET /metrics`, and the admin key."""

import asyncio
import json
import os
import shutil

import openai
import pytest

from batchgen import secrets
from batchgen.engines import InvalidRecord
from batchgen.errors import NoSpaceError, StorageError, UsageError
from batchgen.service import queueing, routes
from batchgen.service.keys import Keys
from batchgen.service.store import Store
from batchgen.service.totals import Totals
from batchgen.spec.job import OutputSpec
from batchgen.storage.disk import Disk
from tests.programs.support import Engines
from tests.service.support import (
    ADMIN_KEY,
    CHAT,
    KEYS,
    KEYS_TEXT,
    Scrape,
    client,
    holding,
    line,
    lines,
    model_file,
    serving,
)
from tests.support.jobs import wait_for
from tests.support.server import prompt_of

# An answer has 3 tokens of prompt and 2 of completion, so it costs 3 + 20.
PRICES = {"price_per_million_tokens": {"prompt": 1e6, "completion": 1e7}}
ANSWER_COST = 23
MIXED = [*lines(3), line("bad"), *lines(2, "held")]


def mixed_reply(body):
    if prompt_of(body) == "bad":
        raise InvalidRecord("It is refused.")
    return asyncio.sleep(600) if prompt_of(body).startswith("held") else None


def run_until_only_held_are_left(team):
    def are_left(batch):
        return (batch.request_counts.completed, batch.request_counts.failed) == (3, 1)

    return team.until(team.create(MIXED), are_left)


def until_closed(folder):
    wait_for(lambda: not list((folder / "state/open").iterdir()))


def outcomes(scrape):
    names = ("completed", "failed", "cancelled", "expired")
    return {name: count for name in names if (count := scrape("requests_total", outcome=name))}


def test_the_admin_sees_every_team_through_deletions_and_restarts(tmp_path):
    file = model_file(tmp_path, engine=PRICES)
    with serving(tmp_path, file) as port:
        assert Scrape(port)("requests_total", team="ads") == 0
        mine, theirs = client(port), client(port, "ads")
        batch = mine.until(mine.create(lines(5)))
        theirs.until(theirs.create(lines(2)))
        before = Scrape(port)
        for team, count in (("search", 5), ("ads", 2)):
            assert before("requests_total", team=team, outcome="completed") == count
            assert before("tokens_total", team=team, kind="input") == 3 * count
            assert before("tokens_total", team=team, kind="output") == 2 * count
            sizes = [one.bytes for one in client(port, team).files.list()]
            assert before("stored_bytes", team=team) == sum(sizes) > 0
        job = json.loads((tmp_path / f"state/batches/{batch.id}/summary.json").read_text())
        assert before("cost_total", team="search") == job["cost"] >= 5 * ANSWER_COST
        own = Scrape(port, "ads")
        assert {one.labels.get("team") for one in own.samples} == {"ads"}
        assert own.counters == [text for text in before.counters if '"ads"' in text]

        for one in list(mine.files.list()):
            mine.files.delete(one.id)
        assert Scrape(port)("stored_bytes", team="search") == 0
        soon = {"anchor": "created_at", "seconds": 1}
        mine.files.create(file=b"brief", purpose="batch", expires_after=soon)
        wait_for(lambda: Scrape(port)("stored_bytes", team="search") == 0)
        assert Scrape(port).counters == before.counters
    with serving(tmp_path, file) as port:
        after = Scrape(port)
    assert after.counters == before.counters
    assert after("stored_bytes") == before("stored_bytes", team="ads")


def test_the_admin_key_reaches_nothing_else(tmp_path):
    with serving(tmp_path) as port:
        mine, admin = client(port), client(port, ADMIN_KEY)
        batch = mine.until(mine.create(lines(1)))
        asked = {"input_file_id": batch.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
        for call in (
            admin.files.list,
            admin.batches.list,
            lambda: admin.files.retrieve(batch.output_file_id),
            lambda: admin.files.content(batch.output_file_id),
            lambda: admin.files.delete(batch.output_file_id),
            lambda: admin.files.create(file=b"x", purpose="batch"),
            lambda: admin.batches.retrieve(batch.id),
            lambda: admin.batches.cancel(batch.id),
            lambda: admin.batches.create(**asked),
        ):
            with pytest.raises(openai.PermissionDeniedError):
                call()


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("", "is empty"),
        (" \n", "is empty"),
        (f"{KEYS['ads']}\n", "same as a team's key"),
        ("key-of two words", "no spaces"),
    ],
)
def test_a_bad_admin_key_is_refused_and_not_shown(monkeypatch, key, said):
    monkeypatch.setenv("BATCHGEN_API_KEYS", KEYS_TEXT)
    monkeypatch.setenv("BATCHGEN_ADMIN_KEY", key)
    with pytest.raises(UsageError, match=f"BATCHGEN_ADMIN_KEY .*{said}") as raised:
        Keys()
    assert "key-of" not in str(raised.value)


def test_the_admin_key_is_neither_inherited_nor_logged(monkeypatch):
    assert not Keys().is_admin("Bearer ")
    monkeypatch.setenv("BATCHGEN_ADMIN_KEY", "only-in-this-test")
    keys = Keys()
    assert keys.is_admin("Bearer only-in-this-test")
    assert not keys.is_admin(f"Bearer {keys.generated_key}")
    assert "BATCHGEN_ADMIN_KEY" not in os.environ
    assert secrets.redact("with only-in-this-test") == "with ***"


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_request_that_was_stopped_has_not_failed(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(routes, "WINDOW_S", 4 if ending == "expired" else 3600)
    with serving(tmp_path, engine=Engines(mixed_reply)) as port:
        batch = run_until_only_held_are_left(mine := client(port))
        if ending == "cancelled":
            mine.batches.cancel(batch.id)
        counts = mine.until(batch).request_counts
        assert counts.to_dict() == {"total": 6, "completed": 3, "failed": 3, ending: 2}
        assert outcomes(Scrape(port)) == {"completed": 3, "failed": 1, ending: 2}


def test_a_kill_after_any_write_neither_loses_nor_doubles_a_batch(tmp_path, monkeypatch):
    """Each copy is the state as a kill would have left it."""
    state, copies = tmp_path / "state", []
    watched = tuple(f"{state}/{name}" for name in ("open/", "ended/", "totals"))

    def then_copy(operation):
        def copying(disk, url, *arguments):
            operation(disk, url, *arguments)
            if url.startswith(watched):
                copies.append(tmp_path / f"copy-{len(copies)}")
                shutil.copytree(state, copies[-1], ignore=shutil.ignore_patterns("tmp", "leases"))

        return copying

    file = model_file(tmp_path, engine=PRICES)
    with serving(tmp_path, file) as port, monkeypatch.context() as patch:
        mine = client(port)
        mine.until(mine.create(lines(2)))
        until_closed(tmp_path)
        patch.setattr(Disk, "put", then_copy(Disk.put))
        patch.setattr(Disk, "delete", then_copy(Disk.delete))
        mine.until(mine.create(lines(3)))
        until_closed(tmp_path)
        expected = Scrape(port)
    assert expected("requests_total") == 5
    # After the batch is finalizing, has ended, is counted and is closed.
    for copy in copies[-4:]:
        with serving(tmp_path, file, state=str(copy)) as port:
            wait_for(lambda copy=copy: not list((copy / "open").iterdir()))
            assert Scrape(port).counters == expected.counters
        (stored,) = Totals(Store(OutputSpec(path=str(copy)))).figures()
        assert stored.requests["completed"] == 5


def test_a_write_that_lands_and_then_fails_doubles_nothing(tmp_path, monkeypatch):
    failures, put = [StorageError("The reply was lost.")] * 2, Disk.put

    def unsure_put(disk, url, data):
        put(disk, url, data)
        if url.endswith("totals.json") and failures:
            raise failures.pop()

    with serving(tmp_path) as port:
        monkeypatch.setattr(Disk, "put", unsure_put)
        (mine := client(port)).until(mine.create(lines(3)))
        until_closed(tmp_path)
        assert (Scrape(port)("requests_total"), failures) == (3, [])
    with serving(tmp_path) as port:
        assert Scrape(port)("requests_total") == 3


def test_a_cost_is_whole_though_a_kill_left_the_summary_behind(tmp_path):
    file = model_file(tmp_path, engine=PRICES)
    with serving(tmp_path, file, engine=Engines(mixed_reply)) as port:
        batch = run_until_only_held_are_left(client(port))
    summary = tmp_path / f"state/batches/{batch.id}/summary.json"
    stored = json.loads(summary.read_text())
    summary.write_text(json.dumps(stored | {"cost": 0}))
    document = tmp_path / f"state/open/{batch.id}.json"
    document.write_text(json.dumps(json.loads(document.read_text()) | {"status": "cancelling"}))
    with serving(tmp_path, file) as port:
        client(port).until(batch)
        assert Scrape(port)("cost_total") == stored["cost"] >= 3 * ANSWER_COST


def test_an_earlier_releases_batches_are_counted_once(tmp_path, monkeypatch):
    file = model_file(tmp_path, engine=PRICES)
    with serving(tmp_path, file, engine=Engines(mixed_reply)) as port:
        mine, theirs = client(port), client(port, "ads")
        theirs.until(theirs.create(lines(2)))
        theirs.until(theirs.create([b"{"]))
        batch = run_until_only_held_are_left(mine)
        mine.until(mine.batches.cancel(batch.id))
        until_closed(tmp_path)
        expected = Scrape(port)
    (tmp_path / "state/totals.json").unlink()
    for path in (tmp_path / "state/ended").rglob("*.json"):
        document = json.loads(path.read_text())
        del document["cost"], document["counts"]["not_run"]
        path.write_text(json.dumps(document))
    shutil.copy(tmp_path / f"state/ended/search/{batch.id}.json", tmp_path / "state/open")
    (tmp_path / f"state/ended/ads/batch_{'0' * 28}.json").write_text("damaged")

    with serving(tmp_path, file) as port:
        until_closed(tmp_path)
        assert Scrape(port).counters == expected.counters
    read, urls = Disk.read, []
    monkeypatch.setattr(Disk, "read", lambda *words: urls.append(words[1]) or read(*words))
    with serving(tmp_path, file) as port:
        assert Scrape(port).counters == expected.counters
    assert not [url for url in urls if "/state/ended/" in url or "/state/files/" in url]


def test_totals_that_cannot_be_read_or_stored_do_not_stop_a_start(tmp_path, monkeypatch):
    def full(totals, document):
        raise NoSpaceError("The disk is full.")

    with serving(tmp_path) as port:
        (mine := client(port)).until(mine.create(lines(3)))
        until_closed(tmp_path)
    (tmp_path / "state/totals.json").write_text("{")
    monkeypatch.setattr(Totals, "_write", full)
    with serving(tmp_path) as port:
        assert Scrape(port)("requests_total") == 3


def test_the_depth_of_each_queue(tmp_path, monkeypatch):
    monkeypatch.setattr(queueing, "MAX_RUNNING", 1)
    with serving(tmp_path, engine=holding(lambda prompt: prompt == "p0")) as port:
        assert Scrape(port).engine_state == "unloaded"
        mine = client(port)
        first = mine.until(mine.create(lines(4)), lambda b: b.request_counts.completed == 3)
        second = mine.until(mine.create(lines(5, "q")), lambda b: b.status == "in_progress")
        assert (first.waiting_for, second.waiting_for["code"]) == (None, "queued")
        scrape = Scrape(port)
        assert scrape("queued_batches") == scrape("queued_batches", team="search", model="m") == 1
        assert scrape("queued_requests", team="search", model="m") == 6
        assert (scrape("queued_requests", team="ads"), scrape.engine_state) == (0, "running")
        mine.batches.cancel(first.id)
        mine.until(second)
        scrape = Scrape(port)
        assert (scrape("queued_requests"), scrape.engine_state) == (0, "idle")
