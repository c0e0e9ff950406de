"""The direct path against vLLM's serving code, over an accelerator that answers from token ids."""

import asyncio
import json
from collections import Counter
from unittest import mock

import pytest

from batchgen.engines.base import DirectResponse
from batchgen.engines.vllm import settings as vllm_settings
from batchgen.records import Request
from tests.support import both_paths, simulated
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts, rows_of, wait_for
from tests.support.offline import CHAT_MODEL, EMBEDDING_MODEL
from tests.support.shared_engine import running

pytestmark = [pytest.mark.slow, pytest.mark.vllm]
# No other vocabulary can spell the labels.
only_byte_level = pytest.mark.parametrize("kind", ["byte-level BPE"], indirect=True, scope="class")


class TestEachTokenizer:
    @pytest.fixture(scope="class", params=simulated.TOKENIZERS)
    @staticmethod
    def kind(request):
        return request.param

    @pytest.fixture(scope="class")
    @staticmethod
    def engine(kind, tmp_path_factory):
        folder = tmp_path_factory.mktemp("simulated")
        model, section = simulated.model_section(folder, kind), simulated.engine_section(folder)
        with running(make_job(folder, model=model, engine=section)) as engine:
            yield engine

    @pytest.mark.parametrize("task", ["chat", "completion"])
    def test_both_paths_give_the_same_rows(self, engine, kind, tmp_path, task):
        # Only the byte-level vocabulary can spell everything that the grammars ask for.
        records = both_paths.records(task, simulated.TOKENIZERS[kind][1], "BPE" in kind)
        direct, served, left = both_paths.answer(engine, tmp_path, records, task=task)
        for record, ours, theirs in zip(records, direct, served, strict=True):
            assert ours == theirs, record
        assert left == both_paths.LEFT_TO_SERVING
        endings = Counter(row["finish_reason"] for row in direct if row["status"] == "ok")
        assert endings["stop"] > 8 and endings["length"] > 64
        assert len({row["text"] for row in direct}) > 100
        assert any('"repetition"' in str(row["response"]).replace("'", '"') for row in direct)

    @pytest.mark.parametrize("task", ["chat", "completion"])
    def test_both_paths_agree_at_the_edge_of_the_context(self, engine, tmp_path, task):
        records = [
            {"prompt": " ".join(["the"] * words), "params": {"max_tokens": limit}}
            for words in range(2026, 2051)
            for limit in (6, None)
        ]
        direct, served, left = both_paths.answer(engine, tmp_path, records, task=task)
        assert direct == served and 0 < left < len(records)
        assert {row["error_code"] for row in direct} >= {None, "context_length"}

    @pytest.mark.parametrize("task", ["chat", "completion"])
    @only_byte_level
    def test_a_choice_ends_once_it_is_decided(self, engine, tmp_path, task):
        rows = both_paths.check_choices(engine, tmp_path, 8, task)
        assert {row["error_code"] for row in rows} == {None, "bad_output"}
        assert {"negative", "neutral", "yes", "yes, but"} <= {row["text"] for row in rows}

    @only_byte_level
    def test_an_undecided_first_token_is_not_drawn_again(self, engine, tmp_path):
        feed = engine.engine._direct.feed
        request = {"choices": ["positive", "negative", "neutral"], "params": {"temperature": 1}}
        with mock.patch.object(feed, "run", wraps=feed.run) as run:
            engine.answer(tmp_path, prompts(40), **request)
        sent = {call.args[0].request_id: call.args[0].sampling_params for call in run.mock_calls}
        firsts = {name: sent[name].seed for name in sent if name.endswith("-first")}
        again = [name for name in sent if f"{name}-first" in firsts]
        assert len(set(firsts.values())) == 40 and None not in firsts.values()
        assert 0 < len(again) < 40
        for name in again:
            assert sent[name].seed == firsts[f"{name}-first"]

    @only_byte_level
    def test_a_stop_string_still_cuts_a_choice(self, engine, tmp_path):
        request = {"choices": ["yes, but", "no, but"], "params": {"stop": ","}}
        direct, served, _ = both_paths.answer(engine, tmp_path, prompts(8), **request)
        assert direct == served

    def test_once_there_are_many_shapes_only_those_that_recur_are_learnt(self, engine, tmp_path):
        heats = [0.11, 0.12, 0.13, 0.13, 0.13]
        records = [{"prompt": f"{n}", "params": {"temperature": t}} for n, t in enumerate(heats)]
        engine.answer(tmp_path / "first", prompts(1), params={"max_tokens": 1})
        with mock.patch(
            "batchgen.engines.vllm.direct.path._MAX_SHAPES", len(engine.engine._direct._patterns)
        ):
            direct, served, left = both_paths.answer(
                engine, tmp_path, records, params={"max_tokens": 1}
            )
        assert direct == served and left == 3

    def test_cached_tokens_are_counted_alike(self, engine, tmp_path):
        record = {"prompt": "The parcel is late. " * 20, "params": {"max_tokens": 1}}
        [cold], [warm] = (engine.answer(tmp_path / name, [record]) for name in "ab")
        with mock.patch.object(engine.engine, "_direct", None):
            [served] = engine.answer(tmp_path / "c", [record])
        assert cold["cached_tokens"] < 64 < warm["cached_tokens"] == served["cached_tokens"]

    @pytest.mark.parametrize("params", [{}, {"logprobs": True}, {"echo": False}])
    def test_no_prefix_is_shared_between_salts(self, engine, tmp_path, params):
        def cached(number, salt):
            own = {"max_tokens": 1, "cache_salt": salt} | params
            record = {"prompt": f"{params} The order is lost. " * 20, "params": own}
            return engine.answer(tmp_path / str(number), [record])[0]["cached_tokens"]

        first, other, again = map(cached, range(3), [f"{name}{params}" for name in "aba"])
        assert first == other == 0 and again > 64

    @pytest.mark.parametrize("path", ["direct", "serving"])
    @pytest.mark.parametrize("kind_name", ["likelihood", "completion_labels"])
    def test_log_probabilities_are_cached_under_their_salt(
        self, engine, monkeypatch, path, kind_name
    ):
        def send(kind_name, **fields):
            body = {"model": engine.config.model.name, "prompt": prompt} | fields
            return engine.call(engine.send(Request(kind_name, body)))

        def cached(**salt):
            usage = send("completion", max_tokens=1, **salt)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        if path == "serving":
            monkeypatch.setattr(engine.engine, "_direct", None)
        prompt = f"{kind_name} by {path}. {'The order is lost. ' * 20}So:"
        endings = {"continuation": " yes", "structured_outputs": {"choice": [" yes", " no"]}}
        response = send(kind_name, cache_salt="a", **endings)
        assert isinstance(response, DirectResponse) == (path == "direct")
        assert cached() == 0
        assert cached(cache_salt="a") > 64

    def test_a_cancelled_request_leaves_the_engine(self, engine):
        async def cancel():
            body = {"model": engine.config.model.name, "prompt": "Rhine", "ignore_eos": True}
            sending = asyncio.create_task(engine.send(Request("completion", body)))
            await asyncio.to_thread(wait_for, lambda: feed.steps > before)
            sending.cancel()

        feed, log = engine.engine._direct.feed, engine.config.engine.args["additional_config"]
        with open(log["step_log"]) as steps:
            before, _ = feed.steps, steps.read()
            asyncio.run(cancel())
            wait_for(lambda: not engine.engine._ranks[0].running)
            assert 0 < len(steps.readlines()) < 1500  # its whole answer would take 2,000


def test_both_paths_give_the_same_vectors(tmp_path):
    texts = [text[-250:] for text in both_paths.texts(["[SEP]"])]
    params = [{}, {"add_special_tokens": False}, {"use_activation": False}]
    records = [{"prompt": text, "params": params[n % 3]} for n, text in enumerate(texts)]
    records += [{"prompt": f"{'the parcel ' * 40}{text[-30:]}"} for text in texts]
    left_to_serving = [
        {"prompt": "word " * 300},
        {"prompt": "word " * 300, "params": {"truncate_prompt_tokens": 9}},
        {"prompt": "Rhine", "params": {"encoding_format": "base64"}},
        {"prompt": "Rhine", "params": {"dimensions": 3}},
        {"prompt": ["Po", "Elbe"]},
    ]
    section = simulated.engine_section(tmp_path, "110M")
    with running(make_job(tmp_path, model=EMBEDDING_MODEL, engine=section)) as engine:
        direct, served, left = both_paths.answer(
            engine, tmp_path, records + left_to_serving, task="embedding"
        )
    assert direct == served and left == len(left_to_serving)
    assert len({json.dumps(row["embedding"]) for row in direct}) > len(texts)


def test_a_record_that_kills_or_hangs_the_engine_is_found_on_the_direct_path(tmp_path, forked_vllm):
    from tests.support.fragile_accelerator import HANGS, KILLS, Fragile

    fatal = [{"prompt": "Rhine", "params": {"seed": seed}} for seed in (KILLS, HANGS)]
    executor = f"{Fragile.__module__}.Fragile"
    job = make_job(
        tmp_path,
        prompts(2) + fatal,
        model=CHAT_MODEL,
        request={"params": {"max_tokens": 2}},
        engine=simulated.engine_section(tmp_path, distributed_executor_backend=executor),
        retry={"stall_timeout_s": 3},
    )
    summary = submit(job, engine=None)
    assert [row["error_code"] for row in rows_of(job)] == [None] * 2 + ["engine_crash"] * 2
    assert summary.paths.direct == 2


@pytest.mark.parametrize("why", ["it is turned off", "the release is not known"])
def test_everything_takes_the_serving_code_if(tmp_path, monkeypatch, forked_vllm, why):
    sections = {"request": {"params": {"max_tokens": 2}}, "model": CHAT_MODEL}
    if why == "it is turned off":
        sections["optimize"] = {"direct": False}
    else:
        monkeypatch.setattr(vllm_settings, "installed_version", lambda: "0.34.1+cpu")
    job = make_job(tmp_path, prompts(3), engine=simulated.engine_section(tmp_path), **sections)
    summary = submit(job, engine=None)
    assert (summary.records.ok, summary.paths.direct, summary.paths.serving) == (3, 0, 3)
