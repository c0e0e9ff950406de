"""`compare --gold`."""

import json

import pytest

import batchgen
from batchgen.errors import UsageError
from batchgen.results import significance
from tests.exports.test_export import Parrot
from tests.support.in_process import submit, typed
from tests.support.jobs import make_job


def answered(folder, answers, labels, **request):
    """A job whose answers are its prompts."""
    folder.mkdir()
    pairs = enumerate(zip(answers, labels, strict=True))
    records = [{"id": f"t{n}", "said": a, "Label": b, "body": f"ticket {n}"} for n, (a, b) in pairs]
    request = {"prompt": "{{ said }}"} | request
    submit(job := make_job(folder, records, name=folder.name, request=request), Parrot)
    return job.output.path


@pytest.mark.parametrize(
    ("right", "records", "bounds"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (29, 29, (0.8830, 1))],
)
def test_the_interval_is_wilsons(right, records, bounds):
    assert significance.wilson_interval(right, records) == pytest.approx(bounds, abs=1e-4)


def test_the_paired_test_is_exact():
    assert significance.mcnemar_p_value(6, 0) == pytest.approx(2 / 64)
    assert significance.mcnemar_p_value(1, 9) == pytest.approx(22 / 1024)
    assert significance.mcnemar_p_value(0, 0) == significance.mcnemar_p_value(4, 4) == 1
    assert significance.mcnemar_p_value(50_000, 48_000) < 1e-9


def test_labels_match_loosely_and_a_row_that_is_not_ok_is_wrong(tmp_path):
    answers = [" BILLING\n", "delivery", "Delivery", "no idea", "", "billing"]
    labels = ["Billing", "billing ", "delivery", "delivery", "delivery", ""]
    (score,) = batchgen.compare(answered(tmp_path / "a", answers, labels), gold="label").gold
    assert (score.records, score.right, score.not_ok, score.unlabelled) == (5, 2, 1, 1)
    assert [(x.label, x.precision, x.recall) for x in score.labels] == [
        ("Billing", 1, 1 / 2),
        ("delivery", 1 / 2, 1 / 3),
    ]
    assert score.confusion["delivery"] == {"Billing": 0, "delivery": 1, "(other)": 1, "(not ok)": 1}
    assert [one.id for one in score.mistakes] == ["t1", "t3", "t4"]
    assert "ticket 1" in score.mistakes[0].input


def test_jobs_are_ranked_and_chance_is_told_from_a_real_difference(tmp_path):
    jobs = [
        answered(tmp_path / name, ["a"] * right + ["b"] * (20 - right), ["a"] * 20)
        for name, right in (("poor", 8), ("best", 19), ("close", 17))
    ]
    printed = typed("compare", *jobs, "--gold", "label")
    assert [line.split()[0] for line in printed.splitlines()[1:4]] == ["best", "close", "poor"]
    assert "best and close is within chance" in printed
    assert "best and poor is more than chance" in printed
    given = json.loads(typed("compare", *jobs, "--gold", "label", "--json"))["gold"]
    assert [(one["job"], one["accuracy"]) for one in given] == [
        ("poor", 0.4),
        ("best", 0.95),
        ("close", 0.85),
    ]


def test_a_field_of_a_json_answer_and_fields_that_are_not_there(tmp_path):
    answers, schema = ['{"stars": 4}', '{"stars": 2}'], {"type": "object"}
    job = answered(tmp_path / "a", answers, [4.0, "3"], json_schema=schema)
    assert batchgen.compare(job, gold="label", answer="stars").gold[0].right == 1
    with pytest.raises(UsageError, match="Did you mean `Label`"):
        batchgen.compare(job, gold="Lable")
    with pytest.raises(UsageError, match="Did you mean `stars`"):
        batchgen.compare(job, gold="label", answer="star")
