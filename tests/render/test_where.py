"""`input.where`."""

import pytest

from batchgen.errors import UsageError
from batchgen.render import windows
from batchgen.survey.sampling import first_records
from batchgen.survey.survey import survey_input
from tests.sources.test_formats import WRITERS, save
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of

RECORDS = [
    {"prompt": "a", "Lang": "de", "score": 10},
    {"prompt": "b", "Lang": "en", "score": 4},
    {"prompt": "c", "Lang": "de", "score": None},
    {"prompt": "d", "Lang": "de", "score": 3.5},
    {"prompt": "e", "Lang": "de", "score": 2},
]


def job_for(folder, where, format_="jsonl", **sections):
    save(folder / f"in/a.{format_}", WRITERS[format_](RECORDS))
    return make_job(folder, input={"path": "in", "where": where, "keep": []}, **sections)


@pytest.mark.parametrize("format_", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("lang == 'de' and score > 3", [0, 3]),
        ("2 < score <= 4 or prompt.startswith('c')", [1, 2, 3]),
        ("score in [2, 10] and 'e' in record['lang']", [0, 4]),
        ("not score", [2]),
    ],
)
def test_the_same_records_are_kept_in_any_format_under_their_own_rows(
    tmp_path, monkeypatch, format_, where, kept
):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 1)
    job = job_for(tmp_path, where, format_)
    assert submit(job).records.total == len(kept)
    assert [(row["row"], row["text"]) for row in rows_of(job)] == [
        (n, f"re: {'abcde'[n]}") for n in kept
    ]
    assert [record.row for record in first_records(survey_input(job), 9)] == kept


@pytest.mark.parametrize(
    ("where", "says"),
    [
        ("lang = 'de'", "not a valid expression"),
        ("{{ score > 3 }}", "no braces"),
        ("scor > 3 or lang == 'de'", "Did you mean `score`"),
        ("lang == de", "Put text in quotes"),
        ("score > 99", "keeps none of the 5 records"),
        ("lang > 3", "keeps none.*TypeError"),
        ("prompt.__class__.__mro__", "may not"),
    ],
)
def test_a_mistake_is_found_before_an_engine_starts(tmp_path, where, says):
    with pytest.raises(UsageError, match=says):
        submit(job_for(tmp_path, where), lambda config: pytest.fail("an engine was started"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("order", ["job", "window"])
def test_a_record_that_cannot_be_judged_is_invalid_and_the_filter_may_not_change(tmp_path, order):
    submit(job := job_for(tmp_path, "score > 9", optimize={"order": order}))
    save(tmp_path / "in/b.csv", "prompt,score\nf,1\n")
    assert submit(job).records.total == 1
    save(tmp_path / "in/c.csv", "prompt,score\ng,high\n")
    assert submit(job).errors == {"bad_request": 1}
    with pytest.raises(UsageError, match=r"input\.where"):
        submit(job_for(tmp_path, "score > 1"))
