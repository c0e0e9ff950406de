"""Every kind of text request, on real vLLM. The model is made up, unless an example needs sense."""

import asyncio
import json
import re
from contextlib import contextmanager

import pytest

import batchgen
from batchgen.errors import UsageError
from batchgen.records import Request
from tests.engines.test_contract import GREEDY, QUESTION, VllmContract
from tests.support import both_paths, chat_model
from tests.support.offline import CHAT_MODEL
from tests.support.shared_engine import example

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with chat_model.running_chat_model(tmp_path_factory.mktemp("model")) as engine:
        yield engine


@pytest.fixture
def real_model(shared_vllm):
    return shared_vllm.engine(CHAT_MODEL)


def response(row):
    assert row["status"] == "ok", row["error_message"]
    return json.loads(row["response"])


def choice(row):
    return response(row)["choices"][0]


def saying(text, **params):
    """A record that leaves the model no choice of words."""
    forced = {"structured_outputs": {"choice": [text]}, "temperature": 0, "max_tokens": 80}
    return QUESTION | {"params": forced | params}


def with_schema(schema, **params):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return QUESTION | {"params": {"response_format": wanted} | params}


class TestVllm(VllmContract):
    @contextmanager
    def holding_a_request(self, engine):
        before = engine.progress()
        yield {"max_tokens": 200, "ignore_eos": True}, lambda: engine.progress() > before + 2


def test_json_schema(real_model, tmp_path):
    rows = real_model.run(example("json-schema", tmp_path))
    answers = [json.loads(choice(row)["message"]["content"]) for row in rows]
    assert [list(answer) for answer in answers] == [["topic", "urgent"]] * 2


def test_regex(real_model, tmp_path):
    rows = real_model.run(example("regex", tmp_path))
    assert [bool(re.fullmatch("[1-5]/5", row["text"])) for row in rows] == [True, True]


def test_choices(real_model, tmp_path):
    rows = real_model.run(example("choices", tmp_path))
    assert [row["text"] in ("billing", "delivery", "other") for row in rows] == [True, True]


def test_a_records_own_bad_schema_is_one_invalid_row(engine, tmp_path):
    records = [
        with_schema({"type": "nonsense"}),
        with_schema({"type": "string", "pattern": "(?<=a"}),
        with_schema({"$ref": "#/$defs/absent"}),
        QUESTION | {"params": {"structured_outputs": {"regex": "(unclosed"}}},
        QUESTION,
    ]
    rows = engine.answer(tmp_path, records, params=GREEDY)
    assert [row["error_code"] for row in rows] == ["bad_request"] * 4 + [None]


@pytest.mark.parametrize(
    "settings",
    [
        {"json_schema": {"$ref": "#/$defs/absent"}},
        {"regex": "(unclosed"},
        {"params": {"presence_penalty": 9}},
    ],
)
def test_a_jobs_bad_setting_is_a_usage_error(engine, tmp_path, settings):
    with pytest.raises(UsageError, match="refuses the job's `request` settings"):
        engine.answer(tmp_path, [QUESTION], **settings)


def test_json_that_is_cut_short_fails_and_is_retried_only_if_sampled(engine, tmp_path):
    schema = {"type": "object", "properties": {"river": {"type": "string"}}, "required": ["river"]}
    records = [with_schema(schema, temperature=heat, max_tokens=2) for heat in (0, 1)]
    rows = engine.answer(tmp_path, records)
    assert [(r["error_code"], r["attempts"]) for r in rows] == [("bad_output", n) for n in (1, 3)]
    assert all(row["text"] for row in rows)


def test_a_named_tool_is_called(real_model, tmp_path):
    for row in real_model.run(example("tool-calls", tmp_path, model=CHAT_MODEL)):
        [call] = choice(row)["message"]["tool_calls"]
        assert call["function"]["name"] == "route"
        assert json.loads(call["function"]["arguments"])["team"] in ("billing", "delivery")


def test_a_tool_call_is_parsed_from_the_models_text(engine, tmp_path):
    said = '<tool_call>{"name": "map", "arguments": {"of": "Rhine"}}</tool_call>'
    tools = [{"type": "function", "function": {"name": "map", "parameters": {"type": "object"}}}]
    [row] = engine.answer(tmp_path, [saying(said, tools=tools)])
    [call] = choice(row)["message"]["tool_calls"]
    assert (row["finish_reason"], call["function"]["name"]) == ("tool_calls", "map")
    assert json.loads(call["function"]["arguments"]) == {"of": "Rhine"}


def test_reasoning_is_kept_apart_and_fails_if_cut(engine, tmp_path):
    records = [saying("Think of maps.</think>Rhine", max_tokens=most) for most in (32, 2)]
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    whole, cut = engine.answer(tmp_path, records, params=thinking)
    assert (whole["status"], whole["reasoning"], whole["text"]) == ("ok", "Think of maps.", "Rhine")
    assert (cut["status"], cut["error_code"]) == ("failed", "bad_output")


def test_several_samples_have_logprobs_and_repeat_with_their_seed(engine, tmp_path_factory):
    first, second = (engine.run(example("sampling", tmp_path_factory.mktemp("n"))) for _ in "12")
    assert [row["texts"] for row in first] == [row["texts"] for row in second]
    assert len(first[0]["texts"]) == len(set(first[0]["texts"])) == 3
    token = choice(first[0])["logprobs"]["content"][0]
    assert token["logprob"] < 0 and len(token["top_logprobs"]) == 2


def test_stop(engine, tmp_path):
    [row] = engine.answer(tmp_path, [saying("Rhine, Po; Elbe", stop=[";"])])
    assert (row["text"], row["finish_reason"]) == ("Rhine, Po", "stop")


def test_chat_template_arguments_reach_the_template(engine, tmp_path):
    persona = {"params": {"chat_template_kwargs": {"persona": "Be brief."}}}
    plain, brief = engine.answer(tmp_path, [QUESTION, QUESTION | persona], params=GREEDY)
    assert brief["prompt_tokens"] > plain["prompt_tokens"]


@pytest.mark.parametrize("task", ["chat", "completion"])
def test_a_prompt_has_exactly_one_start_token(engine, tmp_path, task):
    params = GREEDY | {"return_token_ids": True}
    [row] = engine.answer(tmp_path, [QUESTION], task=task, params=params)
    first, second, *_ = (response(row) if task == "chat" else choice(row))["prompt_token_ids"]
    assert first == chat_model.START_TOKEN != second


def test_the_truncation_example(engine, tmp_path):
    rows = engine.run(example("truncate", tmp_path))
    assert [(row["status"], row["prompt_truncated"]) for row in rows] == [("ok", True)] * 2


def test_a_cut_prompt_keeps_its_ends_and_the_chat_template(engine, tmp_path):
    records = [{"prompt": f"First{' word' * count} last."} for count in (20_000, 9)]
    params = GREEDY | {"return_token_ids": True}
    rows = engine.answer(tmp_path, records, params=params, on_overflow="truncate")
    cut, whole = (response(row)["prompt_token_ids"] for row in rows)
    assert len(cut) > 220 and (cut[:8], cut[-12:]) == (whole[:8], whole[-12:])


def test_a_record_picks_its_adapter(engine):
    """Its answer is the one that it gets alone, though it shares every step with all the others."""

    async def ask(model):
        body = {"model": model, "prompt": "Where is my parcel?", "ignore_eos": True} | GREEDY
        return (await engine.engine.send(Request("completion", body)))["choices"][0]["text"]

    async def together():
        await llm.pause_generation(mode="keep", clear_cache=False)
        asking = asyncio.gather(*map(ask, models))
        while len(feed._running) < len(models):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.5)  # for the last to reach the core
        await llm.resume_generation()
        return await asking

    llm, feed = engine.engine._llm, engine.engine._direct.feed
    models = [*chat_model.ADAPTERS, CHAT_MODEL]
    alone = [engine.call(ask(model)) for model in models]
    assert len(set(alone)) == len(models)
    engine.call(llm.reset_prefix_cache())
    assert engine.call(together()) == alone


def test_both_paths_give_the_same_greedy_answers(engine, tmp_path):
    texts = ["Name a river.", "Wie heißt 東京都?", f"{'Say yes. ' * 30}1", f"{'Say yes. ' * 30}12"]
    records = [{"prompt": text} for text in texts] + [QUESTION | {"model": "sales"}]
    for task in ("chat", "completion"):
        direct, served, left = both_paths.answer(
            engine, tmp_path / task, records, task=task, params=GREEDY | {"max_tokens": 6}
        )
        assert direct == served and left == 0
        assert all(row["status"] == "ok" and row["text"] for row in direct)


def test_the_adapter_example(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTER", engine.config.model.adapters["support"])
    adapted, plain = engine.run(example("lora", tmp_path))
    assert [(row["status"], row["model"]) for row in (adapted, plain)] == [
        ("ok", "support"),
        ("ok", engine.config.model.name),
    ]
    assert adapted["text"] != plain["text"]


def test_a_task_that_the_model_lacks_is_invalid(engine, tmp_path):
    line = {"url": "/v1/embeddings", "body": {"input": "Rhine"}}
    rows = engine.answer(tmp_path, [line, QUESTION], params=GREEDY)
    assert [row["error_code"] for row in rows] == ["bad_request", None]


def test_the_program_that_asks_again_makes_training_chats(real_model, tmp_path):
    job = example("ask-again", tmp_path)
    rows = real_model.run(job)
    assert batchgen.status(job).paths.serving == 0
    passed = [json.loads(row["text"])["tries"] for row in rows if json.loads(row["text"])["passed"]]
    batchgen.export(job, tmp_path / "training.jsonl", format="chat", where="answer.passed")
    chats = [json.loads(line)["messages"] for line in (tmp_path / "training.jsonl").open()]
    assert passed and [len(chat) for chat in chats] == [2] * len(passed)
    assert all(0 < len(chat[-1]["content"].split()) <= 25 for chat in chats)
