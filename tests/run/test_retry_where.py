"""`retry --where`, and the replies that a mended program is given."""

import io
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.errors import LimitError
from batchgen.render import windows
from batchgen.state import lease
from batchgen.state.output import Output
from tests.programs.support import Engines, program_job
from tests.support.faults import Memory, Recording
from tests.support.in_process import retry, submit, typed
from tests.support.jobs import job_file, make_job, prompts, rows_of, write_jsonl
from tests.support.server import answer, error, prompt_of

CHECKING = """
    async def main(record, model):
        first = await model.chat(record["prompt"])
        second = await model.chat({second})
        checked_at = await model.run(time.time)
        passed = {check}
        return {{"passed": passed, "said": second.text, "checked_at": checked_at}}
"""


def checking(folder, check, second="first.text", records=None):
    return program_job(folder, CHECKING.format(check=check, second=second), records)


def with_bug(folder):
    return checking(folder, 'record["prompt"] not in ("p1", "p4")', records=prompts(6))


def answers_of(job):
    return [json.loads(row["text"]) for row in rows_of(job)]


def test_only_the_chosen_rows_run_again_and_an_error_replaces_no_answer(tmp_path, server):
    records = [record | {"stars": n} for n, record in enumerate(prompts(6))]
    engine = {"type": "openai", "base_url": server.url}
    output = {"path": "out", "max_failed_fraction": 1}
    job = job_file(tmp_path, [*records, {"stars": 9, "prompt": ""}], engine=engine, output=output)
    server.script = lambda body, tries: error(400, "No") if prompt_of(body) == "p0" else None
    typed("submit", job)
    server.script = lambda body, tries: {"p5": error(400, "No"), "p4": answer(body, "new")}.get(
        prompt_of(body)
    )
    printed = typed("retry", job, "--where", "stars > 3")
    assert [server.seen[record["prompt"]] for record in records] == [1, 1, 1, 1, 2, 2]
    assert [(row["text"], row["round"]) for row in rows_of(job)[3:6]] == [
        ("re: p3", 0),
        ("new", 1),
        ("re: p5", 0),
    ]
    assert "1 rows cannot be retried: no request could be made" in printed
    assert "The retry failed on 1 rows, which keep their earlier answers" in printed
    assert batchgen.status(job).rounds[0].where == "stars > 3"

    typed("retry", job, "--where", "stars > 3")
    assert server.seen["p4"] == 3


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--where", "txt == 'a'"], "Did you mean `text`?"),
        (["--where", "text =="], "not a valid expression"),
        (["--where", ""], "not a valid expression"),
        (["--where", "true", "--truncated"], "chooses the rows by itself"),
    ],
)
def test_a_wrong_expression_changes_nothing(tmp_path, options, said):
    submit(job := make_job(tmp_path, prompts(2)))
    engines = Engines()
    assert said in typed("retry", tmp_path / "job.yaml", *options, engine=engines, code=2)
    assert not engines.starts and (tmp_path / "out/_SUCCESS").exists()
    assert not batchgen.status(job).rounds


def test_another_where_gives_up_an_unfinished_one(tmp_path):
    submit(make_job(tmp_path, prompts(40)))
    job = make_job(tmp_path, limits={"max_tokens": 220}, engine={"max_concurrency": 1})
    with pytest.raises(LimitError):
        retry(job, where="true")
    summary = retry(make_job(tmp_path), engines := Engines(), where="false")
    assert not engines.sent and summary.state == "succeeded"
    assert "was given up, with 40 rows left" in summary.warnings[0]
    assert submit(job).records.ok == 40


def test_after_clean_it_says_that_the_requests_are_gone(tmp_path):
    submit(with_bug(tmp_path))
    typed("clean", tmp_path / "job.yaml")
    assert not list(tmp_path.glob("out/_state/replies/*"))
    printed = typed("retry", tmp_path / "job.yaml", "--where", "not answer.passed", code=2)
    assert "2 rows cannot be retried: `batchgen clean`" in printed


def test_a_mended_check_costs_no_request_and_runs_its_functions_afresh(tmp_path):
    submit(job := with_bug(tmp_path), Engines())
    before = answers_of(job)
    checking(tmp_path, "True")
    options = ("--where", "not answer.passed")
    printed = typed("retry", tmp_path / "job.yaml", *options, engine=(engines := Engines()))
    after = answers_of(job)
    assert not engines.sent and all(one["passed"] for one in after)
    assert [n for n in range(6) if after[n]["checked_at"] != before[n]["checked_at"]] == [1, 4]
    assert [one["said"] for one in after] == [one["said"] for one in before]
    assert "4 rows were made by earlier code" in printed
    assert submit(checking(tmp_path, "True")).records.by_earlier_code == 4
    assert retry(checking(tmp_path, "True"), where="round == 0").records.by_earlier_code == 0


def test_only_changed_requests_are_sent_and_their_replies_are_kept_too(tmp_path):
    submit(with_bug(tmp_path), Engines())
    job = checking(tmp_path, "True", second='first.text + "!"')
    retry(job, engines := Engines(), where="id == 'p1'")
    assert engines.sent == ["re: p1!"]
    retry(job, engines := Engines(), where="id == 'p1'")
    retry(with_bug(tmp_path), engines, where="id == 'p1'")
    assert not engines.sent


def test_fresh_asks_again_and_later_rounds_get_the_new_replies(tmp_path):
    submit(job := with_bug(tmp_path), Engines())
    other = Engines(lambda body: answer(body, "other"))
    typed("retry", tmp_path / "job.yaml", "--where", "id == 'p1'", "--fresh", engine=other)
    assert other.sent == ["p1", "other"]
    retry(job, engines := Engines(), where="id == 'p1'")
    assert not engines.sent and answers_of(job)[1]["said"] == "other"


def test_a_plain_retry_sends_only_the_request_that_failed_or_was_cut(tmp_path):
    def reply(body):
        if prompt_of(body) == "re: p0":
            raise batchgen.engines.InvalidRecord("No")
        return answer(body, finish_reason="length") if prompt_of(body) == "re: p1" else None

    source = """
        async def main(record, model):
            return (await model.chat((await model.chat(record["prompt"])).text)).text
    """
    submit(job := program_job(tmp_path, source, prompts(3)), Engines(reply))
    summary = retry(job, engines := Engines(), invalid=True, truncated=True)
    assert sorted(engines.sent) == ["re: p0", "re: p1"]
    assert (summary.records.ok, summary.records.truncated) == (3, 0)


def test_replies_follow_a_record_that_a_sync_moves(tmp_path):
    submit(job := with_bug(tmp_path), Engines())
    write_jsonl(tmp_path / "in/a.jsonl", prompts(6)[1:])
    submit(job, Engines(), sync_input=True)
    write_jsonl(tmp_path / "in/a.jsonl", prompts(6)[::-1])
    submit(job, engines := Engines(), sync_input=True)
    assert retry(checking(tmp_path, "True"), engines, where="true").rounds[0].records == 6
    assert not engines.sent


def test_the_replies_take_space_for_what_is_new_in_each_turn(tmp_path):
    source = """
        async def main(record, model):
            turns = []
            for _ in range(record["turns"]):
                turns.append({"role": "user", "content": os.urandom(500).hex()})
                turns.append((await model.chat(turns)).message)
            return "done"
    """

    def stored_bytes(turns):
        (folder := tmp_path / str(turns)).mkdir()
        submit(job := program_job(folder, source, [{"turns": turns}]), Engines())
        return sum(file.stat().st_size for file in Path(job.output.path).glob("_state/replies/*"))

    assert 8 < stored_bytes(40) / stored_bytes(4) < 11


def test_a_later_step_follows_the_replaced_rows(tmp_path):
    submit(first := make_job(tmp_path / "a", prompts(3)))
    (tmp_path / "b").mkdir()
    later = make_job(tmp_path / "b", input=first.output.path, request={"prompt": "{{ text }}"})
    submit(later)
    retry(first, Engines(lambda body: answer(body, "new")), where="id == 'p1'")
    submit(later)
    assert sorted(row["text"] for row in rows_of(later)) == ["re: new", "re: re: p0", "re: re: p2"]


def test_every_kill_runs_each_chosen_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 3)
    monkeypatch.setattr(lease, "SILENCE_S", 0)
    job, done = make_job(tmp_path, prompts(6)), Memory()
    submit(job, output=Output(job.output.path, done))
    where = "id in ['p1', 'p4']"  # they still match afterwards
    retry(job, output=Output(job.output.path, whole := Recording(done.objects)), where=where)
    killed = [state for state in whole.states if not any("ended-rounds" in url for url in state)]
    assert len(killed) > 6
    for store in map(Memory, killed):
        summary = retry(job, output=Output(job.output.path, store), where=where)
        files = [io.BytesIO(data) for url, (data, _) in store.objects.items() if "/results/" in url]
        rows = [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]
        assert [row["round"] for row in sorted(rows, key=lambda row: row["id"])] == [0, 1, 0] * 2
        assert summary.state == "succeeded"
