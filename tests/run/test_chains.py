"""One job's results as the next one's records, while the first goes on changing."""

import json
import random
import shutil

import pytest

import batchgen
from batchgen.chain.checks import check_chain, takes_up_failures
from batchgen.errors import BatchgenError, UsageError
from batchgen.render import windows
from batchgen.run.clean import clean_job
from batchgen.state.output import Output
from tests.support.chains import VERDICT, Script, step, texts_of
from tests.support.faults import Faulty
from tests.support.in_process import LocalPool, retry, submit
from tests.support.jobs import make_job, rows_of, write_jsonl


def questions(folder, name="a", count=3):
    records = [{"id": f"{name}{n}", "question": f"{name}{n}"} for n in range(count)]
    write_jsonl(folder / "in" / f"{name}.jsonl", records)


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def chain(tmp_path):
    questions(tmp_path)
    return (
        step(tmp_path, "write", "in", "{{ question }}", params={"n": 2}),
        step(tmp_path, "judge", "write", "J {{ item }}", each="texts", json_schema=VERDICT),
        step(tmp_path, "polish", "judge", "P {{ input.item }}", where="answer.score > 0"),
    )


def run(chain, script, **options):
    return [submit(job, script, **options) for job in chain]


def test_fields_and_the_id_are_at_hand_three_steps_later(tmp_path, chain, script):
    prompt = "{{ id }} {{ input.question }} {{ input.answer.score }} {{ input.item_index }}"
    run([*chain, last := step(tmp_path, "last", "polish", prompt)], script)
    assert texts_of(chain[2]) == [f"P a{n}/1/0" for n in range(3)]
    assert texts_of(last) == [f"a{n} a{n} 1 1/0" for n in range(3)]
    assert sorted(row["id"] for row in rows_of(last)) == ["a0", "a1", "a2"]
    assert all("response" not in row["input"] for row in rows_of(last))


def test_a_field_that_a_later_one_hides_is_one_step_further_back(tmp_path, script):
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": "doc", "input": "own"}])
    first = step(tmp_path, "one", "in", "{{ text }}")
    second = step(tmp_path, "two", "one", "{{ input.input }} {{ text }}")
    third = step(tmp_path, "three", "two", "{{ input.text }} {{ input.input.text }}")
    run([first, second, third], script)
    assert texts_of(second) + texts_of(third) == ["own doc/0/0", "doc/0 doc/0"]
    batchgen.export(second, tmp_path / "a.jsonl")
    row = json.loads((tmp_path / "a.jsonl").read_text())
    assert (row["input_text"], row["one_text"]) == ("doc", "doc/0")


def test_new_input_runs_only_its_own_records_in_every_step(tmp_path, chain, script):
    run(chain, script)
    script.take()
    run(chain, script)
    assert script.take() == []
    questions(tmp_path, "b", 1)
    run(chain, script)
    assert script.take() == ["J b0/0", "J b0/1", "P b0/1", "b0"]


def test_a_failed_row_is_counted_and_left_out_until_it_is_retried(chain, script):
    script.failing = {"a1"}
    _, judged, _ = run(chain, script)
    assert (judged.records.total, judged.records.failed_upstream) == (4, 1)
    assert "1 rows of the earlier job are not ok" in judged.warnings[0]
    script.take()
    retry(chain[0], script)  # it fails again
    run(chain, script)
    assert script.take() == ["a1"]
    script.failing = set()
    _, judged, polished = run(chain, script, retry=batchgen.api.Selection())
    assert script.take() == ["J a1/0", "J a1/1", "P a1/1", "a1"]
    assert (judged.records.total, judged.records.failed_upstream, polished.records.ok) == (6, 0, 3)


@pytest.mark.parametrize("cleaned", [False, True])
def test_a_replaced_answer_replaces_what_was_made_of_it(chain, script, cleaned):
    script.cutting = {"a1"}
    run(chain, script)
    for job in chain[1:] if cleaned else ():
        clean_job(Output.open(job.output))
    script.cutting, script.version = set(), "v"
    retry(chain[0], script, truncated=True, params={"n": 3})
    script.take()
    _, judged, polished = run(chain, script)
    assert script.take() == ["J a1v/0", "J a1v/1", "J a1v/2", "P a1v/1", "P a1v/2"]
    assert texts_of(chain[2]) == ["P a0/1/0", "P a1v/1v/0", "P a1v/2v/0", "P a2/1/0"]
    assert [(s.records.total, s.records.pending) for s in (judged, polished)] == [(7, 0), (4, 0)]


def test_a_filter_on_the_status_takes_the_rows_that_failed(tmp_path, chain, script):
    second = step(tmp_path, "other", "write", "O {{ input.question }}", where="status != 'ok'")
    script.failing = {"a0", "a1"}
    assert run([chain[0], second], script)[1].warnings == []
    script.failing = {"a0"}
    retry(chain[0], script)
    submit(second, script)
    assert texts_of(second) == ["O a0/0"]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
)
def test_any_history_ends_as_a_chain_that_ran_once_would(
    tmp_path, chain, script, monkeypatch, seed
):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 5)
    dice, names, takes_cut = random.Random(seed), ["a"], bool(seed % 2)
    judge = batchgen.load_job(tmp_path / "judge.yaml", {"input.allow_cut": takes_cut})
    chain, killed = (chain[0], judge, chain[2]), []
    script.cutting = {f"{name}{n}" for name in "abcdefg" for n in range(3) if dice.random() < 0.4}
    for turn, name in enumerate("bcdefg"):
        script.failing = {f"{n}{dice.randrange(3)}" for n in names[1:]} | {f"J a{turn}/1"}
        questions(tmp_path, name)
        names.append(name)
        if dice.random() < 0.4:
            (tmp_path / "in" / f"{names.pop(1)}.jsonl").unlink()
        submit(chain[0], script, sync_input=True)
        script.version = "v" * (turn + 1)
        retry(chain[0], script, truncated=dice.random() < 0.5)
        for job in chain[1:]:
            output = Output.open(job.output)
            output.storage = Faulty(output.storage, at=dice.randrange(10, 130))
            try:
                submit(job, script, output)
            except BatchgenError:
                assert output.storage.struck.is_set()
                shutil.rmtree(output.leases, ignore_errors=True)
                killed.append(job)
                break
    assert len(killed) >= 2
    script.failing = set()
    summaries = run(chain, script, retry=batchgen.api.Selection())
    rows = rows_of(chain[0])
    assert len(rows) == 3 * len(names)
    whole = [row for row in rows if takes_cut or row["finish_reason"] == "stop"]
    written = sorted(text for row in whole for text in row["texts"])
    assert len(written) == 2 * len(whole)
    assert summaries[1].records.cut_upstream == len(rows) - len(whole)
    assert sorted(json.loads(row["input"])["item"] for row in rows_of(chain[1])) == written
    polished = [text.rpartition("/")[0].rstrip("v") for text in texts_of(chain[2])]
    assert sorted(polished) == [f"P {text}" for text in written if text.endswith("1")]
    assert [s.records.total for s in summaries] == [len(rows_of(job)) for job in chain]


@pytest.mark.parametrize("path", ["write", "write/results", "write/results/*.parquet"])
@pytest.mark.parametrize("has_parts", [False, True])
def test_an_unfinished_output_is_refused(tmp_path, chain, script, path, has_parts):
    if has_parts:
        submit(chain[0], script)
    questions(tmp_path, "b")
    with pytest.raises(BatchgenError, match="max_tokens"):
        settings = {"limits.max_tokens": 1 + 25 * has_parts, "engine.max_concurrency": 1}
        submit(batchgen.load_job(tmp_path / "write.yaml", settings), script)
    with pytest.raises(UsageError, match="is not finished"):
        submit(step(tmp_path, "next", path, "{{ text }}"), script)


def test_an_output_that_was_made_anew_is_not_taken_for_the_old_one(tmp_path, chain, script):
    run(chain, script)
    shutil.rmtree(tmp_path / "write")
    script.version = "v"
    submit(chain[0], script)
    with pytest.raises(UsageError, match="--sync-input"):
        submit(chain[1], script)
    run(chain, script, sync_input=True)
    assert texts_of(chain[2]) == [f"P a{n}v/1v/0" for n in range(3)]


MISTAKES = [
    ("judge", {"prompt": "{{ input.qestion }}"}, r"`input.qestion`.*Did you mean `question`"),
    ("judge", {"prompt": "{{ question }}"}, r"Did you mean `input.question`"),
    (
        "judge",
        {"prompt": "{% if answer.why %}x{% endif %}"},
        r"`answer.why`.*\n`answer` has: score",
    ),
    ("judge", {"prompt": "x", "where": "answer['scor'] > 3"}, r"input.where uses `answer.scor`"),
    ("judge", {"prompt": "x", "each": "answer"}, "needs a list"),
    ("judge", {"prompt": "{{ item }}"}, r"Did you mean `input.item`"),
    ("judge", {"prompt": None}, "hold no prompt"),
    ("write", {"prompt": "{{ answer.score }}"}, "request.json_schema"),
    ("write", {"prompt": "{{ score }}"}, "`score`"),
    ("write", {"prompt": "x", "task": "score"}, "request.query uses `query`"),
]


@pytest.mark.parametrize(("source", "options", "says"), MISTAKES)
def test_a_field_that_is_not_produced_is_refused_before_and_after(
    tmp_path, chain, script, source, options, says
):
    wrong = step(tmp_path, "wrong", source, **options)
    with pytest.raises(UsageError, match=f"^wrong: .*{says}"):
        check_chain([*chain, wrong], LocalPool(None))
    run(chain[:2], script)
    with pytest.raises(UsageError, match=says):
        submit(wrong, script)


def test_what_is_produced_passes_however_rare_and_however_it_is_used(tmp_path, chain):
    write_jsonl(tmp_path / "in/b.jsonl", [{"question": "x"}] * 500 + [{"question": "x", "note": 1}])
    prompt = "{{ input.note or text.strip() }} {{ input.get('x') }} {{ record['id'] }}"
    prompt += "{{ input.question.a }}"
    check_chain([*chain, step(tmp_path, "last", "polish", prompt)], LocalPool(None))
    assert not (tmp_path / "write").exists()


def test_steps_out_of_order_or_in_one_place_are_refused(chain):
    with pytest.raises(UsageError, match="Name that job file first"):
        check_chain(chain[::-1], LocalPool(None))
    with pytest.raises(UsageError, match="same place"):
        check_chain([chain[0], chain[0]], LocalPool(None))


def test_each_makes_a_record_of_every_item(tmp_path):
    lists = [["a", "b"], [], '["c"]', None, "d"]
    records = [{"id": n, "order": {"lines": items}} for n, items in enumerate(lists)]
    summary = submit(
        job := make_job(tmp_path, records, input={"path": "in", "each": "order.lines"})
    )
    assert [(r["id"], r["row"], r["text"] or r["error_code"]) for r in rows_of(job)] == [
        ("0", 0, "re: a"),
        ("0", 1, "re: b"),
        ("2", 2, "re: c"),
        ("3", 3, "missing_field"),
        ("4", 4, "bad_request"),
    ]
    assert json.loads(rows_of(job)[1]["input"])["item_index"] == 1
    assert summary.records.total == 5


@pytest.mark.parametrize(
    ("value", "each", "says"),
    [
        (["a"], "tag", "Did you mean `tags`"),
        ("a", "tags", "needs a list"),
        ([], "tags", "no record"),
    ],
)
def test_a_mistake_in_each_is_refused(tmp_path, value, each, says):
    with pytest.raises(UsageError, match=says):
        submit(make_job(tmp_path, [{"tags": value}], input={"path": "in", "each": each}))


def test_cut_answers_are_left_out_and_counted_until_they_are_whole(tmp_path, chain, script):
    second = step(tmp_path, "next", "write", "N {{ input.question }}")
    script.cutting = {"a1"}
    summary = run([chain[0], second], script)[1]
    assert (texts_of(second), summary.records.cut_upstream) == (["N a0/0", "N a2/0"], 1)
    assert "input.allow_cut" in summary.warnings[0]

    allowing = batchgen.load_job(tmp_path / "next.yaml", {"input.allow_cut": True})
    with pytest.raises(UsageError, match=r"input\.allow_cut changed"):
        submit(allowing, script)
    script.cutting = set()
    retry(chain[0], script, truncated=True)
    assert (submit(second, script).records.cut_upstream, len(texts_of(second))) == (0, 3)


def test_only_cut_answers_are_refused_unless_the_job_asks_for_them(tmp_path, chain, script):
    script.cutting = {"a0", "a1", "a2"}
    submit(chain[0], script)
    with pytest.raises(UsageError, match=r"input\.allow_cut"):
        submit(step(tmp_path, "next", "write", "N {{ text }}"), script)
    allowing = batchgen.load_job(tmp_path / "next.yaml", {"input.allow_cut": True})
    asking = step(tmp_path, "longer", "write", "L {{ text }}", where="finish_reason == 'length'")
    assert [submit(job, script).records.ok for job in (allowing, asking)] == [3, 3]


def test_steps_with_nothing_to_do_succeed_and_run_what_comes_later(tmp_path, chain, script):
    second = step(tmp_path, "rescue", "write", "R {{ input.question }}", where="status != 'ok'")
    steps = [chain[0], second, step(tmp_path, "last", "rescue", "L {{ text }}")]
    assert [(s.exit_code, s.records.total) for s in run(steps, script)] == [(0, 3), (0, 0), (0, 0)]
    questions(tmp_path, "b")
    script.failing = {"b0"}
    run(steps, script)
    assert texts_of(steps[2]) == ["L R b0/0/0"]


@pytest.mark.parametrize(
    ("where", "takes"),
    [("status != 'ok'", True), ("error_code", True), ("status == 'ok'", False), (None, False)],
)
def test_a_chain_goes_on_after_failures_only_for_a_step_that_takes_them(
    tmp_path, chain, script, where, takes
):
    script.failing = {"a0"}
    submit(chain[0], script)
    later = step(tmp_path, "next", "write", "N {{ input.question }}", where=where)
    assert takes_up_failures(chain[0], [later]) is takes


def test_a_step_reads_nothing_of_an_output_but_its_results(tmp_path, chain, script):
    submit(chain[0], script)
    write_jsonl(tmp_path / "write/all.jsonl", [{"text": "an export"}])
    assert submit(step(tmp_path, "next", "write", "N {{ text }}"), script).records.total == 3
