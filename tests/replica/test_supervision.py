"""Errors that are a record's, errors that are the engine's, and telling the two apart."""

import asyncio
import gzip
import sys
import threading
import time
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.engines import Engine, EngineDied
from batchgen.errors import BatchgenError, StorageError, UsageError
from batchgen.state import tables
from batchgen.state.output import Output
from batchgen.storage.disk import Disk
from tests.support import server as server_program
from tests.support.in_process import submit
from tests.support.jobs import assert_each_once, free_port, make_job, prompts, rows_of
from tests.support.server import answer, error, prompt_of

pytestmark = pytest.mark.usefixtures("virtual_clock")


def fragile(is_fatal, hangs=False):
    """An engine that dies, or hangs, when `is_fatal(prompt, in_flight)`."""

    class Fragile(Engine):
        in_flight = steps = 0
        dead = False

        async def send(self, request):
            self.in_flight += 1
            self.dead |= is_fatal(prompt_of(request.body), self.in_flight)
            await asyncio.sleep(0.002)
            if self.dead:
                await asyncio.sleep(3600 * hangs)
                raise EngineDied("CUDA error: illegal memory access")
            self.in_flight -= 1
            self.steps += 1
            return answer(request.body)

        def progress(self):
            return self.steps

    return Fragile


def outcomes(job):
    return Counter((row["status"], row["error_code"], row["attempts"]) for row in rows_of(job))


def served(tmp_path, server, records, engine=None, **sections):
    engine = {"type": "openai", "base_url": server.url} | (engine or {})
    return make_job(tmp_path, records, engine=engine, **sections)


@pytest.mark.parametrize("killers", [{"p500"}, {"p200"}, {"p7", "p8", "p999"}])
def test_killers_are_quarantined_and_no_neighbour_is_charged(tmp_path, killers):
    job = make_job(tmp_path, prompts(1000))
    summary = submit(job, fragile(lambda prompt, _: prompt in killers))
    assert outcomes(job) == {
        ("ok", None, 1): 1000 - len(killers),
        ("failed", "engine_crash", 2): len(killers),
    }
    assert {row["id"] for row in rows_of(job) if row["status"] == "failed"} == killers
    assert 2 <= summary.engine_restarts <= 10 * len(killers)
    assert "illegal memory access" in summary.error_examples["engine_crash"].message


def test_a_record_that_hangs_the_engine_is_found_too(tmp_path):
    job = make_job(tmp_path, prompts(8), retry={"stall_timeout_s": 2})
    submit(job, fragile(lambda prompt, _: prompt == "p5", hangs=True))
    assert outcomes(job) == {("ok", None, 1): 7, ("failed", "engine_crash", 2): 1}


@pytest.mark.parametrize("too_many", [64, 20])
def test_an_engine_that_dies_under_load_gets_less_of_it(tmp_path, too_many):
    job = make_job(tmp_path, prompts(2000))
    summary = submit(job, fragile(lambda _, in_flight: in_flight >= too_many))
    assert outcomes(job) == {("ok", None, 1): 2000}
    assert 1 <= summary.engine_restarts <= 4


def test_one_death_alone_convicts_nobody(tmp_path):
    deaths = [True]
    job = make_job(tmp_path, prompts(1))
    submit(job, fragile(lambda prompt, _: prompt == "p0" and bool(deaths) and deaths.pop()))
    assert outcomes(job) == {("ok", None, 1): 1}


@pytest.mark.parametrize("spares", ["Hi", None])
def test_an_engine_that_always_dies_ends_the_job_with_its_own_error(tmp_path, spares):
    job = make_job(tmp_path, prompts(500))
    with pytest.raises(BatchgenError, match="illegal memory access"):
        submit(job, fragile(lambda prompt, _: prompt != spares))
    assert batchgen.status(job).records.pending == 500


def test_one_long_generation_is_no_stall(tmp_path, server):
    class Slow(Engine):
        async def send(self, request):
            await asyncio.sleep(10 * (prompt_of(request.body) == "p0"))
            return answer(request.body)

        def progress(self):
            return int(1000 * time.monotonic())

    server.script = lambda body, _: asyncio.sleep(10 * (prompt_of(body) == "p0"))
    for output, engine in (("tokens-seen", Slow), ("tokens-unseen", None)):
        job = served(tmp_path, server, prompts(1), retry={"stall_timeout_s": 2}, output=output)
        assert submit(job, engine).engine_restarts == 0
        assert outcomes(job) == {("ok", None, 1): 1}


def test_one_slow_answer_in_a_hundred_leaves_the_engine_full(tmp_path):
    answered = []

    class Straggling(Engine):
        async def send(self, request):
            prompt = prompt_of(request.body)
            # These end only once every other record has: a task that waited for its own would hang.
            while prompt.endswith("00") and len(answered) < 1981:
                await asyncio.sleep(0.01)
            answered.append(prompt)
            return answer(request.body)

    job = make_job(tmp_path, prompts(2000))
    submit(job, Straggling)
    assert all(prompt.endswith("00") for prompt in answered[-19:])


def test_passing_errors_are_retried_up_to_max_attempts(tmp_path, server):
    failures = {"p1": 2, "p2": 9}
    server.script = lambda body, n: (
        error(500, "oops") if n and n <= failures.get(prompt_of(body), 0) else None
    )
    job = served(tmp_path, server, prompts(4))
    submit(job, None)
    assert [(r["status"], r["attempts"]) for r in rows_of(job)] == [
        ("ok", 1),
        ("ok", 3),
        ("failed", 3),
        ("ok", 1),
    ]
    assert (rows_of(job)[2]["error_code"], server.seen["p2"]) == ("server_error", 3)


def test_retry_after_is_honoured_and_holds_up_nobody_else(tmp_path, server):
    times = []

    def script(body, tries):
        if prompt_of(body) == "p10":
            times.append(time.time())
            return error(429, "later", **{"Retry-After": "1"}) if tries == 1 else None
        return None

    server.script = script
    job = served(tmp_path, server, prompts(100))
    submit(job, None)
    assert times[1] - times[0] >= 1
    assert server.answered[-1][1] == "p10"
    assert outcomes(job) == {("ok", None, 1): 100}


def test_a_request_that_never_returns_times_out_alone(tmp_path, server):
    server.script = lambda body, _: asyncio.sleep(9 * (prompt_of(body) == "p1"))
    job = served(
        tmp_path, server, prompts(3), {"request_timeout_s": 0.5}, retry={"max_attempts": 2}
    )
    submit(job, None)
    assert outcomes(job) == {("ok", None, 1): 2, ("failed", "timeout", 2): 1}


@pytest.mark.parametrize("status", [401, 404, 400, 500, 503])
@pytest.mark.parametrize("after", [0, 100])
def test_trouble_that_is_not_a_records_leaves_records_pending(tmp_path, server, status, after):
    server.script = lambda *_: error(status, "the cause") if len(server.answered) >= after else None
    job = served(tmp_path, server, prompts(300), retry={"stall_timeout_s": 2})
    with pytest.raises(BatchgenError, match="the cause") as raised:
        submit(job, None)
    assert raised.value.exit_code == 1
    server.script = lambda *_: None
    submit(job, None)
    assert outcomes(job) == {("ok", None, 1): 300}


def test_a_server_that_goes_away_is_waited_for(tmp_path, server):
    def outage():
        server.stop()
        time.sleep(10)
        server.start()

    def script(body, tries):
        if (prompt_of(body), tries) == ("p100", 1):
            threading.Thread(target=outage).start()

    server.script, server.delay = script, 0.02
    job = served(tmp_path, server, prompts(400))
    assert submit(job, None).engine_restarts == 1
    assert outcomes(job) == {("ok", None, 1): 400}


def test_a_passing_404_is_retried(tmp_path, server):
    server.script = lambda body, tries: error(404, "rolling deploy") if tries == 1 else None
    job = served(tmp_path, server, prompts(3))
    submit(job, None)
    assert outcomes(job) == {("ok", None, 2): 3}


def test_a_rate_limit_on_the_probe_is_no_death(tmp_path, server):
    refusals = []

    def script(body, tries):
        if tries == 1:
            refusals.extend([429] * 6)
            return error(500, "oops")
        return error(refusals.pop(), "later") if refusals else None

    server.script = script
    assert submit(served(tmp_path, server, prompts(1)), None).engine_restarts == 0


def test_records_of_a_kind_that_the_engine_lacks_do_not_block_the_job(tmp_path, server):
    server.script = lambda body, _: error(404, "no such route") if "input" in body else None
    job = served(tmp_path, server, [{"url": "/v1/embeddings", "body": {"input": "x"}}])
    submit(job, None)
    assert outcomes(job) == {("invalid", "bad_request", 3): 1}


def test_a_key_in_the_address_stays_out_of_errors(tmp_path):
    engine = {"type": "openai", "base_url": f"http://127.0.0.1:{free_port()}/v1?api-key=in-the-url"}
    with pytest.raises(BatchgenError, match=r"has not answered.*127\.0\.0\.1") as raised:
        submit(make_job(tmp_path, prompts(1), engine=engine), None)
    assert "in-the-url" not in str(raised.value) + batchgen.status(tmp_path / "out").to_json()


def test_a_bad_parameter_in_the_job_spoils_no_record(tmp_path, server):
    server.script = lambda body, _: error(400, "top_k is too high") if "top_k" in body else None
    job = served(tmp_path, server, prompts(5), request={"params": {"top_k": 7}})
    with pytest.raises(UsageError, match="top_k is too high"):
        submit(job, None)
    assert rows_of(job) == []


def readable(data):
    """Unpacks anything that batchgen stores."""
    if data.startswith(b"PAR1"):
        file = pq.ParquetFile(pa.BufferReader(data))
        return f"{file.read().to_pylist()} {file.metadata.metadata}"
    if data.startswith(b"ARROW1"):
        return str(tables.from_bytes(data).to_pylist())
    return (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode()


def test_a_key_is_sent_and_never_stored(tmp_path, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    server.script = lambda body, _: (
        error(400, "bad, sk-very-secret") if prompt_of(body) == "p1" else None
    )
    job, written = served(tmp_path, server, prompts(2), {"api_key_env": "MY_KEY"}), []

    class Noting(Disk):
        def _staged(self, url, data):
            written.append(readable(data))
            return super()._staged(url, data)

    submit(job, None, Output(job.output.path, Noting()))
    assert server.headers["Authorization"] == "Bearer sk-very-secret"
    assert rows_of(job)[1]["error_message"] == "bad, ***"
    assert sum("bad, ***" in text for text in written) >= 3  # the part, the tallies and the summary
    assert not any("very-secret" in text for text in written)


def test_a_full_disk_stops_the_job_and_the_journal_spares_the_work(tmp_path, server):
    class Full(Disk):
        def create(self, url, data):
            if "/results/" in url:
                raise StorageError("No space left on device")
            return super().create(url, data)

    job = served(tmp_path, server, prompts(10))
    with pytest.raises(BatchgenError, match="No space left"):
        submit(job, None, Output(job.output.path, Full()))
    submit(job, None)
    assert_each_once(job, prompts(10))
    assert set(server.seen.values()) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("poison", ["KILL", "HANG"])
def test_a_commands_server_is_supervised_too(tmp_path, poison):
    command = [sys.executable, server_program.__file__, "--port", "{port}"]
    engine = {"type": "openai", "command": command}
    job = make_job(
        tmp_path, [*prompts(3), {"prompt": poison}], engine=engine, retry={"stall_timeout_s": 1}
    )
    submit(job, None)
    assert outcomes(job) == {("ok", None, 1): 3, ("failed", "engine_crash", 2): 1}
