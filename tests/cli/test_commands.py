import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

import batchgen
from batchgen.api import command_for
from batchgen.cli.main import main
from batchgen.launch.execute import execute
from batchgen.preflight.checks import ThisMachine
from tests.support.in_process import submit, typed
from tests.support.jobs import cli, job_file, make_job, prompts, write_jsonl
from tests.support.offline import CHAT_MODEL

PUBLIC = [name for name, command in main.commands.items() if not command.hidden]


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "batchgen", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_help_has_an_example(name):
    assert f"Example:\n    batchgen {name} " in CliRunner().invoke(main, [name, "--help"]).output


def test_version_and_shell_completion():
    assert CliRunner().invoke(main, ["--version"]).output == f"batchgen {batchgen.__version__}\n"
    keys = {"_BATCHGEN_COMPLETE": "bash_complete", "COMP_WORDS": "batchgen su", "COMP_CWORD": "1"}
    assert "submit" in CliRunner().invoke(main, env=keys, prog_name="batchgen").output


@pytest.mark.slow
def test_help_imports_nothing_heavy_and_status_no_ray(tmp_path):
    assert not imported_by("--help") & {"pydantic", "pyarrow", "ray", "rich"}
    submit(make_job(tmp_path, prompts(1)))
    assert imported_by("status", tmp_path / "out") & {"ray", "pydantic"} == {"pydantic"}


def test_status_explains_errors_and_disarms_escapes(tmp_path):
    submit(make_job(tmp_path, [{"prompt": "a"}, {"url": "/\x1b[2J", "body": {}}]))
    shown = CliRunner().invoke(main, ["status", str(tmp_path / "job.yaml"), "--watch"]).output
    assert "1 bad_request, such as record 2 of" in shown
    assert "job.yaml --invalid" in shown
    assert "\\x1b[2J" in shown
    printed = CliRunner().invoke(main, ["status", str(tmp_path / "out"), "--json"]).output
    assert json.loads(printed) == json.loads((tmp_path / "out" / "summary.json").read_text())


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("engine.replica=2", "Did you mean `replicas`?"),
        ("input=nowhere", "No input files at"),
        ("request.prompt={{ promt }}", "Their fields are: id, prompt."),
    ],
)
def test_a_mistake_is_one_message_and_changes_nothing(tmp_path, monkeypatch, change, says):
    monkeypatch.chdir(tmp_path)
    shown = typed("submit", job_file(tmp_path, prompts(2)), "--set", change, "--json", code=2)
    printed, _, message = shown.partition("}\nError: ")
    assert says in message
    assert len(message.splitlines()) <= 2
    assert json.loads(printed + "}")["exit_code"] == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_real_command_adds_nothing_to_the_message(tmp_path):
    job = job_file(tmp_path, prompts(2), model="./no-model")
    done = cli("submit", job, "--json", code=2)
    assert "There is no model at" in done.stderr
    assert len(done.stderr.splitlines()) <= 2
    assert json.loads(done.stdout)["exit_code"] == 2
    assert not (tmp_path / "out").exists()


def test_a_key_that_looks_like_a_variables_name_is_not_echoed(tmp_path):
    engine = {"type": "openai", "base_url": "http://127.0.0.1:9/v1", "api_key_env": "hf_hush"}
    shown = typed("submit", job_file(tmp_path, prompts(1), engine=engine), code=2)
    assert "engine.api_key_env names is not set" in shown
    assert "hush" not in shown


def test_a_retry_with_a_senseless_parameter_opens_no_round(tmp_path):
    submit(make_job(tmp_path, prompts(2)))
    job = str(tmp_path / "job.yaml")
    done = CliRunner().invoke(main, ["retry", job, "--truncated", "--param", "max_tokens=N"])
    assert done.exit_code == 2
    assert "--param max_tokens: `N` is not a number" in done.output
    with pytest.raises(batchgen.UsageError, match="--param top_p: `7` is out of range"):
        batchgen.retry(job, params={"top_p": 7})
    assert batchgen.status(job).rounds == []


@pytest.mark.slow
def test_python_functions_return_or_raise_what_the_command_would_print(tmp_path):
    with pytest.raises(batchgen.UsageError, match="No input files"):
        batchgen.submit(job_file(tmp_path))
    engine = {"type": "openai", "base_url": "http://127.0.0.1:9/v1"}
    assert batchgen.plan(job_file(tmp_path, prompts(2), engine=engine)).records == 2


@pytest.mark.slow
def test_plan_counts_tokens_and_points_at_problems(tmp_path):
    from transformers import AutoTokenizer

    texts = [
        "shared document " * 40 + "one",
        "shared document " * 40 + "two",
        "word " * 400,
        "same",
        "same",
    ]
    records = [{"id": min(n, 3), "prompt": text} for n, text in enumerate(texts)]
    request, engine = (
        {"params": {"temperature": 0, "max_tokens": 8}},
        {"args": {"max_model_len": 256}},
    )
    job = job_file(tmp_path, records, model=CHAT_MODEL, request=request, engine=engine)
    (tmp_path / "in" / "b.jsonl").write_text("\n{broken\n")
    survey = batchgen.PlanReport.model_validate_json(typed("plan", job, "--json"))
    template = AutoTokenizer.from_pretrained(CHAT_MODEL).apply_chat_template
    lengths = [
        len(template([{"role": "user", "content": t}], add_generation_prompt=True)["input_ids"])
        for t in texts
    ]
    assert (survey.records, survey.prompt_tokens, survey.longest_prompt) == (
        6,
        sum(lengths),
        lengths[2],
    )
    assert (survey.invalid, survey.duplicate_ids, survey.identical_requests, survey.too_long) == (
        1,
        1,
        1,
        1,
    )
    spots = survey.invalid_examples + survey.duplicate_id_examples + survey.too_long_examples
    assert [(s.source[-7:], s.line) for s in spots] == [
        ("b.jsonl", 2),
        ("a.jsonl", 5),
        ("a.jsonl", 3),
    ]
    assert survey.suggested_max_model_len == 512
    assert 0.15 < survey.prefix_saving < 0.25
    assert not (tmp_path / "out").exists()


def test_preview_shows_prompts_and_answers_and_writes_nothing(tmp_path, server):
    engine = {"type": "openai", "base_url": server.url}
    job = job_file(
        tmp_path, engine=engine, request={"system": "Be brief.", "prompt": "Say {{ word }}"}
    )
    write_jsonl(tmp_path / "in" / "a.jsonl", [{"word": word} for word in ("one", None, "three")])
    shown = typed("preview", job, "-n", "2")
    assert "[system]\nBe brief.\n[user]\nSay one\n" in shown
    assert "re: Say one" in shown
    assert "missing_field" in shown
    assert set(server.seen) == {"Say one"}
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_doctor_reports_every_problem(tmp_path):
    job = job_file(
        tmp_path, model=CHAT_MODEL, engine={"tensor_parallel_size": 2}, output="/proc/out"
    )
    outcome = execute(command_for("doctor", job, None), ThisMachine(), print, None)
    findings = outcome.result["findings"]
    assert outcome.exit_code == 2
    assert {f["check"] for f in findings if f["level"] == "error"} == {"input", "output", "model"}
    assert "machine" in cli("doctor").stdout
