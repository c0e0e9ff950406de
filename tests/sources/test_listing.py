"""Which files an input path names."""

import pytest

from batchgen.errors import UsageError
from batchgen.sources.files import find_input, list_input
from tests.support.in_process import submit
from tests.support.jobs import assert_each_once, make_job, prompts


def listed(folder, names, path="in"):
    for name in names:
        (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "in" / name).write_text("x")
    job = make_job(folder, input=path)
    return [f.url.removeprefix(f"{folder}/in/") for f in list_input(job.input, job.output)]


def test_what_sits_beside_data_is_skipped(tmp_path):
    clutter = ["_SUCCESS", ".a.jsonl.crc", "a.crc", "d_$folder$", "_temporary/b.jsonl", "README.md"]
    data = ["_day=1/a.csv", "a.jsonl", "d/part-0"]
    assert listed(tmp_path, [*clutter, "~$a.csv", "cat.png", *data]) == data


def test_a_file_named_outright_is_never_skipped(tmp_path):
    assert listed(tmp_path, ["_a.log"], "in/_a.log") == ["_a.log"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("in/part[1].jsonl", ["part[1].jsonl"]),
        ("in/part[12].jsonl", ["part1.jsonl"]),
        ("in/*.jsonl", ["part1.jsonl", "part[1].jsonl"]),
        ("in/**/*.csv", ["a.csv", "d1/e/b.csv"]),
        ("in/d?", ["d1/e/b.csv"]),
        (["in/part1.jsonl", "in/a.csv", "in/part1.*"], ["part1.jsonl", "a.csv"]),
    ],
)
def test_a_path_names_exactly_its_files(tmp_path, path, expected):
    names = ["part[1].jsonl", "part1.jsonl", "a.csv", "d1/e/b.csv"]
    assert listed(tmp_path, names, path) == expected


def test_over_a_thousand_files_are_all_listed_in_order(tmp_path):
    names = [f"{n:04}.txt" for n in range(1100)]
    assert listed(tmp_path, names) == names


@pytest.mark.parametrize("path", ["nowhere", "in/*.csv", ["in", "nowhere"]])
def test_a_path_that_matches_nothing_is_an_error(tmp_path, path):
    with pytest.raises(UsageError, match="No input files at"):
        listed(tmp_path, ["a.jsonl"], path)


@pytest.mark.parametrize(
    ("name", "path", "format_", "says"),
    [
        ("a.png", "in", "auto", "`.png` files are not read.*Convert"),
        ("a.pdf", "in", "auto", "set input.format: document"),
        ("a.md", "in", "auto", "set input.format: document"),
        ("_a.txt", "in", "document", "hidden.*name it in input.path"),
    ],
)
def test_the_advice_fits_the_files_that_were_skipped(tmp_path, name, path, format_, says):
    with pytest.raises(UsageError, match=f"(?s){says}") as raised:
        listed(tmp_path, [name], {"path": path, "format": format_})
    assert ("set input.format: document" in str(raised.value)) == (name in ("a.md", "a.pdf"))


def test_skipped_files_are_counted(tmp_path):
    source = {"path": "in", "format": "document"}
    assert listed(tmp_path, ["a.md", ".b.md", "~$c.docx"], source) == ["a.md"]
    job = make_job(tmp_path, input=source)
    assert find_input(job.input, job.output).skipped == 2


def test_outputs_inside_the_input_folder_are_never_read(tmp_path):
    for output in ("in/first", "in/first", "in/second"):
        submit(
            job := make_job(
                tmp_path, None if (tmp_path / "in").exists() else prompts(2), output=output
            )
        )
        assert_each_once(job, prompts(2))


def test_one_jobs_output_can_be_anothers_input(tmp_path):
    submit(make_job(tmp_path, prompts(1)))
    submit(job := make_job(tmp_path, input="out", output="next", request={"prompt": "{{ text }}"}))
    assert_each_once(job, [{"id": "p0", "prompt": "re: p0"}])


def test_an_input_inside_the_output_is_refused(tmp_path):
    with pytest.raises(UsageError, match="inside the output"):
        listed(tmp_path, [], "out/in")
