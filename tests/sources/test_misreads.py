"""Ordinary files that could be misread without a word."""

import datetime
import json

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from batchgen.state.documents import Cursor
from tests.sources.test_formats import fields_in, first_window, save, why_unreadable
from tests.support.in_process import submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of
from tests.support.planning import plan


def warnings_for(folder, name, data, **sections):
    save(folder / "in" / name, data)
    return " ".join(submit(make_job(folder, **sections)).warnings)


@pytest.mark.parametrize(("name", "at"), [("body", 0), ("body", 2), ("id", 0), ("prompt", 2)])
def test_a_cell_that_is_named_like_a_field_is_a_record(tmp_path, name, at):
    words = ["apple", "pear", "plum"]
    words.insert(at, name)
    assert fields_in(tmp_path / "a.csv", "\n".join(["word", *words])) == [
        {"word": w} for w in words
    ]
    table = "word,meaning\n" + "".join(f"{word},a thing\n" for word in words)
    assert [fields["word"] for fields in fields_in(tmp_path / "b.csv", table)] == words


@pytest.mark.parametrize(
    ("name", "data", "says"),
    [
        ("a.csv", "Questions for March\nprompt\nWhy?\n", "line 2 is taken for the header"),
        ("a.csv", "Questions\nprompt\nWhy?\n", "line 2 is taken for the header"),
        ("a.csv", "Questions\n\nprompt\nWhy?\n", "input.csv.header_row"),
        ("a.csv", "Customer question\nWhy?\n", None),
    ],
)
def test_what_was_skipped_or_assumed_is_said(tmp_path, name, data, says):
    said = warnings_for(tmp_path, name, data)
    assert says in said if says else not said


def test_plan_says_so_wherever_in_the_input_it_is(tmp_path):
    save(tmp_path / "in/a.csv", "Questions for March\nprompt\nWhy?\n")
    save(tmp_path / "in/README.md", "About")
    engine = {"type": "openai", "base_url": "http://127.0.0.1:9/v1"}
    said = " ".join(plan(make_job(tmp_path, engine=engine)).warnings)
    assert "input.csv.header_row" in said and "not data: 1" in said


@pytest.mark.parametrize("first", ["Name a river.", "Why?", "1,x", "ann@example.com"])
def test_a_first_line_that_may_be_a_record_is_refused_until_the_job_says(tmp_path, first):
    path, text = tmp_path / "a.csv", f"{first}\n{first}x\n"
    assert "input.csv.header_row: 0" in why_unreadable(path, text)
    assert [len(fields_in(path, text, csv={"header_row": row})) for row in (0, 1)] == [2, 1]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_table_of_lists_is_refused_and_a_record_with_lists_is_not(tmp_path, name):
    path, table = tmp_path / name, {"id": ["a", "b"], "prompt": ["Tide?", "Dune?"]}
    for indent in (None, 2):
        assert "whole table" in why_unreadable(path, json.dumps(table, indent=indent))
    assert fields_in(path, json.dumps([table])) == [table]
    chat = {"messages": [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]}
    assert fields_in(path, json.dumps(chat)) == [chat]
    assert len(fields_in(path, json.dumps(table), each="prompt")) == 2


def test_a_stray_quote_in_a_tsv_names_the_settings_that_settle_it(tmp_path):
    text, path = (
        'id\tprompt\n1\t"Twas cold\n2\tA metal\n3\tFive feet 2"\n4\tA bird\n',
        tmp_path / "a.tsv",
    )
    assert "input.csv.quote: none" in why_unreadable(path, text)
    found = fields_in(path, text, csv={"quote": "none"})
    assert [fields["prompt"] for fields in found] == [
        '"Twas cold',
        "A metal",
        'Five feet 2"',
        "A bird",
    ]
    assert len(fields_in(path, text, csv={"escape": '"'})) == 2


def test_backslashes_before_quotes_name_the_setting_that_reads_them(tmp_path):
    text, path = 'id,prompt\n1,"He said \\"no\\", then left"\n2,plain\n', tmp_path / "a.csv"
    assert "input.csv.escape" in first_window(path, text).all_records()[0].error_message
    assert fields_in(path, text, csv={"escape": "\\"})[0]["prompt"] == 'He said "no", then left'
    assert fields_in(path, "id,prompt\n1,'a, b'\n", csv={"quote": "'"})[0]["prompt"] == "a, b"


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt", "a.parquet", "a.arrow"])
def test_a_git_lfs_pointer_is_refused(tmp_path, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    assert "Git LFS" in why_unreadable(tmp_path / name, pointer)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_table_that_pandas_wrote_as_one_object_is_named(tmp_path, orient, indent):
    text = pa.Table.from_pylist(prompts(3)).to_pandas().to_json(orient=orient, indent=indent)
    assert 'orient="records"' in why_unreadable(tmp_path / "a.json", text)


def test_an_array_whose_first_line_ends_in_a_bracket_is_read(tmp_path):
    text = '[{"prompt": "a", "tags": ["x"]\n }, {"prompt": "b"}]'
    assert fields_in(tmp_path / "a.json", text) == json.loads(text)


def test_far_times_print_as_they_are_and_spare_their_neighbours(tmp_path):
    (tmp_path / "in").mkdir()
    until = pa.table({"until": pa.array([datetime.datetime(9999, 12, 31)], pa.timestamp("us"))})
    pq.write_table(
        until, tmp_path / "in/a.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    times = pa.array([0, 10**18], pa.timestamp("us"))
    pq.write_table(
        pa.table({"until": pa.StructArray.from_arrays([times], ["at"])}), tmp_path / "in/b.parquet"
    )
    submit(job := make_job(tmp_path, request={"prompt": "{{ until }}"}))
    first, second, third = (row["text"] for row in rows_of(job))
    assert (first, second) == ("re: 9999-12-31T00:00:00", 're: {"at": "1970-01-01T00:00:00"}')
    assert third.startswith('re: {"at": "')


def test_side_files_are_skipped_and_counted_and_a_saved_dataset_is_read(tmp_path):
    (folder := tmp_path / "in").mkdir()
    table = pa.Table.from_pylist(prompts(3))
    with pa.ipc.new_stream(folder / "data-00000-of-00001.arrow", table.schema) as writer:
        writer.write_table(table)
    for name in ("state.json", "dataset_info.json", "dataset_infos.json", "q1.csv.metadata"):
        save(folder / name, '{"a": 1}')
    (warning,) = submit(job := make_job(tmp_path)).warnings
    assert_each_once(job, prompts(3))
    assert "not data: 4" in warning
    assert submit(job).skipped_files == 4


def test_a_side_file_that_an_earlier_release_read_does_not_stop_the_job(tmp_path):
    save(tmp_path / "in/dataset_info.json", '{"prompt": "a"}')
    make_job(tmp_path, prompts(1))
    submit(make_job(tmp_path, input=["in", "in/dataset_info.json"]))
    assert submit(make_job(tmp_path)).records.ok == 2


@pytest.mark.parametrize("start", [0, 2, 3, 7])
def test_an_arrow_file_is_read_from_any_row(tmp_path, start):
    feather.write_feather(pa.Table.from_pylist(prompts(7)), tmp_path / "b", chunksize=3)
    window = first_window(tmp_path / "a", (tmp_path / "b").read_bytes(), Cursor(row=start))
    assert [(r.row, r.id) for r in window.all_records()] == [(n, f"p{n}") for n in range(start, 7)]
