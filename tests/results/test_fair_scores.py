"""`compare --gold` matches values as values, and holds every job to the same records."""

import shutil

import pyarrow as pa
import pytest

import batchgen
from batchgen.engines import Engine
from batchgen.errors import UsageError
from batchgen.results.matching import comparable
from batchgen.run.given_data import with_data
from tests.exports.test_export import Parrot
from tests.results.test_scores import answered
from tests.support.chains import Script, step
from tests.support.in_process import submit, typed
from tests.support.jobs import make_job, prompts, write_jsonl

SAME = [
    ("12.50", 12.5),
    ("1,250.", "1250.00"),
    ("1e3", 1000),
    ("-.5", "\N{MINUS SIGN}0.50"),
    ("Yes.", "yes"),
    ("**\N{LEFT DOUBLE QUOTATION MARK}Yes\N{RIGHT DOUBLE QUOTATION MARK}**!", "yes"),
    ("(B)", "b"),
    ("是\N{IDEOGRAPHIC FULL STOP}", "是"),
    ("True", True),
    ("cafe\N{COMBINING ACUTE ACCENT}", "CAFÉ"),
    ('["a","B",1.0]', ["a", "b", 1]),
    ('["a", "b"]', "['a', 'b']"),
    ('{"b": [2.50], "a": "x"}', {"a": "x", "b": [2.5], "c": None}),
    ("2026-03-01T12:00:00+01:00", "2026-03-01 11:00Z"),
]


def test_values_match_as_values(tmp_path):
    job = answered(tmp_path / "a", *zip(*SAME, strict=True))
    (score,) = batchgen.compare(job, gold="label").gold
    assert (score.right, score.mistakes) == (len(SAME), [])


def test_unlike_values_stay_apart():
    values = ["C", "C#", "C++", "A", "A*", "A-", "5", "-5", ".5", "5%", "$5", "05", "1.5", "15"]
    values += [":)", ":(", "?", "", True, 1, [1, 2], [2, 1], "1, 2", [], {}, {"a": 1}, {"a": 2}]
    values += [10**30, 10**30 + 1, "cafe", "café", "not billing", "billing"]
    assert len(set(map(comparable, values))) == len(values)


def test_jobs_are_ranked_on_the_records_that_all_were_given(tmp_path):
    whole = answered(tmp_path / "whole", "aaaabbbbbb", "a" * 10)
    some = answered(tmp_path / "some", "aaab", "a" * 4)
    scores = batchgen.compare(some, whole, gold="label").gold
    assert [(one.right, one.records, one.not_shared) for one in scores] == [(3, 4, 0), (4, 4, 6)]
    assert scores[1].mistakes == [] and scores[1].against_best is None
    printed = typed("compare", some, whole, "--gold", "label")
    assert printed.splitlines()[1].startswith("whole")
    other = answered(tmp_path / "other", "bb", "bb")
    assert "no labelled record in common" in typed("compare", whole, other, "--gold=label", code=2)


def test_a_given_tables_records_match_with_no_ids(tmp_path):
    table = pa.table({"prompt": ["a", "b"], "label": ["a", "a"]})
    jobs = [with_data(make_job(tmp_path, output=name), table) for name in "xy"]
    for job in jobs:
        submit(job, Parrot)
    assert [one.records for one in batchgen.compare(*jobs, gold="label").gold] == [2, 2]


@pytest.fixture
def draft(tmp_path):
    """Of eight records, it fails q0, q1 and q2, and cuts q3 short."""
    records = [{"id": f"q{n}", "label": "yes", "is_odd": n % 2 == 1} for n in range(8)]
    write_jsonl(tmp_path / "in/a.jsonl", records)
    script = Script()
    script.failing = {"q0", "q1", "q2"}
    script.cutting = {"q3"}
    submit(step(tmp_path, "draft", "in", "{{ id }}"), script)


def says_yes(folder, name, source, **options):
    submit(job := step(folder, name, source, "{{ 'yes' if id }}", **options), Parrot)
    return job


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, (4, 8, 4)),
        ({"each": "texts"}, (4, 8, 4)),
        ({"where": "status == 'ok'"}, (4, 8, 4)),
        ({"where": "input.is_odd"}, (2, 4, 2)),
        ({"where": "status != 'ok'"}, (3, 4, 1)),
    ],
)
def test_a_record_that_was_lost_on_the_way_is_wrong(draft, tmp_path, options, counts):
    second = says_yes(tmp_path, "second", "draft", **options)
    third = says_yes(tmp_path, "third", "second")
    for job in (second, third):
        (score,) = batchgen.compare(job, gold="label").gold
        assert (score.right, score.records, score.lost) == counts


@pytest.mark.parametrize("each", [None, "texts"])
def test_a_chain_that_lost_half_ranks_below_a_job_with_one_mistake(draft, tmp_path, each):
    chain = says_yes(tmp_path, "chain", "draft", each=each)
    submit(plain := step(tmp_path, "plain", "in", "{{ 'no' if id == 'q7' else 'yes' }}"), Parrot)
    scores = batchgen.compare(chain, plain, gold="label").gold
    assert [one.accuracy for one in scores] == [4 / 8, 7 / 8]
    assert scores[0].mistakes[0].answer == "(lost: server_error)"
    shutil.rmtree(tmp_path / "draft")
    with pytest.raises(UsageError, match="lost in the step before"):
        batchgen.compare(chain, gold="label")


def test_a_record_that_another_step_took_up_is_not_lost(draft, tmp_path):
    says_yes(tmp_path, "again", "draft", where="status != 'ok'")
    last = says_yes(tmp_path, "last", ["draft", "again"])
    (score,) = batchgen.compare(last, gold="label").gold
    assert (score.right, score.records, score.lost) == (7, 8, 1)


def test_a_sample_is_charged_only_its_share_of_the_lost(tmp_path):
    records = [{"id": f"q{n}", "prompt": "yes" * (n % 2), "label": "yes"} for n in range(400)]
    submit(make_job(tmp_path, records), Parrot)
    source = {"path": "out", "sample": {"count": 50}}
    job = make_job(tmp_path, input=source, output="later", request={"prompt": "{{ text }}"})
    submit(job, Parrot)
    (score,) = batchgen.compare(job, gold="label").gold
    assert score.right == 50 and 30 < score.lost < 70


def test_two_jobs_agree_by_their_tool_calls_too(tmp_path):
    def calling(name, arguments):
        class Calling(Engine):
            async def send(self, request):
                call = {"id": name, "function": {"name": "track", "arguments": arguments}}
                message = {"role": "assistant", "content": "One moment.", "tool_calls": [call]}
                return {"choices": [{"message": message, "finish_reason": "tool_calls"}]}

        submit(job := make_job(tmp_path, prompts(1), output=name), Calling)
        return job

    first = calling("a", '{"x": 1, "y": 2}')
    assert batchgen.compare(first, calling("b", '{"y":2,"x":1}')).agree == 1
    assert batchgen.compare(first, calling("c", '{"x": 9, "y": 2}')).agree == 0
