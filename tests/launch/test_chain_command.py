"""`batchgen submit A B C`, on a real server."""

import json
import shlex

import pytest
import yaml

import batchgen
from tests.support.allowance import Allowance, until_saved, while_running
from tests.support.chains import VERDICT, reply, step_file, texts_of
from tests.support.in_process import typed
from tests.support.jobs import cli, rows_of, start_cli, write_jsonl
from tests.support.server import error, prompt_of

COUNT = 20
IN_FLIGHT = 2


@pytest.fixture
def files(tmp_path, server):
    server.script = lambda body, tries: reply(body)
    engine = {"type": "openai", "base_url": server.url, "max_concurrency": IN_FLIGHT}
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


@pytest.mark.slow
def test_killed_in_each_step_and_between_steps_it_ends_with_each_record_once(
    tmp_path, files, server, webhook, monkeypatch
):
    def kill(process):
        process.kill()
        process.wait()
        assert batchgen.status(files).exit_code == 1

    # A run is between two steps for as long as it waits for its webhook.
    monkeypatch.setenv("HOOK", webhook.url)
    webhook.delay = 60
    allowance = Allowance(server)
    for file in files:
        allowance.grant(COUNT // 2)
        process = start_cli("submit", *files)
        allowance.until_spent(process, IN_FLIGHT)
        until_saved(process, file, 1)
        kill(process)
        allowance.grant()
        if file != files[-1]:
            without_webhook = file.read_text()
            file.write_text(without_webhook + "notify: {url_env: HOOK}\n")
            webhook.posts.clear()
            process = start_cli("submit", *files)
            while_running(process, lambda: webhook.posts)
            kill(process)
            file.write_text(without_webhook)
    typed("submit", *files)
    assert_whole(files)
    # Each kill in a step came after some of its answers were saved.
    sent = server.seen.total()
    assert sent - 4 * COUNT <= 3 * (COUNT // 2 - 1 + IN_FLIGHT)
    server.answered.clear()
    result = json.loads(typed("submit", *files, "--json"))
    assert [step["name"] for step in result["steps"]] == ["write", "judge", "polish"]
    assert server.seen.total() == sent and not server.answered


def test_a_mistake_in_the_last_file_sends_nothing(tmp_path, files, server):
    files[2].write_text(files[2].read_text().replace("input.item", "input.iten"))
    assert "polish: request.prompt uses `input.iten`" in typed("submit", *files, code=2)
    assert not server.bodies and not (tmp_path / "write").exists()


@pytest.mark.slow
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
    assert "polish: not begun" in typed("wait", *files, code=3)
    server.script = lambda body, tries: reply(body)
    started = cli("submit", *files, *there, "--retry-failed", "--detach", env=cluster.environment)
    assert f"batchgen wait {shlex.join(map(str, files))}" in started.stdout
    typed("wait", *files)
    assert_whole(files)
    assert server.seen.total() == 4 * COUNT + 1


@pytest.mark.slow
def test_python_takes_a_list_and_may_detach(files, server):
    typed("submit", files[0])
    allowance = Allowance(server)
    assert batchgen.submit(files, detach=True).name == "judge"
    allowance.release()
    assert [step.state for step in batchgen.wait(files).steps] == ["succeeded"] * 3
    assert_whole(files)


def test_plan_does_not_take_a_records_pieces_for_duplicate_ids(files):
    typed("submit", *files[:2])
    judge, polish = (
        json.loads(typed("plan", file, "--json", "--set", "input.where=id")) for file in files[1:]
    )
    assert judge["records"] == polish["records"] == 2 * COUNT
    assert judge["duplicate_ids"] == polish["duplicate_ids"] == 0


@pytest.mark.slow
def test_a_chain_in_a_bucket_runs_only_what_is_new(tmp_path, files, server, minio, bucket):
    for file, source in zip(files, (None, "write", "judge"), strict=True):
        job = yaml.safe_load(file.read_text())
        job["output"] = {"path": f"{bucket}/{file.stem}", "storage_options": minio}
        if source:
            job["input"] |= {"path": f"{bucket}/{source}", "storage_options": minio}
        file.write_text(yaml.safe_dump(job))
    typed("submit", *files)
    assert_whole(files)
    write_jsonl(tmp_path / "in/b.jsonl", [{"id": "late", "question": "late"}])
    typed("submit", *files)
    assert "P late/1/0" in texts_of(files[2]) and server.seen.total() == 4 * (COUNT + 1)
