"""Messages name their cause, and suggested commands fit it and can be pasted."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import batchgen
from batchgen.cli.invocation import Invocation
from batchgen.cli.main import main
from batchgen.cli.text import progress_line, summary_text
from batchgen.errors import UsageError
from batchgen.replica import settling
from batchgen.results.advice import remedies
from batchgen.spec.job import InputSpec, Job, OutputSpec
from tests.support import dialects
from tests.support.in_process import submit, typed
from tests.support.jobs import (
    ON_RAY,
    cli,
    job_file,
    make_job,
    on_small_disk,
    prompts,
    rows_of,
    write_jsonl,
)
from tests.support.server import WARM_UP, answer, error, prompt_of


def served(folder, server, records, **sections):
    return make_job(folder, records, engine={"type": "openai", "base_url": server.url}, **sections)


@pytest.mark.parametrize(
    ("limit", "written", "reason", "schema", "advice"),
    [
        (8, 8, "length", None, "--truncated --param max_tokens=16"),
        (
            8,
            3,
            "length",
            None,
            "the server with a longer context, then: batchgen retry JOB --truncated",
        ),
        (0, 0, "length", None, None),
        (8, 8, "length", {"type": "object"}, "retry JOB --param max_tokens=16"),
        (8, 3, "length", {"type": "object"}, "restart the server with a longer context"),
        (8, 3, "stop", {"type": "object"}, "--param temperature=0.7"),
    ],
)
def test_advice_fits_the_cause(tmp_path, server, limit, written, reason, schema, advice):
    usage = {"usage": {"prompt_tokens": 3, "completion_tokens": written}}
    server.script = lambda body, _: answer(body, "{", reason) | usage
    request = {"params": {"max_tokens": limit, "temperature": 0}, "json_schema": schema}
    text = summary_text(submit(served(tmp_path, server, prompts(2), request=request), None))
    suggested = [line for line in text.splitlines() if "batchgen retry" in line]
    assert [advice in line for line in suggested] == [True] * bool(advice)


def test_a_long_prompt_on_a_server_gets_no_advice_about_engine_args(tmp_path, server):
    engine = dialects.engine_for(dialects.LlamaCpp(), server, None)
    job = job_file(tmp_path, [{"prompt": "word " * 300}], engine=engine)
    printed = typed("submit", job, code=3)
    typed("report", job, tmp_path / "report.html")
    for text in (printed, (tmp_path / "report.html").read_text()):
        assert "restart the server with a longer context" in text
        assert "max_model_len" not in text


@pytest.mark.parametrize(
    ("engine", "fix"),
    [
        ({"engine.type": "vllm"}, "raise engine.args.max_model_len"),
        ({"engine.type": "sagemaker"}, "restart the server"),
        ({"engine.type": "openai", "engine.command": "serve"}, "JOB --same-model --invalid"),
        ({"engine.type": "own:Engine"}, "give the engine a longer context"),
    ],
)
def test_a_longer_context_is_asked_for_where_the_engine_has_it(tmp_path, engine, fix):
    summary = submit(make_job(tmp_path, prompts(1))).model_copy(update={"engines": [engine]})
    (remedy,) = remedies(summary, "context_length")
    assert fix in remedy


def test_a_suggested_command_keeps_its_options_and_hides_their_secrets(tmp_path):
    job = job_file(tmp_path, [{"url": "/none", "body": {}}])
    options = ("output=other place", "output.storage_options.secret=hush-hush")
    loaded = batchgen.load_job(
        job, {"output": tmp_path / "other place"} | {"output.storage_options.secret": "hush-hush"}
    )
    text = summary_text(submit(loaded), Invocation(str(job), options, "http://head:8265"))
    _, name, *words = shlex.split(re.search("batchgen retry.*", text)[0])
    params = main.commands[name].make_context(name, words).params
    assert (params["job"], params["address"]) == (str(job), "http://head:8265")
    assert params["overrides"] == (options[0], "output.storage_options.secret=***")
    shown = CliRunner().invoke(main, ["status", str(job), "--set", f"output={loaded.output.path}"])
    assert "--set 'output=" in shown.output


@pytest.mark.parametrize(
    ("status", "says"),
    [
        (500, r"100% of recent tries failed \(HTTP 500: the cause\)"),
        (429, r"turns away \d+% of tries.* 1 at a time"),
    ],
)
def test_progress_soon_says_why_tries_do_not_pass(tmp_path, server, monkeypatch, status, says):
    monkeypatch.setattr(settling, "FIRST_BACKOFF_S", 0.01)

    def script(body, tries):
        passes = prompt_of(body) == WARM_UP or (status == 429 and server.seen.total() % 4 == 0)
        return None if passes else error(status, "the cause")

    def show(summary):
        if summary.state == "running" and re.search(says, progress_line(summary)):
            raise KeyboardInterrupt

    server.script, server.delay = script, 0.01
    with pytest.raises(KeyboardInterrupt):
        submit(served(tmp_path, server, prompts(5000)), None, show=show)
    assert server.seen.total() < 5000 and batchgen.status(tmp_path / "out").trouble is None


@pytest.mark.parametrize("count", [1, 3])
def test_a_file_of_records_in_place_of_the_job_is_named_as_such(tmp_path, count):
    write_jsonl(tmp_path / "batch.jsonl", prompts(count))
    with pytest.raises(UsageError, match=r"holds records.*\n  input: .*batch.jsonl"):
        batchgen.load_job(tmp_path / "batch.jsonl")


@pytest.mark.parametrize("path", ["notes/*.md", "notes"])
def test_files_that_were_skipped_are_named(tmp_path, path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.md").write_text("# A")
    with pytest.raises(UsageError, match=r"hold no records.\n .*notes/a.md"):
        submit(make_job(tmp_path, input=path))


@pytest.mark.slow
def test_a_full_temporary_folder_is_named(tmp_path, server):
    """It is named before Ray starts, which would hang."""
    engine = {"type": "openai", "base_url": server.url} | ON_RAY
    job = job_file(tmp_path, prompts(1), engine=engine)
    folder = Path(f"/tmp/small{os.getpid()}")
    try:
        options = {
            "prefix": on_small_disk(folder, "64k"),
            "env": os.environ | {"TMPDIR": str(folder)},
        }
        assert f"no space left in {folder}" in cli("submit", job, code=1, **options).stderr
    finally:
        folder.rmdir()


def test_a_job_made_in_python_is_the_same_as_from_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text('{"type": "object"}')
    request = {"json_schema": "schema.json", "params": {"max_tokens": "8"}}
    sections = {"model": "./m", "output": "S3://bucket/out/", "request": request}
    from_file = make_job(tmp_path, **sections)
    assert Job(input="in", **sections) == from_file
    assert (
        Job(input=Path("in/"), **sections)
        == Job(input=InputSpec(path="in"), **sections)
        == from_file
    )
    assert request["json_schema"] == "schema.json"


def test_a_python_job_that_was_begun_with_relative_paths_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in/a.jsonl", prompts(3))
    job = Job(input="in", model="./m", output="out")
    as_written = {"input": InputSpec(path="in"), "output": OutputSpec(path="out")}
    submit(
        job.model_copy(update=as_written | {"model": job.model.model_copy(update={"name": "./m"})})
    )
    state = tmp_path / "out/_state/job.json"  # only format 1 stored such paths
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 1}))
    write_jsonl(tmp_path / "in/b.jsonl", prompts(1, "new"))
    assert submit(job).records.ok == len(rows_of(job)) == 4
