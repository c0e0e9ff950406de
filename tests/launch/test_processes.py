"""The manual's guarantees, for the real command on the runner without Ray."""

import asyncio
import os
import signal
import threading

import psutil
import pytest

import batchgen
from batchgen.state.output import Output
from tests.programs.support import program_job
from tests.support import dialects
from tests.support.allowance import (
    IN_FLIGHT,
    Allowance,
    client_of,
    replayed_journals,
    until_saved,
    while_running,
)
from tests.support.gate import gate
from tests.support.in_process import typed
from tests.support.jobs import (
    assert_each_once,
    assert_gone,
    cli,
    finish,
    job_file,
    prompts,
    rows_of,
    start_cli,
    wait_for,
)
from tests.support.server import WARM_UP, prompt_of

pytestmark = pytest.mark.slow

RECORDS = prompts(120)
ANSWERS = 20  # that a run gets before it is stopped


def terminate(driver, job):
    driver.terminate()
    return 143


def press_ctrl_c(driver, job):
    os.killpg(driver.pid, signal.SIGINT)
    return 130


def cancel(driver, job):
    assert "Cancelled" in typed("cancel", job)
    return 1


@pytest.mark.parametrize(
    ("kind", "stops"),
    [("openai", [terminate, press_ctrl_c, cancel]), ("sagemaker", [terminate])],
    ids=["openai", "sagemaker"],
)
def test_a_stop_repeats_only_the_requests_in_flight(tmp_path, server, monkeypatch, kind, stops):
    engine = client_of(server)
    if kind == "sagemaker":
        engine = dialects.engine_for(dialects.SageMaker(), server, monkeypatch)
        engine["max_concurrency"] = IN_FLIGHT
    job = job_file(tmp_path, RECORDS, engine=engine)
    allowance = Allowance(server)
    for stop in stops:
        allowance.grant(ANSWERS)
        driver = start_cli("submit", job, start_new_session=True)
        allowance.until_spent(driver)
        code = stop(driver, job)
        assert "Traceback" not in finish(driver, code).stderr
        summary = batchgen.status(job)
        assert (summary.state, summary.exit_code) == ("interrupted", code)
    allowance.grant()
    assert batchgen.submit(job).records.ok == len(RECORDS)
    assert_each_once(job, RECORDS)
    assert server.seen.total() == len(RECORDS) + IN_FLIGHT * len(stops)


def test_a_kill_repeats_nothing_that_the_journal_has(tmp_path, server, minio, bucket):
    output = {"path": f"{bucket}/out", "storage_options": minio}
    job = job_file(tmp_path, RECORDS, engine=client_of(server), output=output)
    allowance = Allowance(server)
    allowance.grant(ANSWERS)
    driver = start_cli("submit", job)
    allowance.until_spent(driver)
    until_saved(driver, job, ANSWERS)
    driver.kill()
    driver.wait()
    assert batchgen.status(job).state == "interrupted"

    allowance.grant()
    cli("submit", job)
    typed("submit", job)
    assert_each_once(job, RECORDS)
    assert server.seen.total() == len(RECORDS) + IN_FLIGHT


def test_of_two_submits_one_runs_and_a_frozen_one_gives_way(tmp_path, server):
    job = job_file(tmp_path, RECORDS, engine=client_of(server))
    allowance = Allowance(server)
    allowance.grant(ANSWERS)
    both = [start_cli("submit", job) for _ in range(2)]
    loser = wait_for(lambda: [driver for driver in both if driver.poll() is not None])[0]
    assert "Another run holds" in finish(loser, 4).stderr
    (frozen,) = set(both) - {loser}
    allowance.until_spent(frozen)
    frozen.send_signal(signal.SIGSTOP)
    allowance.grant()
    cli("submit", job)
    rows = rows_of(job)

    allowance.release()
    frozen.send_signal(signal.SIGCONT)
    assert "newer run" in finish(frozen, 4).stderr
    assert_each_once(job, RECORDS)
    assert rows_of(job) == rows
    assert batchgen.status(job).state == "succeeded"
    assert (tmp_path / "out/_SUCCESS").exists()


def test_a_limit_holds_through_kills(tmp_path, server):
    limit, tokens_of_an_answer, kills = 450, 5, 2
    limits = {"max_tokens": limit * tokens_of_an_answer}
    job = job_file(tmp_path, prompts(600), engine=client_of(server), limits=limits)
    allowance = Allowance(server)
    for kill in range(1, kills + 1):
        allowance.grant(100)
        driver = start_cli("submit", job)
        allowance.until_spent(driver)
        until_saved(driver, job, 100 * kill)
        driver.kill()
        driver.wait()
    allowance.grant()
    server.delay = 0.2  # so 5 s hold at most 100 answers
    assert "limits.max_tokens is 2,250" in cli("submit", job, code=1).stderr
    hidden = kills * (0.02 * limit + IN_FLIGHT)
    sent = server.seen.total()
    # A kill may also count too much, since a run stores an estimate of its next second.
    assert kills * (100 + IN_FLIGHT) < sent <= limit + hidden + 100 + IN_FLIGHT

    typed("submit", job, code=1)
    assert server.seen.total() == sent
    server.delay = 0
    typed("submit", job, "--set", "limits.max_tokens=1000000")
    assert_each_once(job, prompts(600))


PROGRAM = """
    def note_process(folder):
        with open(f"{folder}/pids", "a") as file:
            print(os.getpid(), file=file)

    async def main(record, model):
        print("began", record["id"], "with", os.environ["KEY"])
        first = await model.chat(record["prompt"])
        await model.run(note_process, os.path.dirname(__file__))
        return (await model.chat(f"then {first.text}")).text
"""


def test_a_programs_process_ends_with_the_command_and_the_log_has_its_prints(
    tmp_path, server, monkeypatch
):
    monkeypatch.setenv("KEY", "sk-hush-hush")
    job, pids = tmp_path / "job.yaml", tmp_path / "pids"
    program_job(tmp_path, PROGRAM, prompts(3), engine=client_of(server, api_key_env="KEY"))

    def hold_second_turns(body, tries):
        is_held = prompt_of(body).startswith("then") and tries == 1
        return asyncio.sleep(600) if is_held else None

    def saved_calls():
        journals = replayed_journals(Output.open(batchgen.load_job(job).output))
        return sum(len(calls) for journal, _ in journals for calls in journal.calls.values())

    server.script = hold_second_turns
    driver = start_cli("submit", job)
    while_running(driver, lambda: server.seen.total() == 6)
    while_running(driver, lambda: saved_calls() == 6, pause_s=0.5)
    noted = pids.read_text().split()
    processes = [psutil.Process(int(pid)) for pid in noted]
    for process in processes:
        process.suspend()  # as a busy one would, it misses the end of its connection
    driver.kill()
    driver.wait()
    assert_gone(processes)

    cli("submit", job)
    assert [row["text"] for row in rows_of(job)] == [f"re: then re: p{n}" for n in range(3)]
    assert [server.seen[f"p{n}"] for n in range(3)] == [1, 1, 1]
    assert pids.read_text().split() == noted
    assert "began p2 with ***" in typed("logs", job)


def test_a_server_that_hangs_ends_the_command_and_records_stay_pending(tmp_path, server):
    def hang_once_work_begins(body, tries):
        is_first_greeting = prompt_of(body) == WARM_UP and not server.seen
        return None if is_first_greeting else asyncio.sleep(600)

    server.script = hang_once_work_begins
    job = job_file(tmp_path, RECORDS, engine=client_of(server), retry={"stall_timeout_s": 2})
    assert "Traceback" not in cli("submit", job, code=1).stderr
    assert batchgen.status(job).state == "interrupted"
    server.script = lambda body, tries: None
    typed("submit", job)
    assert_each_once(job, RECORDS)


def test_while_the_store_hangs_work_goes_on_and_ctrl_c_still_ends_it(
    tmp_path, server, minio, bucket
):
    is_up, hung = threading.Event(), []

    def hang_unless_up(request):
        if not is_up.is_set():
            hung.append(request.path)
            is_up.wait()

    is_up.set()
    allowance = Allowance(server)
    with gate(minio["endpoint_url"], hang_unless_up) as url:
        output = {"path": f"{bucket}/out", "storage_options": minio | {"endpoint_url": url}}
        job = job_file(tmp_path, RECORDS, engine=client_of(server), output=output)
        driver = start_cli("submit", job)
        allowance.until_spent(driver)
        try:
            is_up.clear()
            while_running(driver, lambda: hung)
            allowance.release()
            while_running(driver, lambda: len(server.seen) > 2 * IN_FLIGHT)
            wait_for(lambda: driver.send_signal(signal.SIGINT) or driver.poll() is not None)
            finish(driver, 130)
        finally:
            is_up.set()
        typed("submit", job)
        assert_each_once(job, RECORDS)


def test_requests_in_flight_may_outnumber_the_files_that_a_process_begins_with(tmp_path, server):
    job = job_file(tmp_path, RECORDS, engine=client_of(server, max_concurrency=100))
    allowance = Allowance(server)
    driver = start_cli("submit", job, prefix=["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh"])
    allowance.until_spent(driver, in_flight=100)
    allowance.release()
    finish(driver)
    assert_each_once(job, RECORDS)
