"""Whole jobs with programs, in their real processes."""

import asyncio
import itertools
import json

import pytest

import batchgen
from batchgen import signals
from batchgen.engines import EngineDied, InvalidRecord, TryAgain
from batchgen.errors import Misconfigured, UsageError
from batchgen.replica import program_processes, publisher
from batchgen.replica.programs import records_to_begin
from batchgen.state.output import Output
from tests.programs.support import Engines, program_job
from tests.support.chains import step
from tests.support.faults import Memory
from tests.support.in_process import retry, submit, typed
from tests.support.jobs import cli, prompts, rows_of
from tests.support.server import answer, prompt_of

TWO_TURNS = """
    def tool(name, folder):
        with open(f"{folder}/ran", "a") as file:
            print(name, file=file)
        return (name, len(name))

    async def main(record, model):
        first = await model.chat(record["prompt"], max_tokens=7)
        name, size = await model.run(tool, first.text, os.path.dirname(__file__))
        turns = [{"role": "user", "content": record["prompt"]}, first.message]
        second = await model.chat([*turns, {"role": "user", "content": f"then {name}"}])
        print("finished", record["id"])
        return {"said": second.text, "size": size}
"""


def test_a_row_has_what_was_returned_and_the_last_conversation(tmp_path, capfd):
    job = program_job(tmp_path, TWO_TURNS, prompts(40), params={"max_tokens": 50, "top_p": 0.5})
    assert submit(job, engines := Engines()).records.ok == 40
    row = rows_of(job)[3]
    assert json.loads(row["text"]) == {"said": "re: then re: p3", "size": 6}
    assert (row["prompt_tokens"], row["completion_tokens"], row["finish_reason"]) == (6, 4, "stop")
    contents = ["p3", "re: p3", "then re: p3", "re: then re: p3"]
    turns = [
        {"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, contents, strict=True)
    ]
    assert json.loads(row["response"]) == {"calls": 2, "messages": turns}
    assert {(body["max_tokens"], body["top_p"]) for body in engines.bodies} == {(7, 0.5), (50, 0.5)}
    assert capfd.readouterr().err.count("finished p") == 40

    with pytest.raises(batchgen.UsageError, match="made 2 requests"):
        batchgen.export(job, tmp_path / "chats.jsonl", format="chat", where="id == 'p3'")
    batchgen.export(job, tmp_path / "rows.jsonl", where="answer.size == 6")
    assert json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[3])["size"] == 6
    submit(later := step(tmp_path, "later", "out", "{{ answer.said }}!"))
    assert "re: re: then re: p3!" in {row["text"] for row in rows_of(later)}


def test_a_resume_repeats_no_request_and_no_function(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "JOURNAL_INTERVAL_S", 0.01)
    job = program_job(tmp_path, TWO_TURNS, prompts(10))

    async def stop_at_the_second_turns(body):
        if len(body["messages"]) > 1:
            while len(before.bodies) < 20:
                await asyncio.sleep(0.01)
            raise LimitReached("stop")

    class LimitReached(batchgen.BatchgenError):
        pass

    with pytest.raises(batchgen.BatchgenError, match="stop"):
        submit(job, before := Engines(stop_at_the_second_turns))
    assert submit(job, after := Engines()).records.ok == 10
    assert sorted(after.sent) == [f"then re: p{n}" for n in range(10)]
    assert len((tmp_path / "ran").read_text().splitlines()) == 10
    assert {row["completion_tokens"] for row in rows_of(job)} == {4}


def test_equal_requests_are_separate_draws_and_the_journal_holds_no_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "JOURNAL_INTERVAL_S", 0.001)
    source = """
    async def main(record, model):
        replies = await asyncio.gather(*(model.chat("long prompt") for _ in range(3)))
        await asyncio.sleep(0.2)
        return sorted(reply.text for reply in replies)
    """
    written, numbers = [], itertools.count()

    class Noting(Memory):
        def put(self, url, data):
            written.extend([data] * ("/journal/" in url))
            return super().put(url, data)

    job = program_job(tmp_path, source, prompts(2), params={"seed": 5})
    engines = Engines(lambda body: answer(body, f"draw {next(numbers)}"))
    submit(job, engines, Output(job.output.path, Noting()))
    assert sorted(body["seed"] for body in engines.bodies) == [5, 5, 6, 6, 7, 7]
    assert all(f"draw {n}".encode() in b"".join(written) for n in range(6))
    assert b"long prompt" not in b"".join(written)


MISBEHAVING = """
    def stuck():
        time.sleep(3600)

    async def main(record, model):
        what = record["prompt"]
        reply = await model.chat(what)
        if what == "raises": raise KeyError("no such thing")
        if what == "exits": raise SystemExit(3)
        if what == "blocks": time.sleep(3600)
        if what == "spins": [0 for _ in iter(int, 1) if _]
        if what == "sleeps": await asyncio.sleep(3600)
        if what == "its tool blocks": await model.run(stuck)
        if what == "ends": os._exit(7)
        if what == "crashes": __import__("ctypes").string_at(0)
        if what == "freezes": __import__("re").match("(a+)+$", "a" * 99 + "!")
        if what == "is killed": os.kill(os.getpid(), 9)
        if what == "no JSON": return {1, 2}
        while what == "never ends": await model.chat(what)
        return (await model.chat(f"again {what}")).text
"""
FAULTS = {
    "raises": ("program_error", 8, "KeyError: 'no such thing'"),
    "exits": ("program_error", 9, "SystemExit"),
    "blocks": ("timeout", 10, "program_timeout_s"),
    "spins": ("timeout", 11, "program_timeout_s"),
    "sleeps": ("timeout", 12, "program_timeout_s"),
    "its tool blocks": ("timeout", 3, "program_timeout_s"),
    "ends": ("program_error", 14, "exit code 7"),
    "crashes": ("program_error", 15, "Segmentation fault"),
    "freezes": ("timeout", 16, "program_timeout_s"),
    "is killed": ("program_error", 5, "Killed"),
    "no JSON": ("program_error", 5, "must be JSON"),
    "never ends": ("program_error", 19, "over 20 requests"),
}


@pytest.mark.slow
@pytest.mark.parametrize("some", [[*FAULTS][:6], ["ends", "crashes"], ["freezes"], [*FAULTS][9:]])
def test_a_function_that_misbehaves_fails_its_own_record(tmp_path, monkeypatch, some):
    monkeypatch.setattr(program_processes, "_SUSPECT_PROCESSES", 3)
    records = [*prompts(2), *({"prompt": what} for what in some), *prompts(2, "q")]
    job = program_job(tmp_path, MISBEHAVING, records, program_timeout_s=2, program_max_requests=20)
    submit(job, engines := Engines())
    rows = rows_of(job)
    assert [row["text"] for row in rows[:2] + rows[-2:]] == [
        f"re: again {name}" for name in ("p0", "p1", "q0", "q1")
    ]
    for what, row in zip(some, rows[2:], strict=False):
        code, line, cause = FAULTS[what]
        assert (row["status"], row["error_code"]) == ("failed", code), row["error_message"]
        assert row["error_message"].startswith(f"{tmp_path}/mine.py:{line}: "), what
        assert cause in row["error_message"]
    assert engines.starts == 1 and engines.sent.count("p0") == 1


@pytest.mark.slow
def test_under_slurm_a_frozen_function_still_names_its_line(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    job = program_job(tmp_path, MISBEHAVING, [{"prompt": "freezes"}], program_timeout_s=1)
    with signals.warning_hidden_from_children():
        monkeypatch.delenv("SLURM_JOB_ID")  # the run needs only the blocked signal
        submit(job, Engines())
    (row,) = rows_of(job)
    assert row["error_message"].startswith(f"{tmp_path}/mine.py:16: ")


def test_waiting_for_the_model_is_not_the_programs_time(tmp_path):
    source = """
    async def main(record, model):
        return (await model.complete("slow", max_tokens=3)).text
    """
    job = program_job(tmp_path, source, prompts(1), program_timeout_s=0.5)
    assert submit(job, Engines(lambda body: asyncio.sleep(1.2))).records.ok == 1


def test_each_request_has_the_usual_tries_and_checks(tmp_path):
    source = """
    async def main(record, model):
        try:
            reply = await model.chat(record["prompt"], **record.get("with", {}))
        except batchgen.RequestError as error:
            if record.get("catches"):
                return error.code
            raise
        return reply.answer
    """

    def reply(body):
        if (prompt := prompt_of(body)) == "long":
            raise InvalidRecord("Too long.", batchgen.records.ErrorCode.CONTEXT_LENGTH)
        if prompt == "kills":
            raise EngineDied("dead")
        if prompt == "flaky" and engines.sent.count("flaky") == 1:
            raise TryAgain("once")
        return answer(body, '{"a": 1}')

    records = [
        {"prompt": "flaky", "with": {"json_schema": {"required": ["a"]}}},
        {"prompt": "long"},
        {"prompt": "long", "catches": True},
        {"prompt": "x", "with": {"choices": ["yes", "no"]}},
        {"prompt": "x", "with": {"max_token": 3}},
        {"prompt": " "},
        {"prompt": "kills"},
    ]
    submit(job := program_job(tmp_path, source, records), engines := Engines(reply))
    assert [row["error_code"] or row["text"] for row in rows_of(job)] == [
        *('{"a": 1}', "context_length", "context_length", "bad_output"),
        *("bad_request", "empty_prompt", "engine_crash"),
    ]
    assert [row["status"] for row in rows_of(job)][1:3] == ["invalid", "ok"]
    assert "Did you mean `max_tokens`" in rows_of(job)[4]["error_message"]


def test_a_cut_reply_is_not_passed_on_as_a_whole_one(tmp_path):
    source = """
    async def main(record, model):
        reply = await model.chat(record["prompt"])
        return reply.text if record["id"] == "p0" else {"fine": True}
    """
    cutting = Engines(
        lambda body: answer(body, finish_reason="stop" if "2" in prompt_of(body) else "length")
    )
    assert submit(job := program_job(tmp_path, source, prompts(3)), cutting).records.truncated == 1
    with pytest.warns(UserWarning, match="Left out 2"):
        assert batchgen.export(job, tmp_path / "chats.jsonl", format="chat") == 1


def test_a_request_that_is_given_up_leaves_the_engine(tmp_path):
    source = """
    async def main(record, model):
        tasks = [asyncio.create_task(model.chat(text)) for text in ("hangs", "quick")]
        await tasks[1]
        tasks[0].cancel()
        return (await model.chat("after")).text
    """
    cancelled = asyncio.Event()

    async def reply(body):
        try:
            await {"hangs": asyncio.Event(), "after": cancelled}.get(prompt_of(body), ready).wait()
        except asyncio.CancelledError:
            cancelled.set()
            raise

    (ready := asyncio.Event()).set()
    assert submit(program_job(tmp_path, source, prompts(1)), Engines(reply)).records.ok == 1


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("\nimport no_such_library", "mine.py:2: ModuleNotFoundError"),
        ("\ndef main(:", "mine.py:2: SyntaxError"),
        ("\nos._exit(0)", "ended its process"),
        ("\nasync def mian(record, model): ...", "Did you mean `mian`"),
        ("\ndef main(record, model): ...", r"mine.py:2: it must be `async def main\(record, model"),
        ("\nasync def main(record): ...", "it must be `async def"),
    ],
)
def test_a_program_that_cannot_run_is_a_mistake(tmp_path, source, said):
    with pytest.raises(UsageError, match=said):
        submit(program_job(tmp_path, source, prompts(1)), pytest.fail)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        ({"program": "absent:main"}, "Put absent.py beside the job file"),
        ({"program": "mine.py:main"}, "must be module:function"),
        ({"prompt": "x"}, "takes the place of `prompt`"),
        ({"task": "embedding"}, "needs `task: chat`"),
    ],
)
def test_the_key_is_checked(tmp_path, request_, said):
    with pytest.raises(UsageError, match=said):
        submit(program_job(tmp_path, TWO_TURNS, prompts(1), **request_), pytest.fail)


def test_a_mended_program_is_taken_by_retry_alone(tmp_path):
    source = """
    from helper import divide

    async def main(record, model):
        await model.chat(record["prompt"])
        return await model.run(divide, int(record["id"][1:]))
    """
    (tmp_path / "helper.py").write_text("def divide(n): return 6 // n")
    submit(program_job(tmp_path, source, prompts(3)))
    (tmp_path / "unrelated.py").write_text("x = 1")
    assert submit(program_job(tmp_path, source), pytest.fail).records.failed == 1
    (tmp_path / "helper.py").write_text("def divide(n): return 60 // (n or 1)")
    with pytest.raises(UsageError, match=r"(?s)request.program's code.*batchgen retry"):
        submit(mended := program_job(tmp_path, source))
    retry(mended, engines := Engines())
    assert [row["text"] for row in rows_of(mended)] == ["60", "6", "3"] and engines.sent == []
    assert submit(mended, pytest.fail).records.ok == 3


def test_an_engine_that_refuses_the_job_stops_it(tmp_path):
    class Refusing(batchgen.engines.Engine):
        async def send(self, request):
            raise Misconfigured("wrong key")

    with pytest.raises(Misconfigured):
        submit(program_job(tmp_path, TWO_TURNS, prompts(2)), Refusing)


@pytest.mark.parametrize(
    ("open_records", "demand", "begun"),
    [(0, 0, 300), (300, 220, 0), (300, 50, 100), (4000, 0, 0), (100, 1000, 24)],
)
def test_records_begin_while_the_cache_or_an_idle_engine_has_room(open_records, demand, begun):
    assert records_to_begin(open_records, demand, capacity=1024, fit_in_cache=300) == begun


def test_a_short_lull_begins_no_more_records_than_the_cache_holds():
    assert records_to_begin(300, 50, capacity=1024, fit_in_cache=300, recent_demand=200) == 0


@pytest.mark.slow
def test_through_the_jobs_api_the_module_travels_and_the_log_has_its_prints(
    tmp_path, cluster, server, private_folder
):
    source = """
    async def main(record, model):
        print("working on", record["id"])
        return (await model.chat(record["prompt"])).text
    """
    places = {"input": str(tmp_path / "in"), "output": str(tmp_path / "out")}
    engine = {"type": "openai", "base_url": server.url, "resources": {"GPU": 1}, "replicas": 1}
    program_job(tmp_path, source, prompts(3))
    (folder := private_folder / "program").mkdir()  # which the replica's node does not see
    program_job(folder, source, engine=engine)
    settings = [f"--set={key}={value}" for key, value in places.items()]
    cli("submit", folder / "job.yaml", *settings, "--address", cluster.url, env=cluster.environment)
    assert [row["text"] for row in rows_of(tmp_path / "out")] == ["re: p0", "re: p1", "re: p2"]
    assert "working on p2" in typed("logs", tmp_path / "out")


@pytest.mark.slow
def test_a_warm_engine_meets_changed_code(tmp_path, server, shared_ray):
    engine = {"type": "openai", "base_url": server.url, "keep_warm_s": 600}
    program_job(tmp_path, TWO_TURNS.replace("then", "before"), prompts(2), engine=engine)
    try:
        assert "re: before re: p0" in cli("preview", tmp_path / "job.yaml", "-n", 1).stdout
        job = program_job(tmp_path, TWO_TURNS, engine=engine)
        cli("submit", tmp_path / "job.yaml")
    finally:
        typed("engines", "--stop")
    said = [json.loads(row["text"])["said"] for row in rows_of(job)]
    assert said == ["re: then re: p0", "re: then re: p1"]
