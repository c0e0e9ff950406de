import gzip
import json
import os

import pytest

import batchgen
from batchgen.engines import Engine, InvalidRecord, Misconfigured, TryAgain
from batchgen.errors import BatchgenError, UsageError
from batchgen.render import windows
from batchgen.state.documents import FORMAT_VERSION
from tests.support.in_process import Echo, LocalPool, retry, submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of, write_jsonl
from tests.support.server import answer, prompt_of


def no_engine(config):
    raise AssertionError("an engine was started")


def engine_that(decide):
    class Scripted(Engine):
        async def send(self, request):
            return decide(prompt_of(request.body), request.body) or answer(request.body)

    return Scripted


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_finished_job_starts_no_engine_and_ends_as_before(tmp_path):
    job = make_job(tmp_path, [*prompts(9), {"prompt": ""}])
    first = submit(job)
    again = submit(job, no_engine)
    assert (again.exit_code, again.state, again.records) == (
        3,
        "completed_with_errors",
        first.records,
    )
    assert not (tmp_path / "out" / "_SUCCESS").exists()
    assert batchgen.status(tmp_path / "out") == again


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.name", "other"),
        ("request.params.temperature", 0.7),
        ("input.id_column", "prompt"),
        ("input.keep", []),
        ("engine.args.quantization", "fp8"),
    ],
)
def test_what_decides_answers_may_not_change(tmp_path, key, value):
    submit(make_job(tmp_path, prompts(3)))
    before = snapshot(tmp_path / "out")
    with pytest.raises(UsageError, match=key):
        submit(batchgen.load_job(tmp_path / "job.yaml", {key: value}))
    assert snapshot(tmp_path / "out") == before


def test_a_failed_check_leaves_a_finished_job_finished(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise UsageError("the key is not set")

    job = make_job(tmp_path, prompts(3))
    finished = submit(job)
    write_jsonl(tmp_path / "in" / "b.jsonl", prompts(1))
    monkeypatch.setattr(LocalPool, "check", refuse)
    with pytest.raises(UsageError):
        submit(job)
    assert batchgen.status(job) == finished
    assert (tmp_path / "out" / "_SUCCESS").exists()


def test_capacity_may_change(tmp_path):
    submit(make_job(tmp_path, prompts(3)))
    changes = ["engine.replicas=4", "engine.args.max_model_len=99", "retry.max_attempts=9"]
    assert submit(batchgen.load_job(tmp_path / "job.yaml", changes), no_engine).exit_code == 0


def test_a_job_with_no_results_can_be_corrected(tmp_path):
    def unknown(prompt, body):
        raise Misconfigured("no such model")

    with pytest.raises(BatchgenError, match="no such model"):
        submit(make_job(tmp_path, prompts(3), model="typo"), engine_that(unknown))
    assert batchgen.status(tmp_path / "out").state == "interrupted"
    job = make_job(tmp_path, model="right")
    assert submit(job).model == "right"
    assert [row["model"] for row in rows_of(job)] == ["right"] * 3


def test_only_new_files_are_run_and_their_errors_are_not_diluted(tmp_path):
    job, sent = make_job(tmp_path, prompts(300)), []
    submit(job)
    write_jsonl(tmp_path / "in" / "0.jsonl", [{"prompt": "new"}, {"prompt": ""}])
    summary = submit(job, engine_that(lambda prompt, body: sent.append(prompt)))
    assert sent == ["Hi", "new"]
    assert (summary.records.total, summary.exit_code) == (302, 3)
    assert "files added last" in summary.warnings[0]
    assert not (tmp_path / "out" / "_SUCCESS").exists()


def test_a_changed_or_missing_file_is_refused_until_synced(tmp_path):
    job = make_job(tmp_path, prompts(20, "a"))
    write_jsonl(tmp_path / "in" / "b.jsonl", prompts(20, "b"))
    write_jsonl(tmp_path / "in" / "c.jsonl", prompts(20, "c"))
    submit(job)
    kept = [row for row in rows_of(job) if row["id"].startswith("c")]
    write_jsonl(tmp_path / "in" / "a.jsonl", prompts(20, "z"))
    (tmp_path / "in" / "b.jsonl").unlink()
    before = snapshot(tmp_path / "out")
    with pytest.raises(UsageError, match=r"(?s)a\.jsonl: changed.*b\.jsonl: gone.*--sync-input"):
        submit(job)
    assert snapshot(tmp_path / "out") == before
    assert submit(job, sync_input=True).records.total == 40
    assert_each_once(job, prompts(20, "z") + prompts(20, "c"))
    assert rows_of(job)[20:] == kept


def test_a_file_that_was_only_touched_is_the_same_file(tmp_path):
    job = make_job(tmp_path, prompts(3))
    submit(job)
    os.utime(tmp_path / "in" / "a.jsonl", (1, 1))
    assert submit(job, no_engine).exit_code == 0


def test_a_landing_folder_may_be_emptied(tmp_path):
    job = make_job(tmp_path, prompts(3), input={"path": "in", "allow_removed": True})
    submit(job)
    (tmp_path / "in" / "a.jsonl").unlink()
    assert submit(job, no_engine).records.ok == 3


@pytest.mark.parametrize("window", [100_000, 500])
def test_a_cut_file_is_named_after_the_others_and_runs_once_mended(tmp_path, monkeypatch, window):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", window)
    job, long = make_job(tmp_path, prompts(5)), [r | {"pad": "x" * 500} for r in prompts(2000, "g")]
    whole = gzip.compress("".join(json.dumps(record) + "\n" for record in long).encode())
    (tmp_path / "in" / "0.jsonl.gz").write_bytes(whole[:-100])
    for _ in range(2):
        with pytest.raises(BatchgenError, match=r"0\.jsonl\.gz: it is cut off"):
            submit(job)
    assert {record["id"] for record in prompts(5)} <= {row["id"] for row in rows_of(job)}
    assert not (tmp_path / "out" / "_SUCCESS").exists()
    (tmp_path / "in" / "0.jsonl.gz").write_bytes(whole)
    assert submit(job).exit_code == 0
    assert_each_once(job, prompts(5) + long)


def test_a_cut_file_may_be_removed_in_place_of_being_mended(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 500)
    job, long = make_job(tmp_path, prompts(5)), [r | {"pad": "x" * 500} for r in prompts(2000, "g")]
    whole = gzip.compress("".join(json.dumps(record) + "\n" for record in long).encode())
    (tmp_path / "in" / "0.jsonl.gz").write_bytes(whole[:-100])
    with pytest.raises(BatchgenError, match="cut off"):
        submit(job)
    assert len(rows_of(job)) > 5
    (tmp_path / "in" / "0.jsonl.gz").unlink()
    with pytest.raises(UsageError, match="--sync-input"):
        submit(job)
    assert submit(job, no_engine, sync_input=True).exit_code == 0
    assert_each_once(job, prompts(5))


def test_a_file_that_changes_while_it_is_read_gives_no_rows(tmp_path, monkeypatch):
    job, digest = make_job(tmp_path, prompts(5)), windows.digest
    monkeypatch.setattr(windows, "digest", lambda f, *at: os.utime(f.url, (1, 1)) or digest(f, *at))
    with pytest.raises(BatchgenError, match="changed or was removed while"):
        submit(job)
    assert rows_of(job) == []


def test_a_deleted_part_is_made_again(tmp_path):
    job = make_job(tmp_path, prompts(50))
    submit(job)
    next((tmp_path / "out" / "results").iterdir()).unlink()
    submit(job)
    assert_each_once(job, prompts(50))


def test_someone_elses_folder_is_left_alone(tmp_path):
    write_jsonl(tmp_path / "out" / "results" / "theirs.jsonl", prompts(1))
    before = snapshot(tmp_path / "out")
    with pytest.raises(UsageError, match="already holds other files"):
        submit(make_job(tmp_path, prompts(3)))
    assert snapshot(tmp_path / "out") == before


def test_a_newer_format_is_refused(tmp_path):
    job = make_job(tmp_path, prompts(1))
    submit(job)
    (tmp_path / "out" / "_state" / "job.json").write_text(
        json.dumps({"format_version": FORMAT_VERSION + 1})
    )
    for command in (submit, batchgen.status):
        with pytest.raises(UsageError, match="newer batchgen"):
            command(job)


def mixed_job(tmp_path):
    def decide(prompt, body):
        if prompt == "fails":
            raise TryAgain("no")
        if prompt == "refused":
            raise InvalidRecord("no")
        return answer(body, finish_reason="length") if prompt == "cut" else None

    records = [
        {"id": p, "prompt": p, "params": {"max_tokens": 2}}
        for p in ("fine", "fails", "cut", "refused", "")
    ]
    job = make_job(tmp_path, records, retry={"max_attempts": 1})
    submit(job, engine_that(decide))
    return job


@pytest.mark.parametrize(
    ("flags", "selected"),
    [
        ({}, {"fails"}),
        ({"truncated": True}, {"fails", "cut"}),
        ({"invalid": True}, {"fails", "refused"}),
    ],
)
def test_a_retry_changes_only_what_it_selects(tmp_path, flags, selected):
    job, limits = mixed_job(tmp_path), {}
    before = rows_of(job)
    noting = engine_that(lambda prompt, body: limits.update({prompt: body["max_tokens"]}))
    summary = retry(job, noting, params={"max_tokens": 99}, **flags)
    assert limits == {"Hi": 1} | dict.fromkeys(selected, 99)
    assert summary.rounds[0].params == {"max_tokens": 99}
    for old, new in zip(before, rows_of(job), strict=True):
        assert (new["round"], new["status"]) == (1, "ok") if old["id"] in selected else new == old


def test_a_retry_never_trades_an_answer_for_an_error(tmp_path):
    def refuse(prompt, body):
        if prompt != "Hi":
            raise InvalidRecord("too many tokens")

    job = mixed_job(tmp_path)
    cut = rows_of(job)[2]
    retry(job, engine_that(refuse), truncated=True)
    assert rows_of(job)[2] == cut


def test_a_round_with_a_bad_parameter_ends_and_can_be_made_good(tmp_path):
    def picky(prompt, body):
        if body.get("top_p") == 7:
            raise InvalidRecord("top_p is too high")

    job = mixed_job(tmp_path)
    assert retry(job, engine_that(picky), params={"top_p": 7}).rounds[0].pending == 0
    retry(job, engine_that(picky), invalid=True)
    assert (rows_of(job)[1]["status"], rows_of(job)[1]["round"]) == ("ok", 2)


def test_a_retry_with_nothing_to_do_starts_no_engine(tmp_path):
    job = make_job(tmp_path, prompts(3))
    with pytest.raises(UsageError, match="holds no batchgen job"):
        retry(job, no_engine)
    submit(job, Echo)
    assert retry(job, no_engine).warnings == ["There was nothing to retry."]


def test_identical_requests_run_once_unless_they_are_sampled(tmp_path):
    greedy = {"prompt": "greedy", "params": {"temperature": 0}}
    records, sent = [greedy, {"prompt": "sampled"}] * 3, []

    def cutting(prompt, body):
        sent.append(prompt)
        return answer(body, finish_reason="length")

    job = make_job(tmp_path, records)
    summary = submit(job, engine_that(cutting))
    assert (sent.count("greedy"), sent.count("sampled")) == (1, 3)
    assert [row["deduplicated"] for row in rows_of(job)[::2]] == [False, True, True]
    assert (summary.records.deduplicated, summary.tokens.prompt) == (2, 3 * 4)
    retry(job, engine_that(cutting), truncated=True, params={"temperature": 1})
    assert sent.count("greedy") == 1 + 3
    submit(make_job(tmp_path, output="off", optimize={"deduplicate": False}), engine_that(cutting))
    assert sent.count("greedy") == 4 + 3


def test_records_that_name_another_model_are_warned_of_once(tmp_path):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "x"}]}
    summary = submit(make_job(tmp_path, [{"body": body}] * 40))
    assert summary.warnings == ["40 records name another model; m was used instead."]
