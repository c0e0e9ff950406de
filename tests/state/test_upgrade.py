"""Each difference between the stored formats, and the rule that one file knows them."""

import json
import re
import shutil

import pytest

from batchgen import secrets
from batchgen.errors import UsageError
from batchgen.records import Record
from batchgen.render.renderer import Renderer
from batchgen.render.windows import read_windows
from batchgen.replica.tasks import OpenTask
from batchgen.run import claim
from batchgen.run.engine_identity import EngineIdentity, require_same_model
from batchgen.sources.files import list_input
from batchgen.spec.fingerprint import DECIDING_ARGS
from batchgen.spec.job import Job
from batchgen.state import tables, upgrade
from batchgen.state.documents import (
    DEFAULT_RULES,
    FORMAT_VERSION,
    Cursor,
    InputFile,
    JobState,
    Manifest,
    RunRecord,
    Scope,
    Snapshot,
    TaskRef,
    reading_of,
)
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from tests.support.in_process import retry, submit
from tests.support.jobs import ROOT, make_job, prompts
from tests.support.offline import COMPLETION_MODEL

FIXTURES = ROOT / "tests/fixtures"
ARGS_OF_FORMAT_3 = """
    chat_template chat_template_content_format code_revision convert default_chat_template_kwargs
    dtype enable_auto_tool_choice generation_config hf_config_path hf_overrides kv_cache_dtype
    logits_processors logprobs_mode mm_processor_kwargs override_generation_config pooler_config
    quantization quantization_config reasoning_parser runner seed structured_outputs_config
    tokenizer tokenizer_mode tokenizer_revision tool_call_parser watermark_config
"""


def stored(version, name, kind, **changes):
    """Returns a fixture's document with some keys changed, as it is handed up."""
    path = FIXTURES / f"format-{version}/half-finished/_state" / name
    return upgrade.decode(json.dumps(json.loads(path.read_text()) | changes).encode(), kind)


def copy_of(name, tmp_path, **changes):
    """`changes` are made to its job.json."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / "out")
    path = folder / "_state/job.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def job_on(output, **sections):
    return Job(**{"input": "s3://fixture/in/a.jsonl", "model": "m", "output": output} | sections)


def existing(job):
    return claim.existing_job(job, Output.open(job.output))


@pytest.mark.parametrize("name", ["media_io_kwargs", "reasoning_config"])
def test_an_argument_that_decides_answers_may_not_change(tmp_path, name):
    submit(make_job(tmp_path, prompts(1), engine={"args": {name: {"a": 1}}}))
    with pytest.raises(UsageError, match=f"engine.args.{name}: "):
        submit(make_job(tmp_path, engine={"args": {name: {"a": 2}}}))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_old_job_is_held_only_to_the_arguments_that_it_recorded(tmp_path, version):
    output = copy_of(f"format-{version}/half-finished", tmp_path)
    added = set(DECIDING_ARGS) - set(ARGS_OF_FORMAT_3.split())
    assert existing(job_on(output, engine={"args": dict.fromkeys(added, "x")}))
    with pytest.raises(UsageError, match=r"engine\.args\.dtype"):
        existing(job_on(output, engine={"args": {"dtype": "float16"}}))


def test_a_run_raises_the_format_and_records_the_arguments_that_were_lacking(tmp_path):
    output = copy_of("format-1/finished", tmp_path)
    job = job_on(output, engine={"args": {"reasoning_config": {"a": 1}}})
    retry(job, truncated=True)
    written = json.loads((tmp_path / "out/_state/job.json").read_text())
    assert written["format_version"] == FORMAT_VERSION
    state = existing(job)
    assert not state.has_scores and not state.follows_jobs
    with pytest.raises(UsageError, match=r"engine\.args\.reasoning_config"):
        existing(job_on(output))


def test_a_job_that_began_in_format_1_is_known_after_format_3_raised_it():
    raised = stored(3, "job.json", JobState, is_first_release=True)
    assert not raised.has_scores and not raised.follows_jobs
    begun = stored(3, "job.json", JobState)
    assert begun.has_scores and begun.follows_jobs


def test_a_stored_credential_is_not_written_again(tmp_path):
    job = job_on(copy_of("format-2/half-finished", tmp_path))
    path = tmp_path / "out/_state/job.json"
    assert "sk-of-no-server" in path.read_text()
    claim.adopt_settings(job, Output.open(job.output))
    assert "sk-of-no-server" not in path.read_text()


def test_a_models_relative_path_is_the_same_as_its_absolute_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = copy_of("format-1/half-finished", tmp_path, settings={"model.name": "./weights"})
    assert existing(job_on(output, model="./weights"))
    with pytest.raises(UsageError, match=r"model\.name"):
        existing(job_on(output, model="./others"))


def test_an_input_files_relative_path_is_not_a_new_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = make_job(tmp_path, prompts(2))
    submit(job)
    path = tmp_path / "out/_state/plans/000001.json"
    path.write_text(path.read_text().replace(f"{tmp_path}/", ""))
    assert submit(job, pytest.fail).records.total == 2


@pytest.mark.parametrize(("where", "takes"), [("status != 'ok'", True), ("text == 'x'", False)])
def test_a_stored_filter_tells_whether_failed_rows_are_taken(where, takes):
    state = stored(3, "job.json", JobState, settings={"input.where": where})
    assert claim.stored_takes_failed(state) is takes


@pytest.mark.parametrize(("version", "rows"), [(2, ["0", "1", "2", "3"]), (3, ["0", "0"])])
def test_chunks_are_made_as_their_snapshots_format_made_them(tmp_path, version, rows):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text(f"Invoice 12{' ' * 100}Page 1 of 2")
    source = {"path": "in", "format": "document", "chunk": {"tokens": 32}}
    job = make_job(tmp_path, input=source, model=COMPLETION_MODEL)
    rules = stored(version, "plans/000001.json", Snapshot).rules
    files = list(list_input(job.input, job.output))
    [window] = read_windows(job, files, Cursor(), renderer=Renderer(job), rules=rules)
    assert [record.id.rpartition(":")[2] for record in window.all_records()] == rows


def test_a_snapshots_csv_settings_hold_for_earlier_files_from_format_3_on():
    first = Snapshot(1, [], 0, "csv", {"delimiter": ";"})
    assert reading_of(first, stored(2, "plans/000001.json", Snapshot))[0] == "csv"
    latest = stored(3, "plans/000001.json", Snapshot)
    assert reading_of(first, latest)[0] == "auto"
    assert latest.rules == DEFAULT_RULES


@pytest.mark.parametrize(
    ("name", "pieces", "is_lost"),
    [("a.PDF", 2, True), ("a.docx", 2, True), ("a.pdf", 0, False), ("a.txt", 2, False)],
)
def test_only_a_place_inside_a_converted_text_is_lost(name, pieces, is_lost):
    manifest = stored(3, "windows/0001-00000-00001.json", Manifest, next={"pieces": pieces})
    assert upgrade.is_place_lost(InputFile(name, 1, ""), manifest.next) is is_lost


def test_an_expanded_engine_is_shown_as_written_and_still_compared(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_expanded", {"NAME": "endpoint-one"})
    engine = {"engine.type": "sagemaker", "engine.endpoint_name": "endpoint-one"}
    record = stored(2, "runs/00000001.json", RunRecord, engine=engine)
    assert record.engine["engine.endpoint_name"] == "${NAME}"

    def check(name):
        job = job_on(str(tmp_path), engine={"type": "sagemaker", "endpoint_name": name})
        output = Output.open(job.output)
        require_same_model(job, EngineIdentity.of_job(job), [record], output, Ledger(output))

    check("endpoint-one")
    with pytest.raises(UsageError, match=r"engine\.endpoint_name"):
        check("endpoint-two")


@pytest.mark.parametrize(("version", "is_refused"), [(2, False), (3, True)])
def test_an_engine_is_held_only_to_the_settings_that_its_run_recorded(
    tmp_path, version, is_refused
):
    job = job_on(str(tmp_path), engine={"args": {"load_format": "dummy"}})
    output = Output.open(job.output)
    records = [stored(version, "runs/00000001.json", RunRecord)]
    arguments = job, EngineIdentity.of_job(job), records, output, Ledger(output)
    if is_refused:
        with pytest.raises(UsageError, match="load_format"):
            require_same_model(*arguments)
    else:
        require_same_model(*arguments)


def test_equal_bodies_of_different_kinds_are_separate_requests(tmp_path):
    kinds = ["embed", "embed", "classify"]
    one_unit = [Record(f"p{n}", "a", n, "{}", kind, b"{}") for n, kind in enumerate(kinds)]
    output = Output.open(job_on(str(tmp_path)).output)
    ref = TaskRef("0001-00000-00000-0000", "writer", 3)
    output.storage.put(output.task_url(ref), tables.to_bytes(tables.task_table([one_unit])))
    task = OpenTask(output, ref, Scope(1, {}), None)
    task.start()
    requests = [(one.kind, [one.position, *one.duplicates]) for one in task.requests]
    assert requests == [("embed", [0, 1]), ("classify", [2])]


def test_no_other_file_goes_by_a_version_or_speaks_of_an_earlier_format():
    """Others may stamp a new document with FORMAT_VERSION, and no more."""
    # One is for a job's output folder, and the other for the service's own state.
    upgrades = [ROOT / "batchgen/state/upgrade.py", ROOT / "batchgen/service/upgrade.py"]
    knowledge = re.compile(
        r"""[."']format_version|[<>=!]= FORMAT_VERSION|[<>] FORMAT_VERSION|FORMAT_VERSION [<>]"""
        r"|\b[Ff]ormats? \d\b|first_release|\b(earlier|older|previous) (release|format)"
    )
    found = [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in (ROOT / "batchgen").rglob("*.py")
        if path not in upgrades
        for line in path.read_text().splitlines()
        if knowledge.search(line)
    ]
    assert found == []
