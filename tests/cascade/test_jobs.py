"""Whole jobs with a cascade, on engines that know the answers."""

import json
import random
from pathlib import Path

import pytest

import batchgen
from batchgen.cascade import promise
from batchgen.errors import LimitError, Misconfigured, UsageError
from batchgen.run.clean import clean_job
from batchgen.state.output import Output
from tests.cascade.support import (
    LABELS,
    PROMPT,
    Models,
    assert_promise_kept,
    cascade_job,
    reply_to,
    tickets,
    true_label,
)
from tests.support.in_process import retry, submit, typed
from tests.support.jobs import job_file, rows_of, write_jsonl
from tests.support.server import Server, error


@pytest.mark.parametrize(("task", "count"), [("embedding", 4000), ("chat", 1500)])
def test_the_cheap_model_labels_most_and_the_main_one_is_asked_once(tmp_path, task, count):
    records = tickets(count)
    job, models = cascade_job(tmp_path, records, task), Models()
    summary = submit(job, models)
    rows = assert_promise_kept(job, summary, records)
    assert summary.cascade.cheap > count / 2
    assert set(models.sent["large"].values()) == set(models.sent["small"].values()) == {1}
    assert (len(models.sent["large"]), len(models.sent["small"])) == (summary.cascade.main, count)
    assert (
        sum(label.audited for label in summary.cascade.labels.values()) == summary.cascade.audited
    )
    assert all(label.tested and label.recall >= 0.8 for label in summary.cascade.labels.values())
    assert summary.cascade.saved_tokens == 5 * summary.cascade.cheap
    cheap = next(row for row in rows if row["model"] == "small")
    assert json.loads(cheap["response"])["choices"][0]["message"]["content"] == cheap["text"]
    assert (cheap["finish_reason"], cheap["embedding"], cheap["score"]) == ("stop", None, None)
    assert not list(Path(job.output.path).glob("_state/cascade/work/**/*.*"))
    assert batchgen.status(job).cascade == summary.cascade

    again = Models()
    assert submit(job, again).cascade == summary.cascade and not again.starts


def test_an_embedding_model_reads_the_printed_fields_or_its_own_template(tmp_path):
    records = [record | {"note": "n"} for record in tickets(2100)]
    job, models = cascade_job(tmp_path / "a", records, "embedding"), Models()
    submit(job, models)
    assert set(models.sent["small"]) == {record["body"] for record in records}

    del records[0]["note"]
    text = {"text": "{{ body }} {{ note }}"}
    job, models = cascade_job(tmp_path / "b", records, None, cascade=text), Models()
    submit(job, models)
    assert set(models.sent["small"]) == {f"{record['body']} n" for record in records[1:]}
    assert rows_of(job)[0]["model"] == "large"


def test_a_small_table_goes_to_the_main_model_and_the_summary_says_why(tmp_path):
    job, models = cascade_job(tmp_path, tickets(50)), Models()
    printed = typed("submit", tmp_path / "job.yaml", engine=models)
    assert "50 records are too few" in " ".join(printed.split())
    assert models.starts == ["large"]
    assert (batchgen.status(job).cascade.main, batchgen.status(job).cascade.cheap) == (50, 0)


def test_a_useless_cheap_model_labels_nothing_and_the_audit_is_not_paid_twice(tmp_path):
    def guess(text):
        dice = random.Random(text)
        return dice.choice(LABELS), dice.random()

    records = tickets(800)
    job, models = cascade_job(tmp_path, records), Models(guess)
    summary = submit(job, models)
    assert_promise_kept(job, summary, records)
    assert summary.cascade.cheap == 0 and "disagreed" in summary.cascade.reason
    assert models.sent["large"].total() == 800


def test_what_the_cheap_model_fails_goes_to_the_main_one_and_counts_against_no_limit(tmp_path):
    records = tickets(800)
    job = cascade_job(tmp_path, records, limits={"max_failed_records": 0})
    summary = submit(job, Models(refuses=lambda model, text: model == "small" and text[-1] == "7"))
    rows = assert_promise_kept(job, summary, records)
    assert summary.records.ok == 800 and summary.cascade.cheap > 300
    assert {row["model"] for row in rows if row["id"].endswith("7")} == {"large"}


@pytest.mark.parametrize(("task", "said"), [("chat", "Refused"), ("embedding", "for training")])
def test_a_cheap_model_that_fails_everything_is_named_as_the_reason(
    tmp_path, monkeypatch, task, said
):
    monkeypatch.setattr(promise, "TRAINING_RECORDS", 20)
    job = cascade_job(tmp_path, tickets(200), task, cascade={"agreement": 0.8})
    summary = submit(job, Models(refuses=lambda model, text: model == "small"))
    assert summary.cascade.main == 200 and said in summary.cascade.reason


def test_a_record_with_choices_of_its_own_and_an_invalid_one_are_not_guessed(tmp_path):
    own = {"params": {"structured_outputs": {"choice": LABELS[:2]}}}
    records = [{"id": "own", "body": "billing 0.999999 0"} | own, {"id": "blank"}, *tickets(600)]
    job, models = cascade_job(tmp_path, records), Models()
    first, second, *_ = assert_promise_kept(job, submit(job, models), records)
    assert (first["model"], second["status"]) == ("large", "invalid")
    assert len(models.sent["small"]) == 600


def test_identical_requests_get_one_label_from_one_model(tmp_path):
    records = [record | {"id": f"{record['id']}-{n}"} for n in range(3) for record in tickets(600)]
    job, models = cascade_job(tmp_path, records, request={"params": {"temperature": 0}}), Models()
    summary = submit(job, models)
    rows = assert_promise_kept(job, summary, records)
    assert len({(row["id"][:-2], row["model"], row["text"]) for row in rows}) == 600
    assert set(models.sent["large"].values()) == set(models.sent["small"].values()) == {1}
    assert summary.cascade.saved_tokens == 5 * summary.cascade.cheap // 3 > 0


def test_a_table_of_few_distinct_requests_says_why_nothing_was_saved(tmp_path):
    records = [record | {"id": f"{record['id']}-{n}"} for n in range(100) for record in tickets(6)]
    job = cascade_job(tmp_path, records, request={"params": {"temperature": 0}})
    summary = submit(job, Models(guess=lambda text: (true_label(text), 1.0)))
    assert summary.cascade.cheap == 0 and "repeat each other" in summary.cascade.reason


def test_a_stop_at_too_many_failures_of_the_sample_names_their_cause(tmp_path):
    job = cascade_job(tmp_path, tickets(800), limits={"max_failed_records": 3})
    with pytest.raises(LimitError, match="bad_request, such as: Refused"):
        submit(job, Models(refuses=lambda model, text: model == "large"))


def test_another_model_cannot_take_over_after_the_audit_has_begun(tmp_path, server):
    def job_on(url, **limits):
        engine = {"type": "openai", "base_url": url, "max_concurrency": 1}
        return cascade_job(tmp_path, tickets(800), engine=engine, limits=limits)

    with pytest.raises(LimitError):
        submit(job_on(server.url, max_tokens=4500), Models())
    server.script = lambda body, tries: reply_to(body) | {"model": "another"}
    with pytest.raises(UsageError, match="replies named `large` then, `another` now"):
        submit(job_on(server.url.replace("127.0.0.1", "localhost")), Models())


def test_a_wrong_key_is_not_taken_for_a_chat_model_and_a_few_records_need_no_key(tmp_path, server):
    server.script = lambda body, tries: error(401, "Expired")
    cascade = {"engine": {"type": "openai", "base_url": server.url}}
    job = cascade_job(tmp_path, tickets(5), None, cascade=cascade)
    with pytest.raises(Misconfigured, match="cheap model: HTTP 401"):
        submit(job, Models())
    server.script = lambda body, tries: reply_to(body)
    submit(job, Models())
    server.script = lambda body, tries: error(401, "Expired")
    write_jsonl(tmp_path / "in/b.jsonl", tickets(5, first=5))
    assert submit(job, Models()).records.ok == 10


def test_new_input_gets_an_audit_of_its_own(tmp_path):
    first = tickets(800)
    job = cascade_job(tmp_path, first)
    before = submit(job, Models()).cascade
    write_jsonl(tmp_path / "in/b.jsonl", added := tickets(800, first=800))
    models = Models(guess=lambda text: ("billing", 1.0))  # it has become sure, and wrong
    after = submit(job, models)
    assert_promise_kept(job, after, first + added)
    assert (after.cascade.cheap, after.cascade.audits) == (before.cheap, 2)
    assert len(models.sent["large"]) == 800


def test_a_sync_keeps_labels_and_gives_a_few_edited_records_to_the_main_model(tmp_path):
    records = tickets(800)
    job = cascade_job(tmp_path, records)
    submit(job, Models())
    before = rows_of(job)
    records[:5] = tickets(5, first=800)
    write_jsonl(tmp_path / "in/a.jsonl", records)
    summary = submit(job, models := Models(), sync_input=True)
    after = assert_promise_kept(job, summary, records)
    assert after[5:] == before[5:]
    assert (models.starts, len(models.sent["large"])) == (["large"], 5)


def test_a_sync_in_the_middle_keeps_the_answers_of_the_sample(tmp_path):
    records = tickets(800)
    job = cascade_job(tmp_path, records, engine={"max_concurrency": 1}, limits={"max_tokens": 4500})
    with pytest.raises(LimitError):
        submit(job, first := Models())
    assert 50 < len(first.sent["large"]) < 150
    job = cascade_job(tmp_path, records := records[1:])
    assert_promise_kept(job, submit(job, second := Models(), sync_input=True), records)
    assert not first.sent["large"].keys() & second.sent["large"].keys()


def test_a_retry_asks_the_main_model_even_after_clean(tmp_path):
    records = tickets(800)
    job = cascade_job(tmp_path, records)
    summary = submit(job, Models(refuses=lambda model, text: text.endswith("99")))
    assert summary.records.invalid == 8
    clean_job(Output.open(job.output))
    summary = retry(job, models := Models(), invalid=True)
    assert_promise_kept(job, summary, records)
    assert (summary.records.ok, models.starts) == (800, ["large"])


def test_each_model_is_charged_at_its_own_price_and_a_limit_covers_both(tmp_path):
    def priced(limits=None):
        cheap = {"engine": {"max_concurrency": 1, "price_per_million_tokens": {"prompt": 1e3}}}
        main = {"price_per_million_tokens": {"prompt": 1e5}}
        return cascade_job(tmp_path, tickets(800), cascade=cheap, engine=main, limits=limits)

    with pytest.raises(LimitError, match=r"max_cost is 1\.5"):
        submit(priced({"max_cost": 1.5}), first := Models())
    assert 450 < len(first.sent["small"]) < 550 and not first.sent["large"]

    summary = submit(priced(), second := Models())
    assert len(first.sent["small"]) + len(second.sent["small"]) == 800
    probes = 2
    cheap_cost = (800 + probes) * 3 * 1e-3
    assert summary.cost == pytest.approx(cheap_cost + (summary.cascade.main + probes) * 3 * 0.1)
    assert summary.spent.cheap_tokens == (800 + probes) * 5
    assert summary.cascade.saved_cost == pytest.approx(summary.cascade.cheap * 0.3 - cheap_cost)


def test_the_progress_names_each_stage_and_counts_the_labels_that_wait(tmp_path):
    seen = []
    summary = submit(cascade_job(tmp_path, tickets(1500)), Models(), show=seen.append)
    stages = [one.cascade.stage for one in seen if one.cascade.stage]
    assert list(dict.fromkeys(stage.name for stage in stages)) == ["cheap", "audit"]
    assert (stages[0].total, stages[-1].done) == (1500, summary.cascade.audited)
    after_audit = [one for one in seen if one.cascade.saved_tokens]
    assert all(one.cascade.cheap == summary.cascade.cheap for one in after_audit)


def test_the_summary_and_the_report_say_what_was_promised(tmp_path):
    labels = [*LABELS, "<b>fraud</b>"]
    records = tickets(1500, labels=labels, weights=[33, 33, 33, 1])
    cascade_job(tmp_path, records, request={"choices": labels})

    def guess(text):
        label, clarity, _ = text.removeprefix(PROMPT).split()
        return label, float(clarity)

    printed = " ".join(typed("submit", tmp_path / "job.yaml", engine=Models(guess)).split())
    typed("report", tmp_path / "job.yaml", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for text in (printed, page):
        assert "With 95% confidence, at least 95% of the labels" in text
        assert "The cheap one, small, labelled 1," in text and "was spared 8" in text
    assert "billing 100% of " in printed and "Too rare in the audit: <b>fraud</b>" in printed
    assert "too rare to test" in page and "<b>fraud" not in page


def test_a_later_job_an_export_and_a_comparison_see_one_table(tmp_path):
    job = cascade_job(tmp_path / "a", tickets(600))
    summary = submit(job, Models())
    request = {"prompt": PROMPT + "{{ input.body }}", "choices": LABELS}
    source = {"path": job.output.path, "where": "model == 'small'"}
    (tmp_path / "b").mkdir()
    later = job_file(tmp_path / "b", input=source, model="large", request=request)
    typed("submit", tmp_path / "a/job.yaml", later, engine=Models())
    assert len(rows_of(later)) == summary.cascade.cheap
    assert batchgen.export(job, tmp_path / "lines.jsonl", format="openai") == 600
    assert batchgen.export(job, tmp_path / "chats.jsonl", format="chat") == 600
    assert "The answers agree on" in typed("compare", tmp_path / "a/job.yaml", later)


def test_the_settings_are_fixed_once_the_main_model_has_answered(tmp_path):
    def stopped_at(max_tokens, **cascade):
        one_at_a_time = {"max_concurrency": 1}
        sections = {"limits": {"max_tokens": max_tokens}, "engine": one_at_a_time}
        job = cascade_job(tmp_path, tickets(800), cascade=cascade, **sections)
        with pytest.raises(LimitError):
            submit(job, models := Models())
        return models

    stopped_at(1000)
    assert len(stopped_at(5500, agreement=0.9).sent["small"]) == 800  # it began anew
    with pytest.raises(UsageError, match=r"cascade\.agreement: 0\.9 then, 0\.8 now"):
        stopped_at(9000, agreement=0.8)


@pytest.mark.parametrize("embeds", [True, False])
def test_a_server_is_asked_what_it_can_do_and_gets_only_its_own_key(tmp_path, server, embeds):
    cheap_server = Server()
    server.script = lambda body, tries: reply_to(body)
    cheap_server.script = lambda body, tries: reply_to(body) if embeds else error(404, "No route")
    cascade = {"engine": {"type": "openai", "base_url": cheap_server.url}}
    request = {"params": {"api_key": "for-the-main-server"}}
    engine = {"type": "openai", "base_url": server.url}
    job = cascade_job(tmp_path, tickets(2100), None, request, cascade, engine=engine)
    try:
        printed = typed("submit", tmp_path / "job.yaml", code=0 if embeds else 1)
    finally:
        cheap_server.stop()
    if embeds:
        assert batchgen.status(job).cascade.trained > 900
        assert all(body.keys() == {"model", "input"} for body in cheap_server.bodies)
    else:
        assert "The cascade's cheap model: " in printed and not server.seen
