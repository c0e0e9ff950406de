"""A large file is read in pieces, which must give the rows that one reader would."""

import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgen.errors import BatchgenError, UsageError
from batchgen.prepare import arrangement, readers, snapshots
from batchgen.render import windows
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from tests.support.in_process import submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of, write_jsonl

COLUMNS = ("id", "row", "status", "text", "error_message")


def rows_and_pieces(folder, name, group_bytes):
    job = make_job(folder, output=name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshots, "GROUP_BYTES", group_bytes)
        patch.setattr(windows, "WINDOW_RECORDS", 4)
        submit(job)
    rows = [[row[column] for column in COLUMNS] for row in rows_of(job)]
    return rows, len(Ledger(Output.open(job.output)).snapshots[0].pieces)


def assert_split_changes_nothing(folder, group_bytes):
    """Returns the number of pieces."""
    whole, split = rows_and_pieces(folder, "a", 1 << 30), rows_and_pieces(folder, "b", group_bytes)
    assert whole == (split[0], 0) and split[0]
    return split[1]


def line(prompt):
    return json.dumps({"prompt": prompt}, ensure_ascii=False).encode()


lines = st.sampled_from(
    [line("a"), line("é\u2028"), line("b" * 300), b"", b" \t", b"{", b"\xef\xbb\xbf"]
)


@pytest.mark.slow
@given(
    st.lists(lines, min_size=4, max_size=25),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    st.sampled_from([b"\n", b"\r\n"]),
    st.booleans(),
    st.integers(2, 12),
)
def test_lines_keep_their_rows_and_numbers(tmp_path_factory, found, mark, ending, ends, count):
    folder = tmp_path_factory.mktemp("job")
    data = mark + ending.join([line("first"), *found]) + ending * ends
    (folder / "in").mkdir()
    (folder / "in/a.jsonl").write_bytes(data)
    assert assert_split_changes_nothing(folder, len(data) // count) >= count


@pytest.mark.parametrize("row_group_size", [1, 7, 1000])
def test_parquet_is_split_between_and_within_row_groups(tmp_path, row_group_size):
    (tmp_path / "in").mkdir()
    table = pa.table({"prompt": [f"p{n}" for n in range(50)]})
    pq.write_table(table, path := tmp_path / "in/a.parquet", row_group_size=row_group_size)
    assert 4 <= assert_split_changes_nothing(tmp_path, path.stat().st_size) <= 5


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.jsonl", lambda text: gzip.compress(text.encode())),
        ("a.jsonl", lambda text: text.encode("utf-16")),
        ("a.json", lambda text: f"[\n{text.strip().replace(chr(10), ',')}\n]".encode()),
        ("a.txt", str.encode),
    ],
)
def test_a_file_that_cannot_be_entered_anywhere_is_read_whole(tmp_path, name, save):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(save("".join(json.dumps(r) + "\n" for r in prompts(20))))
    assert assert_split_changes_nothing(tmp_path, 50) == 0


@pytest.fixture
def split_job(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "GROUP_BYTES", 200)
    return make_job(tmp_path, prompts(30))


def test_a_touched_file_is_told_from_one_that_changed_in_any_piece(tmp_path, split_job):
    submit(split_job)
    os.utime(path := tmp_path / "in/a.jsonl", (1, 1))
    submit(split_job)
    for number in (1, 15, 29):
        write_jsonl(
            path,
            changed := [
                r | {"prompt": r["prompt"].replace(f"p{number}", f"q{number}")} for r in prompts(30)
            ],
        )
        with pytest.raises(UsageError, match=r"a\.jsonl: changed\n"):
            submit(split_job)
    submit(split_job, sync_input=True)
    assert_each_once(split_job, changed)


def test_a_file_that_changes_while_it_is_counted_ends_the_run(tmp_path, monkeypatch, split_job):
    count = readers.count_piece
    with monkeypatch.context() as patch:
        change = lambda: write_jsonl(tmp_path / "in/a.jsonl", prompts(40, "q"))  # noqa: E731
        patch.setattr(readers, "count_piece", lambda *arguments: change() or count(*arguments))
        with pytest.raises(BatchgenError, match=r"a\.jsonl could not be read to its end: it chang"):
            submit(split_job)
    submit(split_job, sync_input=True)
    assert_each_once(split_job, prompts(40, "q"))


@pytest.mark.parametrize("files", [1, 8])
def test_short_records_are_shared_among_readers_by_their_count(tmp_path, monkeypatch, files):
    monkeypatch.setattr(arrangement, "GROUP_RECORDS", 250)
    records = prompts(800)
    size = len(records) // files
    for number in range(files):
        write_jsonl(tmp_path / f"in/{number}.jsonl", records[number * size : (number + 1) * size])
    job = make_job(tmp_path)
    submit(job)
    assert len(Ledger(Output.open(job.output)).snapshots[0].groups) == 4
    assert_each_once(job, records)
