"""`--format chat` writes the dialogue that a program returns, or that `--messages` names."""

import json

import pytest

import batchgen
from batchgen.errors import UsageError
from tests.exports.test_choosing import exported
from tests.programs.support import Engines, program_job
from tests.support.chains import step
from tests.support.in_process import submit, typed
from tests.support.jobs import make_job, prompts
from tests.support.server import answer, prompt_of
from tests.support.shared_engine import example

JUDGED = """
async def main(record, model):
    question = {"role": "user", "content": record["prompt"]}
    reply = await model.chat([question])
    await model.chat(f"Judge: {reply.text}")
    turns = [question, reply.message]
    return RETURNED
"""
TOOLS = [{"type": "function", "function": {"name": "track"}}]


def judged(folder, returned, engines=None):
    job = program_job(folder, JUDGED.replace("RETURNED", returned), prompts(2))
    assert submit(job, engines or Engines()).records.ok == 2
    return job


def chat(prompt):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": f"re: {prompt}"}]
    return {"messages": turns}


@pytest.mark.parametrize(
    ("returned", "options"),
    [
        ('{"messages": turns}', {}),
        ("turns", {}),
        ('{"dialogue": turns}', {"messages": "answer.dialogue"}),
    ],
)
def test_the_returned_turns_are_written_and_not_the_judges(tmp_path, returned, options):
    job = judged(tmp_path, returned)
    assert exported(job, tmp_path, format="chat", **options) == [chat("p0"), chat("p1")]


@pytest.mark.parametrize("returned", ['{"messages": turns}', "turns"])
def test_a_dialogue_with_an_earlier_turn_that_was_cut_is_left_out(tmp_path, returned):
    cutting = Engines(lambda body: prompt_of(body) == "p1" and answer(body, None, "length"))
    assert exported(judged(tmp_path, returned, cutting), tmp_path, format="chat") == [chat("p0")]


def test_with_no_turns_and_several_requests_nothing_is_guessed(tmp_path):
    job = judged(tmp_path, '{"messages": turns} if record["id"] == "p0" else {"passed": False}')
    for options in ([], ["--answer", "yes"], ["--prompt", "why"]):
        file = tmp_path / "a.jsonl"
        said = typed("export", job.output.path, file, "--format", "chat", *options, code=2)
        assert "p1" in said and "returned no `messages`" in said
        assert not file.exists()
    assert exported(job, tmp_path, format="chat", where="answer.messages") == [chat("p0")]
    assert len(exported(job, tmp_path, format="chat", prompt="{{ id }}", answer="yes")) == 2


@pytest.mark.parametrize("expression", ["input.answer.messages", "input.messages"])
def test_a_later_step_exports_the_programs_turns_and_tools(tmp_path, expression):
    judged(tmp_path, f'{{"messages": turns, "tools": {TOOLS}}}')
    submit(step(tmp_path, "later", "out", "Mark {{ answer.messages }}"))
    file = tmp_path / "a.jsonl"
    typed("export", tmp_path / "later", file, "--format", "chat", "--messages", expression)
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert lines == [chat("p0") | {"tools": TOOLS}, chat("p1") | {"tools": TOOLS}]


def test_a_judge_that_was_cut_short_does_not_cost_the_chat(tmp_path):
    def cut_the_judge(body):
        is_judge = prompt_of(body).startswith("Judge")
        return answer(body, finish_reason="length" if is_judge else "stop")

    job = judged(tmp_path, '{"messages": turns}', Engines(cut_the_judge))
    assert exported(job, tmp_path, format="chat") == [chat("p0"), chat("p1")]


def test_turns_may_be_a_field_and_mistakes_are_named(tmp_path):
    records = [
        {"id": "a", "prompt": "x", "turns": chat("a")["messages"]},
        {"id": "b", "prompt": "y", "turns": chat("b")["messages"][:1]},
    ]
    submit(job := make_job(tmp_path, records, request={"prompt": "{{ prompt }}"}))
    with pytest.warns(UserWarning, match="1 answers that are empty"):
        assert exported(job, tmp_path, format="chat", messages="input.turns") == [chat("a")]
    answered = exported(job, tmp_path, format="chat", messages="turns", answer="re: {{ id }}")
    assert answered == [chat("a"), chat("b")]
    for options, says in (
        ({"format": "chat", "messages": "input.turn"}, "Did you mean `turns`"),
        ({"format": "chat", "messages": "prompt"}, "must be a list"),
        ({"format": "chat", "messages": "{{ turns }}"}, "no braces"),
        ({"format": "chat", "messages": "turns", "prompt": "x"}, "Leave one out"),
        ({"messages": "turns"}, "need --format chat"),
    ):
        with pytest.raises(UsageError, match=says):
            batchgen.export(job, tmp_path / "b.jsonl", **options)


def test_the_example_that_asks_again_exports_only_the_answer_that_passed(tmp_path):
    def wordy_at_first(body):
        return answer(body, "Short." if len(body["messages"]) > 1 else "word " * 30)

    submit(job := example("ask-again", tmp_path), Engines(wordy_at_first))
    lines = exported(job, tmp_path, format="chat", where="answer.passed")
    assert {tuple(turn["content"] for turn in line["messages"][1:]) for line in lines} == {
        ("Short.",)
    }
