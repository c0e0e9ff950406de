"""Spending, counted at the server, and the limits on it."""

import asyncio
import shutil

import pytest

import batchgen
from batchgen.errors import BatchgenError, LimitError, UsageError
from batchgen.order import ordering
from batchgen.run.account import Account
from batchgen.state.output import Output
from batchgen.state.spending import Spending
from batchgen.state.tally import Tally
from tests.support.in_process import Echo, retry, submit
from tests.support.jobs import (
    assert_each_once,
    make_job,
    prompts,
)
from tests.support.planning import plan
from tests.support.server import WARM_UP, answer, error, prompt_of

pytestmark = pytest.mark.usefixtures("virtual_clock")

IN_FLIGHT, TOKENS = 4, 5  # the test server bills 3 and 2 for each answer
PRICES = {"prompt": 1e6, "completion": 2e6}  # so an answer costs 7


def served(server, **engine):
    return {"type": "openai", "base_url": server.url, "max_concurrency": IN_FLIGHT} | engine


def spent_tokens(summary):
    return summary.spent.prompt_tokens + summary.spent.completion_tokens


@pytest.mark.parametrize("limit", [{"max_tokens": 100 * TOKENS}, {"max_cost": 700}])
def test_a_job_stops_at_its_limit_and_goes_on_only_once_that_is_raised(tmp_path, server, limit):
    records, engine = prompts(600), served(server, price_per_million_tokens=PRICES)
    job = make_job(tmp_path, records, engine=engine, limits=limit)
    with pytest.raises(LimitError, match=f"limits.{next(iter(limit))} is [57]00") as raised:
        submit(job, None)
    assert raised.value.exit_code == 1
    assert 100 <= (answers := len(server.answered)) <= 100 + IN_FLIGHT
    summary = batchgen.status(job)
    assert (summary.state, spent_tokens(summary)) == ("interrupted", answers * TOKENS)
    assert summary.cost == pytest.approx(answers * 7)

    with pytest.raises(LimitError):
        submit(job, lambda config: pytest.fail("an engine was started"))
    summary = submit(make_job(tmp_path, engine=engine), None)
    assert_each_once(job, records)
    assert set(server.seen.values()) == {1}
    assert spent_tokens(summary) == len(server.answered) * TOKENS


def test_replicas_share_one_limit(tmp_path, server):
    server.delay, engine = 0.02, served(server, replicas=4)
    job = make_job(tmp_path, prompts(2000), engine=engine, limits={"max_tokens": 600 * TOKENS})
    with pytest.raises(LimitError):
        submit(job, None)
    reached_at, last_at = server.answered[599][0], server.answered[-1][0]
    assert len(server.answered) < 2 * 600 and last_at - reached_at < 5


def test_tries_and_rounds_that_were_replaced_are_counted(tmp_path, server):
    server.script = lambda body, tries: answer(body, "{}" if tries > 4 else "not JSON")
    request = {"json_schema": {"type": "object"}}
    job = make_job(tmp_path, prompts(20), engine=served(server), request=request)
    assert submit(job, None).spent.failed_records == 20
    summary = retry(job, None)
    assert (summary.records.ok, summary.tokens.prompt, server.seen.total()) == (20, 60, 100)
    assert spent_tokens(summary) == len(server.answered) * TOKENS
    assert summary.spent.estimated_tokens == 0


@pytest.mark.parametrize(("status", "limit"), [(500, 10), (400, 10), (400, 0)])
def test_failed_records_stop_a_job_and_leave_the_rest_pending(tmp_path, server, status, limit):
    server.script = lambda body, _: None if prompt_of(body) == WARM_UP else error(status, "no")
    sections = {"engine": served(server), "retry": {"max_attempts": 1}}
    job = make_job(tmp_path, prompts(500), limits={"max_failed_records": limit}, **sections)
    code = "server_error" if status == 500 else "bad_request"
    for _ in range(2):
        with pytest.raises(LimitError, match=rf"max_failed_records.*\n +\d+ {code}, such as: .*no"):
            submit(job, None)
    assert max(1, limit) <= server.seen.total() <= limit + 2 * IN_FLIGHT
    summary = batchgen.status(job)
    assert summary.errors[code] == summary.records.failed + summary.records.invalid >= max(1, limit)
    assert summary.error_examples[code].id.startswith("p") and summary.bottleneck is None


def test_a_job_that_needs_all_of_its_limit_finishes(tmp_path):
    job = make_job(tmp_path, prompts(50), limits={"max_tokens": 51 * TOKENS})
    assert submit(job).exit_code == submit(job).exit_code == 0


@pytest.mark.parametrize("fault", ["no usage", "timeout"])
def test_what_a_server_does_not_report_is_estimated(tmp_path, server, fault):
    def script(body, tries):
        if fault == "no usage":
            return answer(body) | {"usage": None}
        return None if prompt_of(body) == WARM_UP else asyncio.sleep(1)

    server.script, engine = script, served(server, request_timeout_s=0.2)
    job = make_job(tmp_path, prompts(500), engine=engine, limits={"max_tokens": 150})
    with pytest.raises(LimitError):
        submit(job, None)
    assert server.seen.total() < 30 and batchgen.status(job).spent.estimated_tokens > 100


def test_the_rows_of_a_job_that_recorded_no_spending_count(tmp_path):
    submit(make_job(tmp_path, prompts(100)))
    shutil.rmtree(tmp_path / "out/_state/runs")
    (tmp_path / "in/b.txt").write_text("one more")
    with pytest.raises(LimitError, match="is at 500"):
        submit(make_job(tmp_path, limits={"max_tokens": 400}))


@pytest.mark.parametrize(
    ("limits", "says"),
    [
        ({"max_cost": 5}, "needs engine.price_per_gpu_hour"),
        ({"max_tokens": -1}, "limits.max_tokens"),
        ({"max_token": 1}, "Did you mean `max_tokens`"),
    ],
)
def test_a_limit_that_could_not_hold_is_a_mistake(tmp_path, limits, says):
    with pytest.raises(UsageError, match=says):
        make_job(tmp_path, limits=limits)


def test_a_kill_hides_little_of_a_limit_however_early_it_comes(tmp_path, monkeypatch):
    monkeypatch.setattr(Account, "_write", lambda *_: None)  # as if each driver died first
    monkeypatch.setattr(ordering, "MIN_TASK_REQUESTS", 900)  # and before any part
    answered = []

    class Dying(Echo):
        async def send(self, request):
            if answered.count(self) == 100:
                raise BatchgenError("killed")
            answered.append(self)
            return await super().send(request)

    limits, engine = {"max_tokens": 250 * TOKENS}, {"max_concurrency": IN_FLIGHT}
    job = make_job(tmp_path, prompts(900), engine=engine, limits=limits)
    for cause in ("killed", "killed", "limits.max_tokens"):
        with pytest.raises(BatchgenError, match=cause):
            submit(job, Dying)
    assert abs(len(answered) - 250) <= 3 * (0.02 * 250 + IN_FLIGHT)


def test_a_run_that_was_replaced_adds_nothing_to_what_its_successor_counted(tmp_path):
    job = make_job(tmp_path, prompts(1))
    output, rows = Output.open(job.output), Tally(prompt_tokens=100)
    frozen = Account(job, output, 1, Tally(), 0)
    output.storage.put(f"{output.leases}/00000002.json", b"{}")
    successor = Account(job, output, 2, rows, 0)
    successor.close(successor.total)
    frozen.close(Spending(100))
    assert Account(job, output, 3, rows, 0).total.tokens == 100


def test_plan_gives_the_most_that_a_job_can_cost(tmp_path, server):
    engine = served(server, price_per_million_tokens={"prompt": 0, "completion": 1000})
    sections = {"engine": engine, "limits": {"max_cost": 1}}
    job = make_job(
        tmp_path, prompts(10), request={"params": {"max_tokens": 100, "n": 2}}, **sections
    )
    report = plan(job)
    assert report.most_cost == pytest.approx(2) and report.most_tokens > 2000
    assert any("over limits.max_cost" in warning for warning in report.warnings)
    unbounded = plan(make_job(tmp_path, **sections))
    assert "Nothing bounds the cost of 10 requests" in " ".join(unbounded.warnings)
