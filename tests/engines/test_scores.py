"""Scores, likelihoods, probabilities and transcriptions on real models, by every way to vLLM."""

import json
import math
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import pytest

import batchgen
from batchgen.engines.vllm.settings import cpu_dtype
from tests.support import both_paths, references
from tests.support.jobs import ROOT, make_job
from tests.support.offline import CHAT_MODEL, RERANKER, SPEECH_MODEL
from tests.support.shared_engine import SMALL, example, running
from tests.support.vllm_forks import forked_server

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

QUERY = "How long is the Rhine?"
PASSAGES = ["The Rhine is about 1,230 km long.", "Bread needs yeast.", "Zürich 東京 [SEP] rivers"]
_ARGS = {
    SPEECH_MODEL: {"max_model_len": 448, "dtype": cpu_dtype()},
    # With small blocks, the requests for a prompt's labels find most of it in the cache.
    CHAT_MODEL: {"block_size": 32},
}


@contextmanager
def started(folder, model, way, **request):
    """`way` is `vllm`, or `openai` for vLLM's own server."""
    args = SMALL | _ARGS.get(model, {})
    with ExitStack() as stack:
        section = {"args": args}
        if way == "openai":
            base_url = stack.enter_context(forked_server(model, args))
            section = {"type": "openai", "base_url": base_url}
        job = make_job(folder, model=model, engine=section, request=request)
        yield stack.enter_context(running(job))


def answers(engine, folder, records, *, left=0, **request):
    """Yields the rows of each path that the engine has. So many are `left` by the direct one."""
    has_direct = hasattr(engine.engine, "_direct")
    for name in ("direct", "served") if has_direct else ("server",):
        off = (
            mock.patch.object(engine.engine, "_direct", None) if name == "served" else nullcontext()
        )
        with off:
            rows = engine.answer(folder / name, records, **request)
        if name == "direct":
            assert batchgen.status(folder / name / "out").paths.serving == left
        yield rows


def line(url, **body):
    return {"url": url, "body": body}


def shares(row):
    return [one["probability"] for one in row["probabilities"]]


@pytest.mark.parametrize("way", ["vllm", "openai"])
def test_a_reranker_gives_the_reference_scores(tmp_path, shared_vllm, way):
    wanted = [references.logits(RERANKER, QUERY, text).item() for text in PASSAGES]
    records = [{"query": QUERY, "passage": text} for text in [*PASSAGES, "word " * 300]]
    lines = [
        line("/v1/score", text_1=QUERY, text_2=PASSAGES[0]),
        line("/score", queries=QUERY, documents=PASSAGES),
        line("/v1/rerank", query=QUERY, documents=PASSAGES[::-1], top_n=2),
        line("/v1/score", text_1=[QUERY] * 2, text_2=PASSAGES),
    ]
    if way == "vllm":
        starting = nullcontext(shared_vllm.engine(RERANKER))
    else:
        starting = started(tmp_path, RERANKER, way)
    with starting as engine:
        for *rows, long in answers(engine, tmp_path, records, left=1, task="score"):
            assert [row["score"] for row in rows] == pytest.approx(wanted, rel=0.01)
            assert long["error_code"] == "context_length"
        for one, several, ranked, odd in answers(engine, tmp_path / "lines", lines, left=1):
            assert [one["score"], ranked["score"]] == pytest.approx(wanted[:1] * 2, rel=0.01)
            data = json.loads(several["response"])["data"]
            assert [item["score"] for item in data] == pytest.approx(wanted, rel=0.01)
            best, _ = json.loads(ranked["response"])["results"]
            assert (best["index"], best["document"]["text"]) == (2, PASSAGES[0])
            assert odd["error_code"] == "bad_request"
        (cut,) = engine.answer(tmp_path / "cut", records[-1:], task="score", on_overflow="truncate")
        (reward,) = engine.answer(tmp_path / "reward", [{"prompt": QUERY}], task="classify")
    assert (cut["status"], cut["prompt_truncated"]) == ("ok", True)
    assert reward["score"] == pytest.approx(references.logits(RERANKER, QUERY).item(), rel=0.01)
    assert (reward["text"], reward["probabilities"]) == (None, None)


@pytest.mark.parametrize("way", ["vllm", "openai"])
def test_a_classifier_names_every_label(tmp_path, way):
    model = references.write_classifier(tmp_path / "model")
    with started(tmp_path, model, way, task="classify") as engine:
        for rows in answers(engine, tmp_path, [{"prompt": p} for p in PASSAGES], task="classify"):
            for row, text in zip(rows, PASSAGES, strict=True):
                wanted = references.logits(model, text).softmax(0)
                assert shares(row) == pytest.approx(wanted.tolist(), rel=0.01)
                assert [one["label"] for one in row["probabilities"]] == references.LABELS
                assert row["text"] == references.LABELS[wanted.argmax()]
                assert row["score"] == max(shares(row))


class TestChatModel:
    @pytest.fixture(scope="class", params=["vllm", "openai"])
    @staticmethod
    def engine(request, tmp_path_factory):
        """In float32, since no other dtype comes within 1% of the references."""
        with started(tmp_path_factory.mktemp("model"), CHAT_MODEL, request.param) as engine:
            yield engine

    def test_likelihoods_are_the_references(self, engine, tmp_path):
        shared = "Here are some facts about the countries of the world and their cities. " * 3
        pairs = [
            (f"{shared}The capital of France is", " Paris"),
            (f"{shared}The capital of France is", " Ouagadougou, or 東京 🙂"),
            ("Q: 2 + 2?\nA:", " 4\n"),
        ]
        wanted = [references.logprob(*pair) for pair in pairs]
        pairs += [("Q: 2 + 2?\nA: ", "four"), ("word " * 300, " x"), ("Hello", "")]
        wanted.append(references.logprob("Q: 2 + 2?\nA:", " four"))  # the space joins the word
        records = [{"prompt": a, "continuation": b} for a, b in pairs]
        for *rows, long, empty in answers(engine, tmp_path, records, left=1, task="likelihood"):
            assert [row["score"] for row in rows] == pytest.approx(wanted, rel=0.01)
            assert (long["error_code"], empty["error_code"]) == ("context_length", "empty_prompt")

    def test_the_likelihood_example_prefers_the_right_city(self, engine, tmp_path):
        paris, other, _ = engine.run(example("likelihood", tmp_path))
        assert 0 > paris["score"] > other["score"] + 3

    def test_probabilities_are_the_references_for_labels_that_begin_alike(self, engine, tmp_path):
        labels = ["Yes", "Yes, it is", "Yes, it does", "No", "Notwithstanding"]
        questions = ["Is the sky blue? Say yes or no.", "Is ice hot? Say yes or no."]
        records = [{"prompt": question} for question in questions]
        for rows in answers(engine, tmp_path, records, choices=labels, probabilities=True):
            for row, question in zip(rows, questions, strict=True):
                wanted = references.label_shares(question, labels)
                assert shares(row) == pytest.approx(wanted, rel=0.01, abs=0.005)
                assert row["text"] == labels[wanted.index(max(wanted))]
                assert (row["score"], sum(shares(row))) == (max(shares(row)), pytest.approx(1))

    @pytest.mark.parametrize("engine", ["vllm"], indirect=True, scope="class")
    def test_choices_are_those_of_the_serving_code(self, engine, tmp_path):
        rows = both_paths.check_choices(engine, tmp_path, 3, "chat")
        assert len({row["text"] for row in rows if row["status"] == "ok"}) > 8

    def test_a_grammar_is_enforced(self, engine, tmp_path):
        params = {"structured_outputs": {"grammar": 'root ::= "left" | "right"'}, "max_tokens": 8}
        job = make_job(tmp_path, [{"prompt": QUERY}], model=CHAT_MODEL, request={"params": params})
        (row,) = engine.run(job.model_copy(update={"engine": engine.config.engine}))
        assert row["status"] == "ok" and row["text"] in ("left", "right")

    def test_labels_that_it_would_never_write_are_an_error(self, engine, tmp_path):
        request = {"choices": ["zebra", "quartz"], "probabilities": True}
        for (row,) in answers(engine, tmp_path, [{"prompt": "Is ice hot?"}], **request):
            assert (row["error_code"], row["attempts"], row["score"]) == ("bad_output", 1, None)

    def test_in_a_completion_a_label_gives_up_the_share_of_a_longer_one(self, engine, tmp_path):
        prompt, labels = "The largest city in America is", [" New", " New York", " Chicago"]
        new, york, other = (math.exp(references.logprob(prompt, label)) for label in labels)
        wanted = [value / (new + other) for value in (new - york, york, other)]
        request = {"task": "completion", "choices": labels, "probabilities": True}
        for (row,) in answers(engine, tmp_path, [{"prompt": prompt}], **request):
            assert shares(row) == pytest.approx(wanted, rel=0.01)

    def test_a_line_for_the_responses_api_is_answered_as_its_chat_is(self, engine, tmp_path):
        from openai.types.responses import ResponseOutputMessage

        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUERY}]
        parts = [{"role": "user", "content": [{"type": "input_text", "text": QUERY}]}]
        asked = {"instructions": "Be brief.", "max_output_tokens": 6, "temperature": 0}
        held = {"type": "json_schema", "name": "a", "schema": {"enum": ["long", "short"]}}
        lines = [
            line("/v1/chat/completions", messages=turns, max_tokens=6, temperature=0),
            line("/v1/responses", input=QUERY, **asked),
            line("/v1/responses", input=parts, **asked),
            line("/v1/responses", input=QUERY, text={"format": held}, **asked),
        ]
        for chat, *rows, structured in answers(engine, tmp_path, lines, left=1):
            for row in rows:
                same = ["status", "text", "finish_reason", "prompt_tokens", "completion_tokens"]
                assert [row[key] for key in same] == [chat[key] for key in same]
                response = json.loads(row["response"])
                assert (response["object"], response["status"]) == ("response", "incomplete")
                assert ResponseOutputMessage(**response["output"][0]).content[0].text == row["text"]
            assert json.loads(structured["text"]) in ("long", "short")


def test_the_manuals_label_example_takes_probabilities(tmp_path, shared_vllm):
    changes = {"request.probabilities": True, "output.path": str(tmp_path / "out")}
    job = batchgen.load_job(ROOT / "jobs/tickets/plain.yaml", changes)
    rows = shared_vllm.engine(CHAT_MODEL).run(job)
    assert [row["status"] for row in rows] == ["ok"] * 30


def test_a_transcription_is_that_of_vllms_own_server(tmp_path):
    import httpx

    job = example("transcription", tmp_path)
    files = [ROOT / "jobs/data/audio" / name for name in ("parcel.ogg", "invoice.ogg")]
    (tmp_path / "served").mkdir()
    with started(tmp_path, SPEECH_MODEL, "openai") as engine:
        url, fields = f"{engine.config.engine.base_url}/audio/transcriptions", {"language": "en"}
        uploads = ({"file": file.read_bytes()} for file in files)
        replies = [httpx.post(url, data=fields, files=one, timeout=300) for one in uploads]
        assert all(reply.is_success for reply in replies), replies[0].text
        wanted = [reply.json()["text"] for reply in replies]
        served = engine.run(example("transcription", tmp_path / "served"))
    with started(tmp_path, SPEECH_MODEL, "vllm") as engine:
        rows = engine.run(job)
        records = [{"audio": "data:audio/wav;base64,AAAA"}, {"audio": str(files[0])}]
        bad = engine.answer(tmp_path / "bad", records, task="transcription")
    assert [row["text"] for row in rows] == [row["text"] for row in served] == wanted
    assert "parcel" in wanted[0] and "voice" in wanted[1]
    assert [(row["error_code"], row["attempts"]) for row in bad] == [
        ("bad_request", 1),
        ("bad_request", 0),
    ]
