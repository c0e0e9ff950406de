"""`status`, `wait` and `cancel` on a chain, whose real driver runs here without Ray."""

import asyncio
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import msgspec
import pytest
from click.testing import CliRunner

import batchgen
from batchgen.api import command_for
from batchgen.chain.stored import StoredChain
from batchgen.cli.main import main
from batchgen.launch.execute import execute
from batchgen.results import status
from batchgen.state import lease
from batchgen.state.output import Output
from tests.launch.conftest import webhook  # noqa: F401
from tests.support.chains import Script, step_file
from tests.support.in_process import Echo, LocalPool, retry, submit
from tests.support.jobs import prompts, wait_for, write_jsonl


class Session:
    """`before` holds what to do in the gap before a step, and `checks` during its checks."""

    def __init__(self, engine=None, before=(), checks=()):
        self.engine, self.before, self.checks = engine or Script(), dict(before), dict(checks)
        self._step = None

    def begin_step(self, job, later):
        self._step = job.name
        self.before.get(job.name, lambda: None)()

    def check(self, job, files, revision):
        self.checks.get(self._step, lambda: None)()
        return LocalPool(None).check(job, files, revision)

    def start(self, work):
        return LocalPool(Output.open(work.job.output), self.engine).start(work)


class Gap:
    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    def __call__(self):
        self.reached.set()
        assert self.over.wait(60)


@pytest.fixture
def files(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", prompts(3))
    return [
        step_file(tmp_path, "write", "in", "{{ prompt }}"),
        step_file(tmp_path, "judge", "write", "J {{ text }}"),
        step_file(tmp_path, "polish", "judge", "P {{ text }}"),
    ]


def run(files, session=None, **overrides):
    command = command_for("submit", files, None, overrides)
    return execute(command, session or Session(), lambda summary: None, None)


@contextmanager
def paused(files, moment="before", step="judge"):
    session = Session(**{moment: {step: (gap := Gap())}})
    with ThreadPoolExecutor() as threads:
        chain = threads.submit(run, files, session)
        try:
            assert gap.reached.wait(60)
            yield threads, chain, gap, session
        finally:
            gap.over.set()


def typed(*words, code=0):
    done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.stdout


def states(files):
    shown = json.loads(typed("status", *files, "--json"))
    return shown["state"], [step["state"] for step in shown["steps"]]


def refuse():
    raise batchgen.UsageError("There is no such model.")


def test_between_steps_it_is_running_and_busy_and_wait_lasts(files, monkeypatch):
    pauses, sleep = [], time.sleep
    monkeypatch.setattr(lease, "HEARTBEAT_S", 0.05)
    with paused(files) as (threads, chain, gap, _):
        assert states(files) == ("running", ["succeeded", "not_begun", "not_begun"])
        assert "polish: not begun\nThe chain: running\n" in typed("status", *files)
        second = run(files)
        assert second.exit_code == 4 and second.result is None
        assert run([files[0], step_file(files[0].parent, "x", "write", "X")]).exit_code == 0
        monkeypatch.setattr(time, "sleep", lambda seconds: pauses.append(sleep(seconds)))
        waiting = threads.submit(batchgen.wait, [file.with_suffix("") for file in files])
        wait_for(lambda: pauses.count(None) > 20 or waiting.done())
        assert not waiting.done()
        gap.over.set()
        summary = waiting.result()
    assert (summary.name, summary.exit_code) == ("polish", 0)
    assert [step.records.ok for step in summary.steps] == [3, 3, 3]
    waited, submitted = json.loads(typed("wait", *files, "--json")), chain.result().result
    assert waited.pop("steps")[1:] == submitted.pop("steps")[1:] and waited == submitted
    assert typed("cancel", *files) == "It is not running.\n"


@pytest.mark.parametrize("moment", ["before", "checks"])
def test_a_cancel_in_a_gap_sends_nothing_more(files, tmp_path, moment):
    with paused(files, moment) as (threads, chain, gap, session):
        cancelling = threads.submit(batchgen.cancel, files)
        wait_for(lambda: list(tmp_path.glob("write/_state/chains/*/*.cancel")))
        gap.over.set()
        assert cancelling.result() and chain.result().exit_code == 1
    assert session.engine.take() == ["p0", "p1", "p2"]
    assert "The chain was cancelled" in typed("wait", *files, code=1)
    assert run(files).exit_code == batchgen.wait(files).exit_code == 0


def test_a_cancel_stops_the_running_step(files, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_S", 0.05)
    sent = threading.Event()

    class Stuck(Echo):
        async def send(self, request):
            if "p0" in str(request.body):
                sent.set()
                await asyncio.sleep(60)
            return await super().send(request)

    with ThreadPoolExecutor() as threads:
        chain = threads.submit(run, files, Session(Stuck))
        assert sent.wait(60)
        assert states(files) == ("running", ["running", "not_begun", "not_begun"])
        assert "Submit the chain again" in typed("cancel", *files)
        assert states(files) == ("interrupted", ["interrupted", "not_begun", "not_begun"])
    assert chain.result().exit_code == 1


def test_a_step_that_is_refused_gives_its_code_until_it_is_run(files, tmp_path):
    assert run(files, Session(checks={"write": refuse})).exit_code == 2
    assert not (tmp_path / "write").exists()
    for command in ("status", "wait", "cancel"):
        typed(command, *files, code=2)

    assert run(files, Session(checks={"judge": refuse})).exit_code == 2
    assert "judge: There is no such model." in typed("wait", *files, code=2)
    with pytest.raises(batchgen.UsageError, match="no such model"):
        batchgen.wait(files)
    # Another machine mounts the folders elsewhere.
    shutil.copytree(tmp_path / "write", tmp_path / "mount/write")
    typed("wait", *(tmp_path / "mount" / file.stem for file in files), code=2)

    submit(batchgen.load_job(files[1]))
    assert "has not run polish" in typed("wait", *files, code=1)
    submit(batchgen.load_job(files[2]))
    typed("wait", *files)


def test_a_machine_that_vanished_between_steps_is_not_hidden_by_earlier_results(
    files, tmp_path, monkeypatch
):
    assert run(files).exit_code == 0
    write_jsonl(tmp_path / "in/b.jsonl", prompts(1, "late"))
    with monkeypatch.context() as silenced:
        silenced.setattr("batchgen.chain.driver._ChainLease.end", lambda *_: None)
        run(files, Session(before={"judge": refuse}))
    home = StoredChain([Output.open(batchgen.load_job(file).output) for file in files]).home
    gone = replace(lease.latest_holder(home), released=False, pid_space="elsewhere")
    home.storage.put(f"{home.leases}/{gone.number:08}.json", msgspec.json.encode(gone))
    assert states(files) == ("running", ["succeeded"] * 3)
    monkeypatch.setattr(status, "PRESUMED_DEAD_S", 0.3)
    assert "has not run judge" in typed("wait", *files, code=1)


@pytest.mark.parametrize(("where", "code"), [(None, 3), ("status != 'ok'", 0)])
@pytest.mark.parametrize("is_one_by_one", [False, True])
def test_failed_records_end_it_unless_a_later_step_takes_them_up(
    files, tmp_path, where, code, is_one_by_one
):
    files = [files[0], step_file(tmp_path, "judge", "write", "J {{ id }}", where=where)]
    (engine := Script()).failing.add("p1")
    strict = {"output.max_failed_fraction": 0}
    if is_one_by_one:
        for file in files:
            submit(batchgen.load_job(file, strict), engine)
    else:
        assert run(files, Session(engine), **strict).exit_code == code
    shown = typed("wait", *files, code=code)
    assert ("after write were not run" in shown) == (code == 3 and not is_one_by_one)
    if code and not is_one_by_one:
        retry(batchgen.load_job(files[0], strict))
        assert "has not run judge" in typed("wait", *files, code=1)


def test_an_end_between_steps_keeps_the_summaries_and_tells_the_webhook(
    files,
    webhook,  # noqa: F811
    monkeypatch,
):
    monkeypatch.setenv("HOOK", webhook.url)
    outcome = run(files, Session(before={"judge": refuse}), **{"notify.url_env": "HOOK"})
    assert [step["name"] for step in outcome.result["steps"]] == ["write"]
    told = [(post["name"], post["exit_code"]) for post in webhook.posts]
    assert told == [("write", 0), ("judge", 2)]
