"""Exports that filter, keep the best and make chats; and two jobs held against each other."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import batchgen
from batchgen.cli.main import main
from batchgen.engines import Engine
from batchgen.errors import UsageError
from batchgen.render import windows
from batchgen.run.clean import clean_job
from batchgen.state import parts
from batchgen.state.documents import Scope
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from tests.support.chains import VERDICT, Script, step
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts, write_jsonl
from tests.support.server import answer, prompt_of


def exported(job, folder, **options):
    count = batchgen.export(job, folder / "a.jsonl", **options)
    lines = [json.loads(line) for line in (folder / "a.jsonl").read_text().splitlines()]
    assert count == len(lines)
    return lines


@pytest.fixture
def judged(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    records = [{"id": f"q{n}", "question": f"q{n}", "half": n % 2} for n in range(4)]
    write_jsonl(tmp_path / "in/a.jsonl", records)
    script = Script()
    script.failing = {"q1/2"}
    submit(step(tmp_path, "write", "in", "{{ question }}", params={"n": 3}), script)
    job = step(tmp_path, "judge", "write", "{{ item }}", each="texts", json_schema=VERDICT)
    submit(job, script)
    return job


@pytest.mark.parametrize(
    ("options", "items"),
    [
        ({"where": "answer.score > 1 and input.half == 0"}, ["q0/2", "q2/2"]),
        ({"where": "score > 1 and half"}, ["q3/2"]),
        ({"best": "answer.score"}, ["q0/2", "q1/1", "q2/2", "q3/2"]),
        ({"best": "score", "per": "input.half"}, ["q0/2", "q3/2"]),
        ({"best": "score", "per": "half", "where": "score < 2"}, ["q0/1", "q1/1"]),
        ({"where": "status != 'ok'"}, ["q1/2"]),
    ],
)
def test_rows_are_chosen(judged, tmp_path, options, items):
    assert sorted(row["item"] for row in exported(judged, tmp_path, **options)) == items


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({"where": "finished_at > '2026-12-29'"}, ["late", "noon"]),
        ({"where": "'2026-12-29T13:00:00+01:00' >= finished_at"}, ["early", "noon"]),
        ({"where": "finished_at == '2026-12-29 12:00'"}, ["noon"]),
        ({"where": "finished_at != '2026-12-29T12:00Z' and finished_at.day == 29"}, ["late"]),
        ({"best": "finished_at", "per": "status"}, ["late"]),
        ({"best": "born", "per": "status"}, ["noon"]),
    ],
)
def test_times_are_compared_and_ranked(tmp_path, options, ids):
    times = {"early": "2026-12-28T23:59Z", "late": "2026-12-29T18:00Z", "noon": "2026-12-29T12:00Z"}
    records = [{"id": id_, "prompt": id_, "born": f"200{n}-01-02"} for n, id_ in enumerate(times)]
    submit(job := make_job(tmp_path, records))
    output = Output.open(job.output)
    for name, info in Ledger(output).parts.items():
        rows = parts.read_rows(output, name)
        ended = pa.array([times[id_] for id_ in rows["id"].to_pylist()])
        at = rows.column_names.index("finished_at")
        rows = rows.set_column(at, "finished_at", ended.cast(rows.field(at).type))
        parts.publish(output, name, rows, Scope(info.snapshot, {}), info.round, info)
    assert [row["id"] for row in exported(job, tmp_path, **options)] == ids


def test_cells_of_a_csv_compare_as_the_same_values_from_jsonl(tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt,up,down,answer\na,x,10,9,False\nb,y,9,10,True\n")
    submit(job := make_job(tmp_path, input="a.csv"))
    for options, ids in (
        ({"where": "up > 9"}, ["a"]),
        ({"where": "answer == true"}, ["b"]),
        ({"where": "up > down and input.up > input.down"}, ["a"]),
        ({"where": "answer and input.answer"}, ["b"]),
        ({"best": "up", "per": "status"}, ["a"]),
    ):
        assert [row["id"] for row in exported(job, tmp_path, **options)] == ids


def test_a_request_made_again_after_clean_reads_its_cells_as_at_first(tmp_path):
    (tmp_path / "a.csv").write_text("id,text,loud\na,x,False\nb,y,True\n")
    request = {"prompt": "{{ text }}{% if loud %}!{% endif %}"}
    submit(job := make_job(tmp_path, input="a.csv", request=request))
    clean_job(Output.open(job.output))
    lines = exported(job, tmp_path, format="chat")
    assert [line["messages"][0]["content"] for line in lines] == ["x", "y!"]


def test_every_format_takes_the_same_choice(judged, tmp_path):
    batchgen.export(judged, f"{tmp_path}/parts/", best="score")
    assert sorted(pq.read_table(tmp_path / "parts")["score"].to_pylist()) == [1, 2, 2, 2]
    assert len(exported(judged, tmp_path, best="score", format="openai")) == 4


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"where": "answer.scor > 1"}, "Did you mean `score`"),
        ({"where": "score >"}, "--where is not a valid"),
        ({"where": "question > 1"}, "failed on this record"),
        ({"where": "finished_at > 'today'"}, "Invalid isoformat string: 'today'"),
        ({"best": "question"}, "needs numbers"),
        ({"best": "score", "per": "qestion"}, "Did you mean `question`"),
        ({"per": "id"}, "needs --best"),
        ({"prompt": "x"}, "--format chat"),
        ({"format": "chat", "answer": "{{ input.iten }}"}, "Did you mean `item`"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(judged, tmp_path, options, says):
    with pytest.raises(UsageError, match=says):
        exported(judged, tmp_path, **options)
    assert not (tmp_path / "a.jsonl").exists()


def test_the_best_candidates_become_chats(judged, tmp_path):
    turns = {"prompt": "{{ input.question }}", "answer": "{{ input.item }}"}
    lines = exported(judged, tmp_path, best="score", format="chat", **turns)
    assert sorted([turn["content"] for turn in line["messages"]] for line in lines) == [
        ["q0", "q0/2"],
        ["q1", "q1/1"],
        ["q2", "q2/2"],
        ["q3", "q3/2"],
    ]


@pytest.mark.parametrize("keep", [None, ["prompt"], []])
def test_a_chat_is_the_request_as_it_was_sent_and_its_answer(tmp_path, keep):
    request = {"system": "Be brief.", "prompt": "Say {{ prompt }}"}
    job = make_job(tmp_path, [*prompts(2), {}], input={"path": "in", "keep": keep}, request=request)
    submit(job)
    turns = [("system", "Be brief."), ("user", "Say p1"), ("assistant", "re: Say p1")]
    lines = exported(job, tmp_path, format="chat")
    assert lines[1:] == [{"messages": [{"role": a, "content": b} for a, b in turns]}]
    clean_job(Output.open(job.output))
    if keep == []:
        with pytest.raises(UsageError, match="`clean` removed"):
            exported(job, tmp_path, format="chat")
    else:
        assert exported(job, tmp_path, format="chat") == lines


def test_a_chat_keeps_its_tools_and_calls_and_a_vector_is_no_chat(tmp_path):
    calls, tools = (
        [{"id": "c", "function": {"name": "f", "arguments": "{}"}}],
        [{"type": "function"}],
    )

    class Calling(Engine):
        async def send(self, request):
            message = {"role": "assistant", "content": None, "tool_calls": calls}
            return {"choices": [{"message": message, "finish_reason": "tool_calls"}]}

    submit(job := make_job(tmp_path, [{"prompt": "Go", "tools": tools}]), Calling)
    (line,) = exported(job, tmp_path, format="chat")
    assert (line["tools"], line["messages"][1]["tool_calls"]) == (tools, calls)
    submit(job := make_job(tmp_path, prompts(1), output="v", request={"task": "embedding"}))
    with pytest.raises(UsageError, match="embedding task"):
        exported(job, tmp_path, format="chat", overwrite=True)


def answered(folder, name, answers, **sections):
    """`answers` are pairs of an id and what the engine says for it."""

    class Told(Engine):
        async def send(self, request):
            return answer(request.body, prompt_of(request.body))

    write_jsonl(folder / f"{name}.jsonl", [{"id": id_, "prompt": text} for id_, text in answers])
    submit(make_job(folder, input=f"{name}.jsonl", output=name, **sections), Told)
    return str(folder / name)


def test_labels_are_compared_by_id(tmp_path):
    price = {"price_per_million_tokens": {"prompt": 1e6}}
    first = [("1", "yes"), ("2", "yes"), ("2", "no"), ("3", "no"), ("4", "no"), ("a", "no")]
    second = [("b", "no"), ("4", ""), ("3", "yes\x1b"), ("2", " yes"), ("2", "no"), ("1", "no")]
    a, b = answered(tmp_path, "a", first, engine=price), answered(tmp_path, "b", second)
    found = json.loads(CliRunner().invoke(main, ["compare", a, b, "--json"]).stdout)
    assert [found[key] for key in ("shared", "compared", "agree", "agreement")] == [5, 4, 2, 0.5]
    assert found["confusion"]["yes"] == {"no": 1, "yes": 1, "yes\x1b": 0}
    assert [found[side]["only_examples"] for side in "ab"] == [["a"], ["b"]]
    assert [tuple(one.values()) for one in found["examples"]] == [
        ("1", "yes", "no"),
        ("3", "no", "yes\x1b"),
        ("4", "no", "(invalid: empty_prompt)"),
    ]
    assert (found["a"]["tokens"]["prompt"], found["b"]["cost"]) == (18, None)
    text = CliRunner().invoke(main, ["compare", a, b], color=True).stdout
    assert "2 of the 4 records" in text and "Records only in B: 1," in text and "\x1b" not in text


def test_json_agrees_in_any_order_and_free_text_has_no_table(tmp_path):
    a = answered(tmp_path, "a", [("1", '{"a": 1, "b": 2}'), ("2", "long " * 20)])
    b = answered(tmp_path, "b", [("1", '{"b":2,"a":1}'), ("2", "long " * 21)])
    found = batchgen.compare(a, b)
    assert (found.agree, found.confusion, len(found.examples)) == (1, None, 1)


def test_scores_and_vectors_agree_when_they_are_close(tmp_path):
    def run(name, task, values):
        class Told(Engine):
            async def send(self, request):
                value = values.get(request.body.get("text_2") or request.body["input"], 1)
                return {"data": [{"score": value, "embedding": [1, value]}]}

        records = [record | {"query": "q"} for record in prompts(2)]
        submit(job := make_job(tmp_path, records, output=name, request={"task": task}), Told)
        return job

    for task, key, mean in (
        ("score", "mean_score_difference", 1),
        ("embedding", "mean_cosine", 0.5),
    ):
        a, b = run(f"{task}-a", task, {}), run(f"{task}-b", task, {"p0": 1.001, "p1": -1})
        found = batchgen.compare(a, b)
        assert (found.agree, getattr(found, key)) == (1, pytest.approx(mean, abs=0.01))


def test_the_report_shows_labels_and_the_spread_of_scores(judged, tmp_path):
    labels = [(str(n), "<b>yes</b>" if n else "no") for n in range(4)]
    labelled = answered(tmp_path, "a", labels, request={"choices": ["<b>yes</b>", "no"]})
    for where, shown in (
        (labelled, ["&lt;b&gt;yes&lt;/b&gt;</span>", "3 · 75%", "1 · 25%"]),
        (judged.output.path, ["answer.score; mean 0.909", "0 to 0.1: 4", "1.9 to 2: 3"]),
    ):
        CliRunner().invoke(main, ["report", where, str(tmp_path / "a.html"), "--overwrite"])
        page = (tmp_path / "a.html").read_text()
        assert [text for text in shown if text not in page] == []
