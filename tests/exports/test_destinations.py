"""What an export or a report may replace, and where it may never go."""

import os
import shutil

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import batchgen
from batchgen.cli.main import main
from batchgen.errors import AccessDeniedError, LimitError, UsageError
from batchgen.exports.formats.csv import Csv
from batchgen.render import windows
from batchgen.state.input_paths import remember_input
from batchgen.state.output import Output
from batchgen.storage.disk import Disk
from batchgen.storage.opening import storage_for
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts, rows_of, write_jsonl

WRITERS = [("export", "e.jsonl"), ("export", "e.csv.gz"), ("export", "e/"), ("report", "e.html")]


def finished(folder, count=2, **sections):
    submit(job := make_job(folder, prompts(count, folder.name), **sections))
    return job


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    return finished(tmp_path / "a", 5), finished(tmp_path / "b")


@pytest.mark.parametrize(("command", "name"), WRITERS)
def test_only_the_jobs_own_export_is_replaced_unasked(jobs, tmp_path, command, name):
    for where in ("a/out", "a/job.yaml"):
        assert run(command, where, f"to/{name}").exit_code == 0
    before = contents(tmp_path)
    refused = run(command, "b/out", f"to/{name}")
    assert (refused.exit_code, "--overwrite" in refused.output) == (2, True)
    assert contents(tmp_path) == before
    assert run(command, "b/out", f"to/{name}", "--overwrite").exit_code == 0
    assert [run(command, f"{job}/out", f"to/{name}").exit_code for job in "ab"] == [2, 0]

    (file,) = contents(tmp_path / "to")
    os.utime(file, (1, 1))
    assert run(command, "b/out", f"to/{name}").exit_code == 0
    file.write_bytes(file.read_bytes()[::-1])
    assert run(command, "b/out", f"to/{name}").exit_code == 2


def test_a_job_made_anew_in_the_same_folder_is_another_job(jobs, tmp_path):
    batchgen.export(jobs[0], "e.jsonl")
    shutil.rmtree(tmp_path / "a/out")
    submit(jobs[0])
    with pytest.raises(UsageError, match="--overwrite"):
        batchgen.export(jobs[0], "e.jsonl")
    assert batchgen.export(jobs[0], "e.jsonl", overwrite=True) == 5


def test_a_folder_keeps_no_stale_part_and_loses_no_other_file(jobs, tmp_path):
    batchgen.export(jobs[0], "e/")
    batchgen.export(jobs[1], "e/", overwrite=True)
    assert sorted(pq.read_table("e")["id"].to_pylist()) == ["b0", "b1"]
    (tmp_path / "e/part-00000-of-spark.parquet").write_text("theirs")
    with pytest.raises(UsageError, match="holds other files"):
        batchgen.export(jobs[1], "e/", overwrite=True)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{job}/out/{name}" for job in "ab" for name in ("", "results/", "e.csv", "x/y/e.csv")),
        *("b/out/_state/e.csv", "b/out/summary.json", "link/", "link/e.csv", "file-link.parquet"),
    ],
)
def test_no_output_is_written_in(jobs, tmp_path, name):
    (tmp_path / "link").symlink_to("b/out/results")
    (tmp_path / "file-link.parquet").symlink_to(next(tmp_path.glob("b/out/results/*")))
    before = contents(tmp_path)
    for command in (["export", "--format", "parquet"], ["report"]):
        refused = run(*command, "a/out", name, "--overwrite")
        assert (refused.exit_code, "output" in refused.output) == (2, True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("named_by", ["job.yaml", "out"])
@pytest.mark.parametrize(
    ("path", "name", "is_read"),
    [
        ("in/a.jsonl", "in/a.jsonl", True),
        ("in/a.jsonl", "link/a.jsonl", True),
        ("in/a.jsonl", "in/e.jsonl", False),
        ("in", "in/e.csv", True),
        ("in", "in/new/", True),
        ("in", "link/new/e.jsonl", True),
        ("link", "in/e.jsonl", True),
        ("in", "in-full.jsonl", False),
        ("in", "in/_exports/e.jsonl", False),
        ("in/*.jsonl", "in/e.jsonl", True),
        ("i*/*.jsonl", "if/e.jsonl", True),
        ("link/*.jsonl", "in/e.jsonl", True),
        ("in/*.jsonl", "in/e.csv", False),
    ],
)
def test_what_the_next_submit_would_read_is_refused(tmp_path, named_by, path, name, is_read):
    (tmp_path / "link").symlink_to("in")
    job = finished(tmp_path, input=path)
    if named_by == "out":
        remember_input(Output.open(job.output), job.input)
    done = run("export", tmp_path / named_by, f"{tmp_path}/{name}", "--overwrite")
    assert (done.exit_code, "job's input" in done.output) == (2 * is_read, is_read)
    assert submit(job).records.total == 2


def test_input_behind_links_in_its_folder_is_refused(tmp_path):
    for name in ("file.jsonl", "folder/a.jsonl"):
        write_jsonl(tmp_path / name, prompts(1))
    (tmp_path / "in").mkdir()
    (tmp_path / "in/file.jsonl").symlink_to("../file.jsonl")
    (tmp_path / "in/folder").symlink_to("../folder")
    job = finished(tmp_path)
    for name in ("file.jsonl", "folder/e.jsonl"):
        with pytest.raises(UsageError, match="job's input"):
            batchgen.export(job, tmp_path / name, overwrite=True)


def test_a_report_goes_among_records_but_not_among_documents(tmp_path):
    finished(tmp_path)
    assert run("report", tmp_path / "job.yaml", tmp_path / "in/r.html").exit_code == 0
    finished(tmp_path, input={"path": "in", "format": "document"}, output="pages")
    assert run("report", tmp_path / "job.yaml", tmp_path / "in/s.html").exit_code == 2


def test_the_input_of_a_job_that_stored_no_paths_follows_from_its_files(tmp_path):
    write_jsonl(tmp_path / "b.jsonl", prompts(1))
    finished(tmp_path, input=["in", "b.jsonl"])
    (tmp_path / "out/_state/input.json").unlink(missing_ok=True)
    assert "name the job file" in run("export", tmp_path / "out", tmp_path / "in/e.csv").output
    assert run("export", tmp_path / "out", tmp_path / "e.csv").exit_code == 0


def test_what_is_no_plain_file_is_not_replaced(jobs):
    os.mkfifo("pipe.jsonl")
    assert run("export", "a/out", "pipe.jsonl", "--overwrite").exit_code == 2
    assert run("export", "a/out", "a/job.yaml/", "--overwrite").exit_code == 2


def test_a_file_that_appears_during_the_export_stays(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(Csv, "write", lambda *_: (tmp_path / "e.csv").write_text("new"))
    assert run("export", "a/out", "e.csv").exit_code == 2
    assert (tmp_path / "e.csv").read_text() == "new"


def test_a_reader_who_cannot_write_in_the_output_still_exports(jobs, monkeypatch):
    def refuse(*_):
        raise AccessDeniedError("read only")

    monkeypatch.setattr(Disk, "put", refuse)
    assert batchgen.export(jobs[0], "e.csv") == 5
    assert batchgen.export(jobs[0], "e.csv", overwrite=True) == 5


def test_an_unfinished_job_is_exported_only_on_request(tmp_path):
    job = make_job(tmp_path, prompts(300), limits={"max_tokens": 500})
    with pytest.raises(LimitError):
        submit(job)
    with pytest.raises(UsageError, match="--partial"):
        batchgen.export(job, tmp_path / "e.csv")
    assert run("export", tmp_path / "out", tmp_path / "e.csv").exit_code == 2
    assert not (tmp_path / "e.csv").exists()
    assert run("export", tmp_path / "out", tmp_path / "e.csv", "--partial").exit_code == 0
    assert batchgen.export(job, tmp_path / "e.csv", partial=True) == len(rows_of(job))


@pytest.mark.slow
def test_the_same_holds_in_a_bucket_where_the_own_folder_takes_exports(tmp_path, minio, bucket):
    a, b = (
        finished(tmp_path / name, output={"path": f"{bucket}/{name}", "storage_options": minio})
        for name in "ab"
    )
    for name in ("e.jsonl", "e/"):
        assert [batchgen.export(a, f"{bucket}/{name}") for _ in range(2)] == [2, 2]
        with pytest.raises(UsageError, match="--overwrite"):
            batchgen.export(b, f"{bucket}/{name}")
        assert batchgen.export(b, f"{bucket}/{name}", overwrite=True) == 2
    storage_for(bucket, minio).put(f"{bucket}/e.jsonl", b"edited")
    with pytest.raises(UsageError, match="--overwrite"):
        batchgen.export(b, f"{bucket}/e.jsonl")
    for name in ("b/results/", "b/e.csv", "a/results/e.csv", "a/_state/e/"):
        with pytest.raises(UsageError, match="output"):
            batchgen.export(a, f"{bucket}/{name}", overwrite=True)
    assert batchgen.export(a, f"{bucket}/a/e.csv") == 2
