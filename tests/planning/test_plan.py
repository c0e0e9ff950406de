"""What `plan` says of the order, with its readers in this process."""

import random

import pytest

from batchgen.cli.outcomes import result_text
from batchgen.planning.distinct import DistinctSum
from batchgen.prepare import snapshots
from batchgen.render import windows
from tests.support.jobs import ROOT, make_job, prompts
from tests.support.offline import CHAT_MODEL, SPEECH_MODEL
from tests.support.planning import plan
from tests.support.questions import questions_by_file, save_files, text

pytestmark = pytest.mark.slow  # it needs a model's tokenizer


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 100)


def planned(folder, records=None, **sections):
    return plan(make_job(folder, records, **{"model": CHAT_MODEL} | sections))


def asked(documents, questions):
    return [
        {"task": "Answer.", "question": f"{q}: {text(-q, 40)}?", "document": text(d, 1000)}
        for q in range(questions)
        for d in range(documents)
    ]


def test_it_names_the_order_and_counts_what_that_saves(tmp_path):
    save_files(tmp_path / "in", questions_by_file(150, 4, 1000))
    chosen, in_windows = planned(tmp_path), planned(tmp_path, optimize={"order": "window"})
    assert (chosen.order, in_windows.order) == ("job", "window")
    assert 0.7 < chosen.order_saving < 0.75 and 0.7 < chosen.prefix_saving < 0.77
    assert in_windows.prefix_saving < 0.05 and in_windows.order_saving == chosen.order_saving
    shown = result_text("plan", chosen.model_dump(), "job.yaml")
    assert f"across the whole job, which leaves about {chosen.order_saving:.0%} less" in shown


def test_identical_requests_are_counted_across_windows_and_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "GROUP_BYTES", 5000)
    records = prompts(300) + prompts(150) + [{"id": "bad", "prompt": ""}]
    report = planned(tmp_path, records, request={"params": {"temperature": 0}})
    assert (report.records, report.identical_requests, report.duplicate_ids) == (451, 150, 150)
    assert [spot.line for spot in report.invalid_examples] == [451]
    assert planned(tmp_path).identical_requests == 0


def test_a_varying_field_before_a_shared_one_is_noticed_with_what_the_other_order_saves(tmp_path):
    bad = planned(
        tmp_path, asked(60, 4), request={"prompt": "{{ task }} {{ question }} {{ document }}"}
    )
    good = planned(tmp_path, request={"prompt": "{{ task }} {{ document }} {{ question }}"})
    advice, real = bad.template_advice, (good.prefix_saving - bad.prefix_saving) * bad.prompt_tokens
    assert (advice.field, advice.before) == ("document", "question")
    assert advice.tokens == pytest.approx(real, rel=0.15)
    assert f"`document` first, about {advice.tokens:,} more" in bad.warnings[0]
    assert (good.template_advice, good.warnings) == (None, [])


def test_the_advice_needs_no_tokenizer_and_something_to_share(tmp_path):
    sections = {"model": "m", "engine": {"type": "openai", "base_url": "http://127.0.0.1:9"}}
    sections["request"] = {"prompt": "{% if task %}{{ question | trim }}{% endif %} {{ document }}"}
    assert planned(tmp_path, asked(60, 4), **sections).template_advice.field == "document"
    assert planned(tmp_path, asked(240, 1), **sections).template_advice is None


def test_a_server_is_suggested_a_context_and_not_an_engine_argument(tmp_path):
    engine = {"type": "openai", "base_url": "http://127.0.0.1:9/v1", "args": {"max_model_len": 64}}
    records = [{"prompt": "word " * 100}]
    report = planned(tmp_path, records, engine=engine, request={"params": {"max_tokens": 8}})
    text = result_text("plan", report.model_dump(), None)
    assert report.too_long == 1
    assert "Check the server's own limit" in text and "engine.args" not in text


def test_a_sum_over_distinct_things_is_close_in_fixed_memory():
    dice, total = random.Random(0), DistinctSum()
    hashes = [dice.getrandbits(64) - 2**63 for _ in range(200_000)]
    for start in (0, 50_000, 100_000):
        total.add(DistinctSum(hashes[start : start + 100_000], 3))
    assert total.total == pytest.approx(600_000, rel=0.02)
    assert DistinctSum([1, 1, -2], [5, 5, 7]).total == 12


def test_recordings_are_given_no_count_of_tokens_and_no_length(tmp_path):
    audio = ROOT / "jobs/data/audio"
    report = planned(
        tmp_path,
        [{"sound": str(audio / "parcel.ogg")}],
        model=SPEECH_MODEL,
        input={"path": str(tmp_path / "in"), "media_paths": [str(audio)]},
        request={"task": "transcription", "audio_field": "sound"},
    )
    assert (report.records, report.invalid, report.prompt_tokens) == (1, 0, 0)
    assert report.most_tokens is None and report.suggested_max_model_len is None
    assert report.warnings == ["The tokens of 1 recordings are not counted."]


def test_text_beside_a_recording_is_still_held_against_the_limits(tmp_path):
    audio = ROOT / "jobs/data/audio"
    heard = {"file_url": str(audio / "parcel.ogg")}
    written = {"prompt": "Hello", "max_tokens": 500}
    report = planned(
        tmp_path,
        [
            {"custom_id": "a", "method": "POST", "url": "/v1/audio/transcriptions", "body": heard},
            {"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": written},
        ],
        input={"path": str(tmp_path / "in"), "media_paths": [str(audio)]},
        limits={"max_tokens": 100},
    )
    assert (report.invalid, report.most_tokens) == (0, None)
    assert "The job may reach 501, which is over limits.max_tokens (100)" in report.warnings[-1]
