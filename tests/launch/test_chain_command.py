"""`batchgen submit A B C`, as real processes."""

import json
import shlex
import shutil
import time

import pytest
import yaml

import batchgen
from tests.support.chains import VERDICT, reply, step_file, texts_of
from tests.support.in_process import typed
from tests.support.jobs import ROOT, cli, rows_of, start_cli, wait_for, write_jsonl
from tests.support.server import error, prompt_of
from tests.support.shared_engine import latest_kept

pytestmark = pytest.mark.slow

COUNT = 60


@pytest.fixture
def files(tmp_path, server):
    server.script = lambda body, tries: reply(body)
    engine = {"type": "openai", "base_url": server.url, "max_concurrency": 2}
    write_jsonl(tmp_path / "in/a.jsonl", [{"id": n, "question": f"q{n}"} for n in range(COUNT)])
    judging = {"each": "texts", "json_schema": VERDICT, "engine": engine}
    return [
        step_file(tmp_path, "write", "in", "{{ question }}", params={"n": 2}, engine=engine),
        step_file(tmp_path, "judge", "write", "J {{ item }}", **judging),
        step_file(
            tmp_path, "polish", "judge", "P {{ input.item }}", where="answer.score", engine=engine
        ),
    ]


def assert_whole(files):
    assert [len(rows_of(file)) for file in files] == [COUNT, 2 * COUNT, COUNT]
    assert texts_of(files[2]) == sorted(f"P q{n}/1/0" for n in range(COUNT))


def test_killed_in_each_step_and_between_steps_it_ends_with_each_record_once(
    tmp_path, files, server, shared_ray
):
    def sent(letter):
        return sum(prompt.startswith(letter) for prompt in list(server.seen))

    server.delay, kills = 0.2, 0
    for letter, folder in zip("qJP", ("write", "judge", None), strict=True):
        moments = [lambda letter=letter: sent(letter) > COUNT * 2 // 3]
        moments += [(tmp_path / folder / "_SUCCESS").exists] if folder else []
        for moment in moments:
            process = start_cli("submit", *files)
            wait_for(lambda: moment() or process.poll() is not None)  # noqa: B023
            assert process.poll() is None, process.communicate()
            shared_ray.kill_with_replicas(process)
            assert batchgen.status(files).exit_code == 1
            kills += 1
    cli("submit", *files)
    assert_whole(files)
    # A kill loses what was in flight, and the last 2 s of answers.
    assert kills == 5 and server.seen.total() - 4 * COUNT <= 3 * 30
    before, began = server.seen.total(), time.time()
    result = json.loads(cli("submit", *files, "--json").stdout)
    assert [step["name"] for step in result["steps"]] == ["write", "judge", "polish"]
    assert server.seen.total() == before and server.answered[-1][0] < began


def test_a_mistake_in_the_last_file_sends_nothing(tmp_path, files, server):
    files[2].write_text(files[2].read_text().replace("input.item", "input.iten"))
    assert "polish: request.prompt uses `input.iten`" in cli("submit", *files, code=2).stderr
    assert not server.bodies and not (tmp_path / "write").exists()


def test_through_the_jobs_api_it_stops_at_a_step_that_fails_and_goes_on_after_a_retry(
    files, server, cluster
):
    server.script = lambda body, tries: (
        error(500, "no") if prompt_of(body) == "J q7/1" else reply(body)
    )
    there = ["--address", cluster.url, "--set", "output.max_failed_fraction=0"]
    stopped = cli("submit", *files, *there, env=cluster.environment, code=3)
    assert "write: succeeded" in stopped.stdout and f"batchgen retry {files[1]}" in stopped.stdout
    assert "The jobs after judge were not run" in stopped.stderr
    assert "polish: not begun" in cli("wait", *files, code=3).stdout
    server.script = lambda body, tries: reply(body)
    started = cli("submit", *files, *there, "--retry-failed", "--detach", env=cluster.environment)
    assert f"batchgen wait {shlex.join(map(str, files))}" in started.stdout
    cli("wait", *files)
    assert_whole(files)
    assert server.seen.total() == 4 * COUNT + 1


def test_python_takes_a_list_and_may_detach(files, shared_ray):
    assert batchgen.submit(files[0]).exit_code == 0
    assert batchgen.submit(files, detach=True).name == "judge"
    assert [step.state for step in batchgen.wait(files).steps] == ["succeeded"] * 3
    assert_whole(files)


@pytest.mark.vllm
def test_the_manuals_examples_run_as_it_gives_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    page = (ROOT / "docs/chains.md").read_text().replace("\\\n", "").partition("\n## How ")[0]
    commands = [shlex.split(line) for line in page.splitlines() if line.startswith("batchgen ")]
    with latest_kept() as engine:
        printed = [typed(*words[1:], engine=engine) for words in commands]
    assert sum(words[1] == "submit" for words in commands) == 2

    def lines(name):
        return [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]

    best = max(lines("passages.jsonl"), key=lambda row: row["score"])
    assert best["path"].endswith("returns.md") and len(lines("passages.jsonl")) == 2
    first, second = (
        rows_of(tmp_path / "out/review" / name) for name in ("label", "second-opinion")
    )
    assert 0 < len(second) < len(first)
    assert {row["id"] for row in second} == {row["id"] for row in first if row["score"] < 0.7}
    assert "The answers agree on" in "".join(printed)


def test_plan_does_not_take_a_records_pieces_for_duplicate_ids(files, shared_ray):
    batchgen.submit(files[:2])
    judge, polish = (
        json.loads(cli("plan", file, "--json", "--set", "input.where=id").stdout)
        for file in files[1:]
    )
    assert judge["records"] == polish["records"] == 2 * COUNT
    assert judge["duplicate_ids"] == polish["duplicate_ids"] == 0


def test_a_chain_in_a_bucket_runs_only_what_is_new(
    tmp_path, files, server, minio, bucket, shared_ray
):
    for file, source in zip(files, (None, "write", "judge"), strict=True):
        job = yaml.safe_load(file.read_text())
        job["output"] = {"path": f"{bucket}/{file.stem}", "storage_options": minio}
        if source:
            job["input"] |= {"path": f"{bucket}/{source}", "storage_options": minio}
        file.write_text(yaml.safe_dump(job))
    cli("submit", *files)
    assert_whole(files)
    write_jsonl(tmp_path / "in/b.jsonl", [{"id": "late", "question": "late"}])
    cli("submit", *files)
    assert "P late/1/0" in texts_of(files[2]) and server.seen.total() == 4 * (COUNT + 1)
