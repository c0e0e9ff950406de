"""Embeddings and images, each on a real vLLM with a model of that kind."""

import base64
import json

import pytest

from tests.support import both_paths, references
from tests.support.jobs import ROOT
from tests.support.offline import EMBEDDING_MODEL
from tests.support.shared_engine import example, running

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


def reference_embedding(text):
    return pytest.approx(references.embedding(text), abs=1e-4)


def test_embeddings_equal_the_reference_models_on_both_paths(tmp_path, shared_vllm):
    job = example("embeddings", tmp_path)
    long = {"prompt": "word " * 300}
    records = [
        {"prompt": "Rhine", "params": {"encoding_format": "base64"}},
        {"prompt": ["Po", "Elbe"]},
        long,
        {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Po"}]}},
    ]
    engine = shared_vllm.engine(EMBEDDING_MODEL)
    rows = engine.run(job)
    packed, several, *bad = engine.answer(tmp_path / "forms", records, task="embedding")
    [cut] = engine.answer(tmp_path / "cut", [long], task="embedding", on_overflow="truncate")
    texts = [{"prompt": text[-200:]} for text in both_paths.texts(["[SEP]"])[::6]]
    direct, served, left = both_paths.answer(engine, tmp_path, texts, task="embedding")
    for ours, theirs in zip(direct, served, strict=True):
        # The last digits depend on what else is in a step.
        assert ours == theirs | {"embedding": pytest.approx(theirs["embedding"], abs=1e-6)}
    assert left == 0
    assert len(rows) == 2
    for row in rows:
        assert row["embedding"] == reference_embedding(json.loads(row["input"])["body"])
    assert packed["embedding"] == reference_embedding("Rhine")
    assert json.loads(several["response"])["data"][1]["embedding"] == reference_embedding("Elbe")
    assert [row["error_code"] for row in bad] == ["context_length", "bad_request"]
    assert (cut["prompt_truncated"], len(cut["embedding"])) == (True, 384)


def test_images_come_from_a_field_or_a_data_url(tmp_path):
    job = example("images", tmp_path)
    red = ROOT / "jobs" / "data" / "images" / "red.png"
    urls = [
        f"data:image/png;base64,{base64.b64encode(data).decode()}"
        for data in (red.read_bytes(), b"not an image")
    ] + [f"file://{red}"]
    question = {"type": "text", "text": job.request.prompt}
    contents = [[{"type": "image_url", "image_url": {"url": url}}, question] for url in urls]
    records = [{"messages": [{"role": "user", "content": content}]} for content in contents]
    with running(job) as engine:
        by_field = engine.run(job)
        inline, *bad = engine.answer(tmp_path / "urls", records, params=job.request.params)
    said = [row["text"].strip(" .").lower() for row in (*by_field, inline)]
    assert said == ["red", "blue", "red"]
    assert [(row["error_code"], row["attempts"]) for row in bad] == [
        ("bad_request", 1),
        ("bad_request", 0),
    ]
