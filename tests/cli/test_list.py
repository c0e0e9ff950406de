"""`batchgen list`, on folders as users leave them."""

import json
import os
import re
import shutil
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from click.testing import CliRunner

import batchgen
from batchgen.cli.main import main
from batchgen.errors import AccessDeniedError, StorageError, UsageError
from batchgen.results.listing import find_jobs
from batchgen.results.status import PRESUMED_DEAD_S, stored_summary
from batchgen.run.summary_writer import store_summary
from batchgen.spec.job import OutputSpec
from batchgen.state import lease
from batchgen.state.output import Output
from batchgen.storage.opening import storage_for
from tests.support.faults import Memory
from tests.support.in_process import submit
from tests.support.jobs import ROOT, cli, make_job, prompts

BUCKET = "s3://acme"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The output of a job with 9 `ok` rows and an invalid one."""
    folder = tmp_path_factory.mktemp("finished")
    submit(make_job(folder, [*prompts(9), {"prompt": ""}], name="tickets"))
    return folder / "out"


def listed(*words, code=0):
    done = CliRunner().invoke(main, ["list", *map(str, words)], catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done


def outputs_in(folder):
    summaries = json.loads(listed(folder, "--json").stdout)
    return [os.path.relpath(summary["output"], folder) for summary in summaries]


class WatchedBucket(Memory):
    """Notes what is asked for, and fails for the URLs that start as a key of `failures` does."""

    def __init__(self, *folders, like):
        super().__init__()
        self.asked = []
        self.failures = {}
        for folder in folders:
            for file in filter(os.path.isfile, like.rglob("*")):
                self.put(f"{BUCKET}/{folder}/{file.relative_to(like)}", file.read_bytes())

    def _ask(self, verb, url):
        self.asked.append((verb, url.removeprefix(f"{BUCKET}/")))
        for start, error in self.failures.items():
            if url.startswith(start):
                raise error

    def subfolders(self, folder):
        self._ask("list", folder)
        inside = [url for url in self.objects if url.startswith(f"{folder}/")]
        below = [url.removeprefix(f"{folder}/") for url in inside]
        return list({path.partition("/")[0] for path in below if "/" in path})

    def files(self, folder, prefix=""):
        self._ask("list", folder)
        return super().files(folder, prefix)

    def stat(self, url):
        self._ask("read", url)
        return super().stat(url)

    def read(self, url, start=0, end=None):
        self._ask("read", url)
        return super().read(url, start, end)


def as_running(output, *, summary_age_s=0, beat_age_s=0):
    """Makes it look as a run on another machine leaves it."""
    summary = stored_summary(output)
    summary.state = "running"
    summary.exit_code = None
    summary.timings.updated_at = datetime.now(UTC) - timedelta(seconds=summary_age_s)
    store_summary(output, summary)
    beat_at = time.time() - beat_age_s
    holder = replace(lease.latest_holder(output), released=False, pid_space="far", beat_at=beat_at)
    output.storage.put(f"{output.leases}/{holder.number:08}.json", msgspec.json.encode(holder))


def test_the_table_has_state_progress_failures_cost_and_age(tmp_path, finished, monkeypatch):
    shutil.copytree(finished, tmp_path / "runs/team/a")
    output = Output.open(OutputSpec(path=str(tmp_path / "runs/team/a")))
    summary = stored_summary(output)
    summary.timings.started_at -= timedelta(days=3)
    summary.timings.updated_at -= timedelta(hours=5)
    summary.records.total = 30
    summary.records.pending = 20
    summary.cost = 1234.5
    store_summary(output, summary)
    monkeypatch.chdir(tmp_path)
    _, row = listed("runs").stdout.splitlines()
    cells = "runs/team/a|tickets|completed with errors|10/30 (33%)|1|1,234.50|3 d|5 h ago"
    assert re.split("  +", row) == cells.split("|")


def test_the_json_and_python_give_what_status_gives(finished):
    assert batchgen.list_jobs(finished.parent) == [batchgen.status(finished)]
    stored = json.loads((finished / "summary.json").read_text())
    assert json.loads(listed(finished, "--json").stdout) == [stored]


def test_nothing_in_a_finished_job_is_touched_but_its_summary(finished):
    bucket = WatchedBucket("a", "team/b", "team/2026/c", like=finished)
    jobs = find_jobs(bucket, BUCKET).jobs
    folders = [job.output.removeprefix(f"{BUCKET}/") for job in jobs]
    assert folders == ["a", "team/2026/c", "team/b"]
    assert {url for verb, url in bucket.asked if verb == "list"} == {BUCKET, "team", "team/2026"}
    assert {url.rpartition("/")[2] for verb, url in bucket.asked if verb == "read"} == {
        "summary.json"
    }


@pytest.mark.parametrize(
    ("summary_age_s", "beat_age_s", "state"),
    [(3600, 0, "running"), (0, PRESUMED_DEAD_S + 1, "interrupted")],
)
def test_the_lease_tells_a_killed_run_from_a_quiet_one(finished, summary_age_s, beat_age_s, state):
    bucket = WatchedBucket("a", like=finished)
    as_running(Output(f"{BUCKET}/a", bucket), summary_age_s=summary_age_s, beat_age_s=beat_age_s)
    bucket.asked.clear()
    (job,) = find_jobs(bucket, BUCKET).jobs
    assert job.state == state
    in_job = {url for _, url in bucket.asked if url.startswith("a")}
    assert in_job == {"a/summary.json", "a/_state/leases", "a/_state/leases/00000001.json"}


@pytest.mark.parametrize(("age_s", "state"), [(0, "running"), (3600, "interrupted")])
def test_without_access_to_the_lease_the_summary_s_age_decides(finished, age_s, state):
    bucket = WatchedBucket("a", like=finished)
    as_running(Output(f"{BUCKET}/a", bucket), summary_age_s=age_s)
    bucket.failures[f"{BUCKET}/a/_state"] = AccessDeniedError("Denied.")
    listing = find_jobs(bucket, BUCKET)
    assert [job.state for job in listing.jobs] == [state]
    assert len(listing.warnings) == 1


def test_a_run_that_ends_while_it_is_looked_at_is_not_taken_for_killed(finished, monkeypatch):
    bucket = WatchedBucket("a", like=finished)
    ended = dict(bucket.objects)
    as_running(Output(f"{BUCKET}/a", bucket))
    latest_holder = lease.latest_holder

    def end_first(output):
        bucket.objects = ended
        return latest_holder(output)

    monkeypatch.setattr(lease, "latest_holder", end_first)
    assert [job.state for job in find_jobs(bucket, BUCKET).jobs] == ["completed_with_errors"]


def test_a_denied_folder_is_a_warning_but_an_outage_is_an_error(finished):
    bucket = WatchedBucket("a", "secret/b", like=finished)
    bucket.failures[f"{BUCKET}/summary.json"] = AccessDeniedError("Denied.")
    bucket.failures[f"{BUCKET}/secret"] = AccessDeniedError("Denied.")
    listing = find_jobs(bucket, BUCKET)
    assert [job.output for job in listing.jobs] == [f"{BUCKET}/a"]
    assert listing.warnings == [f"Any job in {BUCKET}/secret is left out. Denied."]
    with pytest.raises(AccessDeniedError):
        find_jobs(bucket, f"{BUCKET}/secret")
    bucket.failures[f"{BUCKET}/secret"] = StorageError("Down.")
    with pytest.raises(StorageError, match="Down"):
        find_jobs(bucket, BUCKET)


@pytest.mark.parametrize("content", [b'{"name": "x", "state": "running"}', b"[]", b"\xff", b""])
def test_a_foreign_summary_hides_no_job_and_a_damaged_one_is_named(tmp_path, finished, content):
    shutil.copytree(finished, tmp_path / "other/good")
    shutil.copytree(finished, tmp_path / "damaged")
    (tmp_path / "other/summary.json").write_bytes(content)
    (tmp_path / "damaged/summary.json").write_bytes(content)
    (tmp_path / "summary.json").mkdir()
    assert outputs_in(tmp_path) == ["other/good"]
    (warning,) = listed(tmp_path).stderr.splitlines()
    assert f"{tmp_path}/damaged is left out" in warning
    with pytest.warns(UserWarning, match="damaged is left out"):
        batchgen.list_jobs(tmp_path)


def test_a_job_that_has_yet_to_write_a_summary_is_running(finished):
    bucket = WatchedBucket("a", like=finished)
    as_running(Output(f"{BUCKET}/a", bucket))
    bucket.delete(f"{BUCKET}/a/summary.json")
    listing = find_jobs(bucket, BUCKET)
    assert ([job.state for job in listing.jobs], listing.warnings) == (["running"], [])


def test_links_are_followed_but_show_each_job_once(tmp_path, finished):
    for folder in ("root/runs/a", "elsewhere/b", "beside"):
        shutil.copytree(finished, tmp_path / folder)
    links = {
        "root/latest": "runs/a",
        "root/runs/loop": "..",
        "root/up": "..",
        "root/self": "self",
        "root/broken": "nowhere",
        "root/far": "../elsewhere",
        "root/far-again": "../elsewhere",
        "elsewhere/loop": ".",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    assert outputs_in(tmp_path / "root") == ["far/b", "runs/a"]
    assert listed(tmp_path / "root").stderr == ""


def test_odd_names_are_found_and_cannot_drive_the_terminal(tmp_path, finished):
    names = [".hidden", "a b[1]*", "job.yaml", "red\x1b[31m\nline", "é", os.fsdecode(b"\xff")]
    for name in names:
        shutil.copytree(finished, tmp_path / name)
    assert outputs_in(tmp_path) == names
    shown = listed(tmp_path).stdout
    assert len(shown.splitlines()) == 1 + len(names)
    assert "red\\x1b[31m\\nline" in shown


def test_the_jobs_of_earlier_releases_are_shown_where_they_lie_now():
    fixtures = ROOT / "tests/fixtures"
    stored = {str(path.parent): path for path in fixtures.rglob("summary.json")}
    jobs = batchgen.list_jobs(fixtures)
    assert {job.output for job in jobs} == stored.keys()
    for job in jobs:
        assert job.records.ok == json.loads(stored[job.output].read_text())["records"]["ok"]
    assert len(listed(fixtures).stdout.splitlines()) == 1 + len(stored)


def test_an_empty_folder_has_no_jobs_and_a_missing_one_is_a_mistake(tmp_path):
    assert outputs_in(tmp_path) == []
    assert "There is no job" in listed(tmp_path).stdout
    (tmp_path / "job.yaml").touch()
    for name in ("missing", "job.yaml"):
        assert "There is no folder" in listed(tmp_path / name, code=2).stderr


@pytest.mark.slow
def test_on_a_real_bucket(minio, bucket, finished):
    storage = storage_for(bucket, minio)
    folders = [f"{bucket}/runs/a b[1]*", f"{bucket}/runs/team/c"]
    for folder in [*folders, f"{bucket}/runs-old/d"]:
        storage.put(f"{folder}/summary.json", (finished / "summary.json").read_bytes())
    storage.put(f"{bucket}/runs/notes.txt", b"")
    keys = {
        "AWS_ENDPOINT_URL": minio["endpoint_url"],
        "AWS_ACCESS_KEY_ID": minio["key"],
        "AWS_SECRET_ACCESS_KEY": minio["secret"],
    }
    printed = cli("list", f"{bucket}/runs/", "--json", env=os.environ | keys).stdout
    assert [summary["output"] for summary in json.loads(printed)] == folders
    assert len(find_jobs(storage, bucket).jobs) == 3
    assert find_jobs(storage, f"{bucket}/ru").jobs == []
    with pytest.raises(UsageError, match="bucket does not exist"):
        find_jobs(storage, "s3://no-such-bucket/runs")


@pytest.mark.slow
def test_on_gcs(gcs, finished):
    storage = storage_for("gs://prompts", gcs)
    folders = ["gs://prompts/a", "gs://prompts/team/b"]
    for folder in folders:
        storage.put(f"{folder}/summary.json", (finished / "summary.json").read_bytes())
    assert [job.output for job in find_jobs(storage, "gs://prompts").jobs] == folders
