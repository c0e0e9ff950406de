"""Which order a sample chooses. Windows hold 1,000 records here."""

import random

import pytest

from batchgen.errors import UsageError
from batchgen.prepare.arrangement import choose_order
from batchgen.prepare.snapshots import GROUP_BYTES, group_files
from batchgen.render import windows
from batchgen.storage.disk import Disk
from batchgen.survey.survey import survey_input
from tests.support.jobs import make_job, prompts
from tests.support.questions import questions_by_file, save_files, text

FORMATS = [
    "jsonl",
    "parquet",
    pytest.param("jsonl.gz", marks=pytest.mark.slow),
    pytest.param("csv", marks=pytest.mark.slow),
]
GREEDY = {"params": {"temperature": 0}}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 1000)


def chosen(folder, files, suffix="jsonl", **sections):
    save_files(folder / "in", files, suffix)
    job = make_job(folder, **sections)
    survey = survey_input(job)
    return choose_order(survey, group_files(survey.files, GROUP_BYTES))


def joined(files):
    return [record for records in files for record in records]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("layout", ["a question a file", "one file", "shuffled"])
def test_documents_that_are_far_apart_order_the_job(tmp_path, suffix, layout):
    files = questions_by_file(1200, 8, 2000)
    if layout != "a question a file":
        files = [joined(files)]
    if layout == "shuffled":
        random.Random(0).shuffle(files[0])
    order, saving = chosen(tmp_path, files, suffix)
    assert order == "job" and 0.6 < saving < 0.9  # it is 0.75, counting 320 bytes for a request


@pytest.mark.parametrize("suffix", FORMATS)
def test_short_records_that_are_sent_twice_order_the_job_if_they_can_be_merged(tmp_path, suffix):
    files = [prompts(10_000), prompts(10_000)[::-1]]
    order, saving = chosen(tmp_path, files, suffix, request=GREEDY)
    assert order == "job" and 0.25 < saving < 0.65
    assert chosen(tmp_path, files, suffix) == ("window", 0)


def test_few_documents_with_many_questions_order_the_job(tmp_path):
    assert chosen(tmp_path, questions_by_file(200, 30, 4000))[0] == "job"


def test_an_image_that_is_far_apart_orders_the_job(tmp_path):
    files = [[{"prompt": f"{q}?", "photo": f"/p/{n}.png"} for n in range(1500)] for q in range(4)]
    sections = {"input": {"path": "in", "media_paths": "/p"}, "request": {"image_field": "photo"}}
    assert chosen(tmp_path, files, **sections)[0] == "job"


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "prompt",
    [
        lambda n: f"What is {n} in words?",
        lambda n: f"{text(0, 3000)} {text(n + 1, 100)}",
        lambda n: f"{text(n % 20, 1000)} {text(n + 20, 100)}",
        lambda n: f"{text(n // 8, 1000)} question {n % 8}",
        lambda n: "the same" if n % 2 else text(n, 100),
    ],
    ids=["unrelated", "one system prompt", "20 of them", "sorted already", "one frequent prompt"],
)
def test_a_job_with_nothing_to_gain_keeps_its_windows(tmp_path, suffix, prompt):
    files = [[{"prompt": prompt(n)} for n in range(at, at + 2000)] for at in range(0, 8000, 2000)]
    order, saving = chosen(tmp_path, files, suffix, request=GREEDY)
    assert order == "window" and saving < 0.05


def test_documents_of_several_lines_in_csv_are_sampled_too(tmp_path):
    files = questions_by_file(1500, 4)
    for record in joined(files):
        record["prompt"] = record["prompt"].replace(" ", "\n")
    assert chosen(tmp_path, files, "csv")[0] == "job"


def test_the_sample_reads_a_small_part_of_the_input(tmp_path, monkeypatch):
    sizes, read = [], Disk.read
    monkeypatch.setattr(Disk, "read", lambda *a: sizes.append(len(data := read(*a))) or data)
    assert chosen(tmp_path, [joined(questions_by_file(4000, 8))])[0] == "job"
    assert sum(sizes) < 0.2 * (tmp_path / "in/000.jsonl").stat().st_size


@pytest.mark.parametrize(
    ("setting", "order"), [(True, "window"), ("Job", "job"), ("window", "window"), (False, "none")]
)
def test_a_setting_decides_for_a_job_of_one_window(tmp_path, setting, order):
    assert chosen(tmp_path, questions_by_file(9, 2), optimize={"order": setting}) == (order, None)


def test_window_holds_against_the_sample(tmp_path):
    assert chosen(tmp_path, questions_by_file(1500, 4), optimize={"order": "window"})[0] == "window"


def test_a_misspelt_setting_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"true, false, job or window. Did you mean `window`"):
        make_job(tmp_path, optimize={"order": "windows"})
