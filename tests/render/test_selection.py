"""`input.chunk` and `input.sample`."""

import json
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchgen
from batchgen.errors import StorageError, UsageError
from batchgen.render import chunking, windows
from batchgen.spec.job import Job
from batchgen.state.output import Output
from batchgen.storage.disk import Disk
from batchgen.survey.sampling import first_records, fraction_for_count
from batchgen.survey.survey import survey_input
from tests.sources.test_formats import WRITERS, save
from tests.support.in_process import submit, typed
from tests.support.jobs import job_file, make_job, prompts, rows_of, write_jsonl
from tests.support.offline import CHAT_MODEL, EMBEDDING_MODEL, SENTENCEPIECE_MODEL
from tests.support.planning import plan

PIECES = ["word", " ", "\n\n", ". ", "猫", "。", "🙂", "é", "x" * 30, "\n", "    "]
DOCUMENTS = [{"id": f"d{n}", "text": f"Part {n} begins here. " * (3 * n + 1)} for n in range(6)]


def tokenizer(model):
    return chunking.tokenizer_of(Job(input="in", model=model, output="out"))


@pytest.mark.parametrize("model", [CHAT_MODEL, EMBEDDING_MODEL, SENTENCEPIECE_MODEL])
@given(st.lists(st.sampled_from(PIECES), max_size=200), st.integers(5, 40), st.floats(0, 0.99))
def test_chunks_cover_their_document_exactly(model, pieces, tokens, share):
    text, overlap, reached = "".join(pieces), int(tokens * share), 0
    for start, chunk in chunking.chunks(text, tokenizer(model), tokens, overlap):
        assert text[start : start + len(chunk)] == chunk
        assert start == reached if not overlap else start <= reached
        assert start + len(chunk) > reached or not text
        assert len(tokenizer(model).encode(chunk, add_special_tokens=False)) <= tokens
        reached = start + len(chunk)
    assert reached == len(text)


def test_a_chunk_ends_at_a_paragraph_or_a_sentence_and_overlaps():
    text = "One two three. Four five six seven.\n\n"
    text += "Eight nine. Ten eleven twelve one. Two three four five six"
    found = [chunk for _, chunk in chunking.chunks(text, tokenizer(EMBEDDING_MODEL), 12, 0)]
    assert [chunk.split()[-1] for chunk in found] == ["seven.", "one.", "six"]
    assert list(chunking.chunks(text, tokenizer(EMBEDDING_MODEL), 12, 2))[1][1].startswith("seven.")


@pytest.mark.parametrize("format_", ["jsonl", "json", "parquet"])
def test_a_kill_changes_neither_the_chunks_nor_the_sample(tmp_path, monkeypatch, format_):
    class Dying(Disk):
        def create(self, url, data):
            if url.endswith("00002.json"):
                raise StorageError("killed")
            return super().create(url, data)

    def rows(job):
        return [
            (row["id"], row["row"], row["text"], json.loads(row["input"])) for row in rows_of(job)
        ]

    save(tmp_path / f"in/a.{format_}", WRITERS[format_](DOCUMENTS))
    source = {"path": "in", "where": "id != 'd2'", "chunk": {"tokens": 12}}
    submit(whole := make_job(tmp_path, input=source, model=CHAT_MODEL, output="whole"))
    for document in DOCUMENTS[3:]:
        kept = [fields for id_, *_, fields in rows(whole) if id_ == document["id"]]
        assert "".join(fields["chunk"] for fields in kept) == document["text"]
        assert [f["chunk_index"] for f in kept] == list(range(len(kept))) and "text" not in kept[0]

    sections = {"input": source | {"sample": {"count": 12, "seed": 1}}, "model": CHAT_MODEL}
    submit(calm := make_job(tmp_path, output="calm", **sections))
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    with pytest.raises(StorageError):
        submit(killed := make_job(tmp_path, **sections), output=Output(killed.output.path, Dying()))
    submit(killed)
    assert len(rows(calm)) == 12 and rows(killed) == rows(calm)
    assert all(row in rows(whole) for row in rows(calm))


def drawn(folder, **sample):
    job = Job(input={"path": folder, "sample": sample}, model="m", output="out")
    survey = survey_input(job)
    return [record.id for record in first_records(survey, 1000, fraction_for_count(survey))]


def test_a_sample_is_uniform_and_repeatable(tmp_path):
    write_jsonl(tmp_path / "in/day=1/part.jsonl", prompts(5, "a"))
    write_jsonl(tmp_path / "in/day=2/part.jsonl", prompts(35, "b"))
    counts = Counter(
        id_ for seed in range(400) for id_ in drawn(tmp_path / "in", count=10, seed=seed)
    )
    assert counts.total() == 4000 and len(counts) == 40
    assert all(65 < count < 135 for count in counts.values())  # 100, within four deviations
    first = drawn(tmp_path / "in", fraction=0.5)
    shutil.move(tmp_path / "in", tmp_path / "moved")
    assert drawn(tmp_path / "moved", fraction=0.5) == first and 10 < len(first) < 30
    assert len(drawn(tmp_path / "moved", count=99)) == 40
    assert drawn(tmp_path / "moved/*/part.jsonl", fraction=0.5) == first


@pytest.mark.parametrize(
    ("source", "model", "says"),
    [
        ({"chunk": {"tokens": 8, "overlap": 8}}, CHAT_MODEL, "overlap"),
        (
            {"chunk": {"tokens": 8, "field": "txt"}},
            CHAT_MODEL,
            "chunk.field uses .*Did you mean `text`",
        ),
        ({"chunk": {"tokens": 8}}, "a/unknown", "needs a tokenizer"),
        ({"sample": {"count": 1, "fraction": 0.5}}, "m", "either count or fraction"),
        ({"sample": {"fraction": 1e-9}}, "m", "draws no record"),
    ],
)
def test_a_mistake_is_found_before_an_engine_starts(tmp_path, source, model, says):
    with pytest.raises(UsageError, match=says):
        job = make_job(tmp_path, DOCUMENTS, input={"path": "in"} | source, model=model)
        submit(job, lambda config: pytest.fail("an engine was started"))


def test_a_trial_runs_elsewhere_and_plan_follows_the_sample(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = job_file(tmp_path, prompts(200), engine={"type": "openai", "base_url": server.url})
    assert "--output" in typed("submit", job, "--sample", 7, code=2)
    typed("submit", job, "--sample", 7, "--output", "a trial")
    assert len(rows_of(tmp_path / "a trial")) == 7 and not (tmp_path / "out").exists()
    assert plan(batchgen.load_job(job, {"input.sample.count": 7})).records == 7
