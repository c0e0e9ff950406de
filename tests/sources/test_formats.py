"""Every input format, as people really save it."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchgen.errors import BatchgenError, UsageError
from batchgen.render import windows
from batchgen.sources import csv_files, json_files, lines
from batchgen.sources.files import list_input
from batchgen.spec.job import Job
from batchgen.state.documents import Cursor
from batchgen.state.tables import RESULT_SCHEMA
from tests.support.in_process import submit
from tests.support.jobs import assert_each_once, make_job, prompts, rows_of

RECORDS = [{"id": "007", "prompt": "Café, s'il vous plaît"}, {"id": "a2", "prompt": 'a "b"\nc'}]
CLEAN = 'id,prompt\n007,"Café, s\'il vous plaît"\na2,"a ""b""\nc"\n'


def as_csv(records, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def as_jsonl(records):
    return "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records).encode()


def as_parquet(records):
    sink = io.BytesIO()
    table = records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)
    pq.write_table(table, sink, row_group_size=3)
    return sink.getvalue()


WRITERS = {
    "csv": as_csv,
    "tsv": lambda records: as_csv(records, delimiter="\t"),
    "jsonl": as_jsonl,
    "json": lambda records: json.dumps(records, indent=1, ensure_ascii=False).encode(),
    "parquet": as_parquet,
}
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)


def first_window(path, data, cursor=None, **options):
    save(path, data)
    job = Job(input={"path": str(path), **options}, model="m", output=f"{path}-out")
    return next(windows.read_windows(job, list_input(job.input, job.output), cursor or Cursor()))


def fields_in(path, data, **options):
    window = first_window(path, data, **options)
    assert not window.unreadable
    return [json.loads(record.input) for record in window.all_records()]


def why_unreadable(path, data, **options):
    window = first_window(path, data, **options)
    assert not window.all_records()
    return window.unreadable[0]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-32"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        as_csv(RECORDS, lineterminator="\r\n"),
        as_csv(RECORDS, delimiter=";"),
        as_csv(RECORDS, delimiter="|"),
        b"sep=;\r\n" + as_csv(RECORDS, delimiter=";"),
        "\n,\n" + CLEAN.replace("\na2", "\n\n,\na2") + "\n \n",
        "Tickets, March\nExported on Monday,\n\n" + CLEAN,
        CLEAN.replace("id,prompt", " ID , Prompt "),
        CLEAN.replace("\na2", "\nid,prompt\na2"),
        CLEAN.replace("id,prompt", "id, prompt").replace(',"', ', "'),
    ],
    ids=range(15),
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, data):
    assert fields_in(tmp_path / "a.csv", data) == RECORDS


@pytest.mark.parametrize("format_", ["json", "jsonl", "tsv"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_text_formats_take_a_byte_order_mark(tmp_path, format_, encoding):
    data = WRITERS[format_](RECORDS).decode().encode(encoding)
    assert fields_in(tmp_path / f"a.{format_}", data) == RECORDS


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a"])
@pytest.mark.parametrize(
    "text",
    [
        '[{"a": "x"}, {"a": "y"}]',
        '[{"a": "x"},\n{"a": "y"}]',
        '[{"a": "x"}\n,{"a": "y"}\n]',
        '[{\n  "a": "x"\n}, {\n  "a": "y"\n}]\n',
        '{\n  "a": "x"\n}\n{\n  "a": "y"\n}\n',
        '\r\n{"a": "x"}\r\n\r\n{"a": "y"}',
    ],
)
def test_the_layout_of_json_is_told_from_its_content(tmp_path, name, text):
    assert fields_in(tmp_path / name, text) == [{"a": "x"}, {"a": "y"}]


@pytest.mark.parametrize("format_", WRITERS)
def test_a_file_with_no_extension_is_told_from_its_content(tmp_path, format_):
    assert fields_in(tmp_path / "part-0", WRITERS[format_](RECORDS)) == RECORDS


def test_a_spreadsheets_unicode_text_is_a_table(tmp_path):
    data = WRITERS["tsv"](RECORDS).decode().encode("utf-16")
    assert fields_in(tmp_path / "a.txt", data) == RECORDS


def test_text_lines_are_kept_as_written(tmp_path):
    found = fields_in(tmp_path / "a.txt", ' a,\t"b" \r\n\r\n{"c": 1}\u2028d')
    assert found == [{"text": ' a,\t"b" '}, {"text": '{"c": 1}\u2028d'}]


def test_spaces_in_cells_are_kept(tmp_path):
    found = fields_in(tmp_path / "a.csv", "id,prompt\n1,  x \n2, y\n")
    assert [fields["prompt"] for fields in found] == ["  x ", " y"]


def test_a_single_column_keeps_its_commas(tmp_path):
    found = fields_in(tmp_path / "a.csv", 'question\nWhy, then?\n"Yes, no"\nA, b; c\n')
    assert [fields["question"] for fields in found] == ["Why, then?", "Yes, no", "A, b; c"]


def test_an_unclear_delimiter_names_the_setting_that_settles_it(tmp_path):
    text = "a,b;c\n1,2;3\n"
    assert "input.csv.delimiter" in why_unreadable(tmp_path / "a.csv", text)
    assert fields_in(tmp_path / "a.csv", text, csv={"delimiter": ";"}) == [{"a,b": "1,2", "c": "3"}]


def test_an_unclear_encoding_names_the_setting_that_settles_it(tmp_path):
    greeting = "Привет, добрый человек"
    text, path = f"prompt\n{greeting}\n", tmp_path / "a.csv"
    assert "input.csv.encoding" in why_unreadable(path, text.encode("cp1251"))
    for encoding in ("cp1251", "utf-8-sig"):
        found = fields_in(path, text.encode(encoding), csv={"encoding": "cp1251"})
        assert found == [{"prompt": greeting}]


@pytest.mark.parametrize("format_", ["csv", "tsv", "json", "jsonl"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_a_file_with_no_mark_is_read_only_by_the_named_encoding(tmp_path, format_, encoding):
    path, data = tmp_path / f"a.{format_}", WRITERS[format_](RECORDS).decode().encode(encoding)
    assert f"input.csv.encoding to the one that it is in, such as {encoding}" in why_unreadable(
        path, data
    )
    assert fields_in(path, data, csv={"encoding": encoding}) == RECORDS


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl", "a.json"])
@pytest.mark.parametrize("before", [1, 3000])
def test_the_line_that_does_not_decode_is_named(tmp_path, name, before):
    plain, polish = ({"prompt": text} for text in ("x" * 100, "żółw"))
    records = [*[plain] * before, polish]
    text = {"csv": as_csv, "txt": as_csv}.get(name[2:], as_jsonl)(records).decode()
    if name == "a.json":
        text = "[\n" + text.strip().replace("\n", ",\n") + "\n]"
    line = text[: text.index("ż")].count("\n") + 1
    assert f"line {line} is not UTF-8" in why_unreadable(tmp_path / name, text.encode("cp1250"))


@pytest.mark.parametrize("encoding", ["cp1250", "shift_jis", "utf-16"])
def test_a_named_encoding_resumes_from_a_cursor(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    records = [{"prompt": f"§\n{n}"} for n in range(5)]
    data, found, cursor = as_csv(records).decode().encode(encoding), [], Cursor()
    while cursor:
        window = first_window(tmp_path / "a.csv", data, cursor, csv={"encoding": encoding})
        found += [json.loads(record.input) for record in window.all_records()]
        cursor = window.next
    assert found == records


def test_every_frame_of_a_zstd_file_is_read(tmp_path):
    data = b"".join(PACKERS["zst"](as_jsonl([record])) for record in RECORDS)
    assert fields_in(tmp_path / "a.jsonl.zst", data) == RECORDS


def test_a_csv_may_have_no_header(tmp_path):
    found = fields_in(tmp_path / "a.csv", "1,x\n2,y\n", csv={"header_row": 0})
    assert found == [{"column_1": "1", "column_2": "x"}, {"column_1": "2", "column_2": "y"}]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        *[(f"a.jsonl.{n}", pack(as_jsonl(prompts(99)))[:-9], "cut") for n, pack in PACKERS.items()],
        ("a.parquet", as_parquet(RECORDS)[:-9], "cut off"),
        ("a.json", '[{"a": "x"},\n{"a": "y"}', "closing `]`"),
        ("a.json", '[{"a": "x"}\n{"a": "y"}]', "line 2 lacks a comma"),
        ("a.json", '// notes\n[\n{"a": "x"},\n{"a": "y"}\n]', "line 1 is not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", 'id,prompt\n1,x\n2,"y\n3,z\n', "line 3 is never closed"),
        ("a.csv", "prompt,prompt\nx,y\n", "two columns named `prompt`"),
        ("a.ods", b"PK\x03\x04\x14\x00\x06\x00", "Save it as CSV"),
    ],
    ids=range(12),
)
def test_a_damaged_file_yields_its_cause_and_no_records(tmp_path, name, data, cause):
    assert cause in why_unreadable(tmp_path / name, data)


@pytest.mark.parametrize(
    "bad",
    [b"not json", b'{"prompt": "cut', b"{", b"7", b"[1]", b'{"a":' * 101 + b"1" + b"}" * 101],
    ids=range(6),
)
@pytest.mark.parametrize("at", [0, 1, 2])
def test_a_bad_line_is_one_invalid_record(tmp_path, bad, at):
    saved = as_jsonl(RECORDS).splitlines()
    saved.insert(at, bad)
    records = first_window(tmp_path / "a.jsonl", b"\n".join(saved)).all_records()
    invalid = records.pop(at)
    assert (invalid.error_code, json.loads(invalid.input)) == ("parse_error", {"raw": bad.decode()})
    assert invalid.error_message.startswith(f"Line {at + 1} ")
    assert [json.loads(record.input) for record in records] == RECORDS


def test_a_row_with_too_many_cells_is_one_invalid_record(tmp_path):
    records = first_window(tmp_path / "a.csv", "id,prompt\n1,a\n2,b,c\n3,d\n").all_records()
    assert [record.error_code for record in records] == [None, "parse_error", None]


def test_a_record_over_the_limit_is_refused_without_being_held(tmp_path, monkeypatch):
    for module in (lines, json_files, csv_files):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 2000)
    records = [RECORDS[0], {"prompt": "x" * 900_000}, RECORDS[1]]
    found = first_window(tmp_path / "a.jsonl", as_jsonl(records)).all_records()
    assert [record.error_code for record in found] == [None, "parse_error", None]
    assert "over the limit" in found[1].error_message
    assert len(found[1].input) < 2000
    assert "a record is over" in why_unreadable(tmp_path / "a.json", json.dumps(records))


@pytest.mark.parametrize("format_", WRITERS)
def test_a_five_megabyte_prompt_is_one_record(tmp_path, format_):
    records = [{"id": "1", "prompt": "long\u2028" * 750_000}, *RECORDS]
    assert fields_in(tmp_path / f"a.{format_}", WRITERS[format_](records)) == records


@pytest.mark.parametrize("text", ['{"prompt": "a\\ud83d"}', '[{"prompt": "a\\ud83d"}]'])
def test_a_lone_surrogate_is_replaced(tmp_path, text):
    assert fields_in(tmp_path / "a.json", text) == [{"prompt": "a\ufffd"}]


def test_an_array_may_hold_what_python_writes_and_strict_json_forbids(tmp_path):
    found = fields_in(tmp_path / "a.json", '[{"prompt": "a\tb", "score": NaN}]')
    assert found == [{"prompt": "a\tb", "score": None}]


def test_zstd_may_begin_with_a_frame_to_skip_as_pzstd_writes_it(tmp_path):
    data = b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0" + PACKERS["zst"](as_jsonl(RECORDS))
    assert fields_in(tmp_path / "a.jsonl.zst", data) == RECORDS


def test_parquet_values_print_as_their_own_type_does(tmp_path):
    table = pa.table(
        {
            "id": [datetime.date(2026, 1, 2)],
            "small": pa.array([0.1], pa.float32()),
            "price": [decimal.Decimal("1.10")],
            "bytes": ["é".encode()],
        }
    )
    save(tmp_path / "in/a.parquet", as_parquet(table))
    submit(job := make_job(tmp_path, request={"prompt": "{{ small }} {{ price }} {{ bytes }}"}))
    assert [(r["id"], r["text"]) for r in rows_of(job)] == [("2026-01-02", "re: 0.1 1.10 é")]


def test_formats_and_compressions_mix_in_nested_folders(tmp_path):
    expected = []
    for format_, write in WRITERS.items():
        for suffix, pack in ({"": bytes} | ({} if format_ == "parquet" else PACKERS)).items():
            expected += (records := prompts(2, format_ + suffix))
            save(
                tmp_path / "in" / format_ / f"a.{format_}.{suffix}".rstrip("."),
                pack(write(records)),
            )
    save(tmp_path / "in/empty.jsonl.gz", gzip.compress(b""))
    submit(job := make_job(tmp_path))
    assert_each_once(job, expected)


def test_hive_folders_become_fields(tmp_path):
    save(tmp_path / "in/day=2026-01-01/city=S%C3%A3o/a.txt", "hi\n")
    submit(job := make_job(tmp_path, request={"prompt": "{{ day }} {{ city }} {{ text }}"}))
    assert rows_of(job)[0]["text"] == "re: 2026-01-01 São hi"


def test_ids_are_kept_as_written_and_duplicates_both_run(tmp_path):
    ids = ["1", '"a2"', '"007"', "12345678901234567890123", '"2026-01-02"', "1.10", "1"]
    save(tmp_path / "in/a.jsonl", "".join(f'{{"id": {i}, "prompt": "x"}}\n' for i in ids))
    submit(job := make_job(tmp_path))
    assert [(r["id"], r["status"]) for r in rows_of(job)] == [(i.strip('"'), "ok") for i in ids]


def test_parts_with_and_without_errors_share_one_schema(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    submit(make_job(tmp_path, [*prompts(2), {"prompt": ""}, {"prompt": None}]))
    schemas = [pq.read_schema(part) for part in (tmp_path / "out/results").iterdir()]
    assert len(schemas) > 1
    assert all(schema.equals(RESULT_SCHEMA) for schema in schemas)


def test_a_cut_off_file_is_named_and_runs_once_it_is_mended(tmp_path):
    packed = gzip.compress(as_jsonl(prompts(50, "b")))
    save(tmp_path / "in/b.jsonl.gz", packed[:-20])
    job = make_job(tmp_path, prompts(2))
    with pytest.raises(BatchgenError, match=r"b\.jsonl\.gz") as raised:
        submit(job)
    assert raised.value.exit_code == 1
    assert not (tmp_path / "out/_SUCCESS").exists()
    assert_each_once(job, prompts(2))
    save(tmp_path / "in/b.jsonl.gz", packed)
    submit(job)
    assert_each_once(job, prompts(2) + prompts(50, "b"))


def test_an_input_with_only_a_header_is_an_error(tmp_path):
    save(tmp_path / "in/a.csv", "id,prompt\n")
    with pytest.raises(UsageError, match="no records"):
        submit(make_job(tmp_path))


TEXT = st.text(",;|\t\"'\r\n \\{}[]=a0\0\x1b\x85\xa0\u2028\ufeffé猫🙂")
LINE = TEXT.map(lambda text: "x" + text.replace("\n", "").replace("\r", ""))


@pytest.mark.parametrize("format_", [*WRITERS, "txt"])
@settings(max_examples=20)
@given(data=st.data(), size=st.integers(1, 4), packer=st.sampled_from([None, *PACKERS]))
def test_records_come_back_when_each_window_resumes_from_a_cursor(
    tmp_path, monkeypatch, format_, data, size, packer
):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", size)
    texts = data.draw(st.lists(LINE if format_ == "txt" else TEXT, min_size=1, max_size=7))
    if format_ == "txt":
        records, saved = [{"text": text} for text in texts], "\n".join(texts).encode()
    else:
        records = [{"id": f"{n:03}", "prompt": text} for n, text in enumerate(texts)]
        saved = WRITERS[format_](records)
    if packer and format_ != "parquet":
        saved = PACKERS[packer](saved)
    found, cursor = [], Cursor()
    while cursor:
        window = first_window(tmp_path / f"a.{format_}", saved, cursor)
        assert not window.unreadable
        found += [(record.row, json.loads(record.input)) for record in window.all_records()]
        cursor = window.next
    assert found == list(enumerate(records))
