"""An engine's state, and what a batch that waits for it says."""

import asyncio
import threading
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from batchgen.engines import Engine, Misconfigured, SlowDown, TryAgain
from batchgen.errors import BatchgenError, NoSpaceError
from batchgen.results.summary import Records, ReplicaStatus, Summary, Timings
from batchgen.service import batch_driver, engine_states
from batchgen.service.engine_states import EngineStates, RunStopped
from batchgen.service.reserve import Reserve
from tests.service.support import Scrape, client, lines, serving
from tests.support.server import WARM_UP, answer, prompt_of

WARM = {"first_request_at": 1.0}


def summary_of(*replicas, restarts=0):
    now = datetime.now(UTC)
    return Summary(
        name="job",
        state="running",
        output="out",
        model="m",
        records=Records(total=9),
        timings=Timings(started_at=now, updated_at=now),
        replicas=[ReplicaStatus(str(n), **fields) for n, fields in enumerate(replicas)],
        engine_restarts=restarts,
    )


def states_after(summaries, is_server=False):
    """The summaries are a minute apart."""
    states, seen = EngineStates(lambda model: False), []
    with states.watching("m", is_server=is_server) as watch:
        for minute, summary in enumerate(summaries):
            states.see(watch, summary, 60 * minute)
            seen.append(states.state_of("m"))
    return seen


def test_a_model_may_load_for_long_but_a_server_must_answer():
    summaries = [summary_of({}), summary_of({}), summary_of(WARM | {"in_flight": 1})]
    assert states_after(summaries) == ["starting", "starting", "running"]
    assert states_after(summaries, is_server=True) == ["starting", "down", "running"]


def test_answers_from_before_a_death_do_not_hide_it():
    died = summary_of(WARM | {"records": 5}, restarts=1)
    back = summary_of(WARM | {"records": 6}, restarts=1)
    assert states_after([died, died, back, back]) == ["down", "down", "running", "running"]


def test_an_engine_runs_while_any_replica_does():
    assert states_after([summary_of(WARM, WARM | {"in_flight": 1}, restarts=1)]) == ["running"]


def test_a_server_that_is_busy_but_answers_is_not_down():
    busy = WARM | {"is_throttled": True}
    summaries = [summary_of(busy | {"records": count}) for count in (1, 2, 3, 3, 3)]
    assert states_after(summaries) == ["running"] * 4 + ["down"]


def test_a_server_is_back_once_it_holds_a_request_however_slow_the_answer():
    refusing = summary_of(WARM | {"is_throttled": True})
    holding = summary_of(WARM | {"is_throttled": True, "in_flight": 1})
    summaries = [refusing, refusing, holding, holding, holding, holding]
    assert states_after(summaries) == ["running", "down", "down"] + ["running"] * 3


@pytest.mark.parametrize(
    ("error", "state"),
    [(BatchgenError, "down"), (NoSpaceError, "unloaded"), (RunStopped, "unloaded")],
)
def test_only_an_engines_own_failure_outlasts_the_run(error, state):
    states = EngineStates(lambda model: False)
    with suppress(error), states.watching("m", is_server=False) as watch:
        states.see(watch, summary_of({}), 0)
        raise error
    assert (states.state_of("m"), states.state_of("other")) == (state, "unloaded")


def waits_for(code):
    return lambda batch: (batch.waiting_for or {}).get("code") == code


@pytest.mark.parametrize("outage", ["start", "errors", "refusals"])
def test_a_batch_says_that_its_engine_is_down_until_it_is_back(tmp_path, monkeypatch, outage):
    monkeypatch.setattr(batch_driver, "MAX_FAILED_RUNS", 100)
    monkeypatch.setattr(engine_states, "MAX_SILENCE_S", 1)
    monkeypatch.setattr(engine_states, "MAX_REFUSAL_S", 0.2)
    is_down, is_back, may_end = threading.Event(), threading.Event(), threading.Event()

    class Fragile(Engine):
        async def start(self):
            if outage == "start" and not is_back.is_set():
                raise Misconfigured("the operator's secret place")

        async def send(self, request):
            if prompt_of(request.body) != WARM_UP:
                is_down.set()
            if is_down.is_set() and not is_back.is_set():
                error = TryAgain if outage == "errors" else SlowDown
                raise error("the operator's secret place")
            while prompt_of(request.body) == "p0" and not may_end.is_set():
                await asyncio.sleep(0.02)
            return answer(request.body)

    with serving(tmp_path, engine=Fragile) as port:
        mine = client(port)
        batch = mine.until(mine.create(lines(8)), waits_for("engine_down"))
        assert (batch.status, batch.errors) == ("in_progress", None)
        assert "secret" not in batch.to_json()
        assert mine.batches.list().data[0].waiting_for == batch.waiting_for
        scrape = Scrape(port)
        assert (scrape.engine_state, scrape("queued_batches")) == ("down", 1)
        is_back.set()
        assert mine.until(batch, waits_for(None)).status == "in_progress"
        assert Scrape(port).engine_state == "running"
        may_end.set()
        assert mine.until(batch).request_counts.completed == 8


def test_a_batch_that_lacks_room_does_not_blame_the_engine(tmp_path, monkeypatch):
    def full(*arguments):
        raise NoSpaceError("The disk is full.")

    with serving(tmp_path) as port:
        with monkeypatch.context() as patch:
            patch.setattr(Reserve, "require_room_to_start", full)
            batch = (mine := client(port)).until(mine.create(lines(1)), waits_for("disk_full"))
            assert Scrape(port).engine_state == "unloaded"
        assert mine.until(batch).waiting_for is None
