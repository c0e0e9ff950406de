"""Exports in every format."""

import csv
import datetime
import decimal
import gzip
import json
import os
import random
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import UsageError
from batchgen.exports.writing import export
from batchgen.render import windows
from batchgen.results import reading, sorting
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.tables import RESULT_SCHEMA
from tests.support.in_process import Echo, submit
from tests.support.jobs import (
    finish,
    make_job,
    on_small_disk,
    prompts,
    rows_of,
    start_cli,
    write_jsonl,
)
from tests.support.server import answer, prompt_of


class Parrot(Echo):
    async def send(self, request):
        return answer(request.body, prompt_of(request.body))


def exported(job, path, *options):
    count = export(job.output, str(path), *options)
    if path.suffix == ".parquet":
        rows = pq.read_table(path).to_pylist()
    elif path.suffix == ".csv":
        assert path.read_bytes().startswith(b"\xef\xbb\xbf")
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
    else:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        rows = [json.loads(line) for line in data.decode().splitlines()]
    assert count == len(rows)
    return rows


def finished(folder, records=None, **sections):
    submit(job := make_job(folder, records, **sections), Parrot)
    return job


@pytest.mark.parametrize("name", ["e.jsonl", "e.jsonl.gz", "e.csv", "e.parquet"])
def test_a_file_is_in_input_order(tmp_path, monkeypatch, name):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 5)
    records = [{"id": f"{n:03}", "prompt": f'é\u2028"{n % 4}",\n' * (n % 3 + 1)} for n in range(14)]
    write_jsonl(tmp_path / "z.jsonl", records[:7])
    write_jsonl(tmp_path / "in/b.jsonl", records[10:])
    finished(tmp_path, input=["z.jsonl", "in"])
    job = finished(tmp_path, records[7:10], input=["z.jsonl", "in"])
    found = [(row["id"], row["prompt"], row["text"]) for row in exported(job, tmp_path / name)]
    assert found == [(r["id"], r["prompt"], r["prompt"]) for r in records]


def test_a_status_picks_rows(tmp_path):
    job = finished(tmp_path, [*prompts(2), {"id": "bad", "prompt": ""}])
    assert [r["id"] for r in exported(job, tmp_path / "e.csv", None, ["invalid"])] == ["bad"]
    assert exported(job, tmp_path / "e.parquet", None, ["failed"]) == []


def test_fields_from_parquet_keep_their_types(tmp_path):
    moment = datetime.datetime(2026, 1, 2, 3, 4, 5, 6)
    columns = {
        "prompt": pa.array(["x"]),
        "small": pa.array([7], pa.int8()),
        "huge": pa.array([2**64 - 1], pa.uint64()),
        "ratio": pa.array([0.1], pa.float32()),
        "price": pa.array([decimal.Decimal("1.10")]),
        "day": pa.array([moment.date()]),
        "clock": pa.array([moment.time()]),
        "at": pa.array([moment], pa.timestamp("us", "Europe/Paris")),
        "coarse": pa.array([1_700_000_000_123], pa.timestamp("ms", "Europe/Paris")),
        "local": pa.array([1_700_000_000_123], pa.timestamp("ms")),
        "exact": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns")),
        "took": pa.array([5], pa.duration("ms")),
        "blob": pa.array([b"\xff\x00"]),
        "word": pa.array([b"text"]),
        "nested": pa.array([{"days": [moment.date()], "ok": True}]),
        "counts": pa.array([[(1, "a")]], pa.map_(pa.int32(), pa.string())),
    }
    table = pa.table(
        {name: pa.concat_arrays([c, pa.nulls(1, c.type)]) for name, c in columns.items()}
    )
    key = uuid.UUID(int=7)
    pq.write_table(
        table.append_column("key", pa.array([key.bytes] * 2, pa.uuid())), tmp_path / "in"
    )
    export(finished(tmp_path).output, str(tmp_path / "e.parquet"))
    found = pq.read_table(tmp_path / "e.parquet")
    for name in columns:
        assert found[name].equals(table[name]), name
    assert found["key"][0].as_py() == str(key)


def test_fields_from_json_get_a_type_that_holds_them_all(tmp_path):
    records = [{"prompt": "x", "a": 1, "b": 1, "c": 1}, {"prompt": "y", "a": 2, "b": 0.5, "c": [2]}]
    rows = exported(finished(tmp_path, records), tmp_path / "e.parquet")
    assert [(r["a"], r["b"], r["c"]) for r in rows] == [(1, 1.0, "1"), (2, 0.5, "[2]")]


@pytest.mark.parametrize("name", ["e.jsonl", "e.parquet"])
def test_a_schemas_properties_become_columns_and_clashes_get_a_prefix(tmp_path, name):
    properties = {
        "status": {"type": "string"},
        "score": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
    }
    said = '{"status": "angry", "score": 3.0, "tags": ["a"]}'
    records = [{"prompt": said, "Status": "open", "score": 9}, {"prompt": "no JSON"}]
    request = {"json_schema": {"type": "object", "properties": properties}}
    job = finished(tmp_path, records, request=request, retry={"max_attempts": 1})
    names = ["status", "input_Status", "answer_status", "score", "answer_score", "tags"]
    found = [[row[name] for name in names] for row in exported(job, tmp_path / name)]
    assert found == [["ok", "open", "angry", 9, 3, ["a"]], ["failed", *[None] * 5]]


def test_a_cell_that_looks_like_a_formula_stays_text(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "+a", "-a", " =1", "-1.5", "a=b"]
    job = finished(tmp_path, [{"prompt": text, "=name": 1} for text in texts])
    rows = exported(job, tmp_path / "e.csv")
    assert [row["text"] for row in rows] == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert "'=name" in rows[0]


def test_the_openai_format_has_the_batch_apis_lines(tmp_path):
    embed = {"custom_id": "e", "url": "/v1/embeddings", "body": {"input": "abc"}}
    job = finished(tmp_path, [*prompts(1), embed, {"id": "bad", "prompt": ""}])
    chat, vector, bad = lines = exported(job, tmp_path / "e.jsonl", "openai")
    assert [line["custom_id"] for line in lines] == ["p0", "e", "bad"]
    assert len({line["id"] for line in lines}) == 3
    assert (chat["error"], chat["response"]["status_code"]) == (None, 200)
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == "p0"
    assert vector["response"]["body"]["data"] == [{"index": 0, "embedding": [3, 0.5]}]
    assert (bad["response"], bad["error"]["code"]) == (None, "empty_prompt")


def test_a_folder_gets_parquet_parts_and_is_never_mixed(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    job = finished(tmp_path, prompts(3))
    for _ in range(2):
        assert export(job.output, f"{tmp_path}/parts/") == 3
    assert sorted(pq.read_table(tmp_path / "parts")["prompt"].to_pylist()) == ["p0", "p1", "p2"]
    with pytest.raises(UsageError, match="holds other files"):
        export(job.output, f"{tmp_path}/in/")


@pytest.mark.parametrize(
    "name", ["in/a.jsonl", "out/results/e.parquet", "e.xls", "e.csv.zst", "e.xlsx.gz"]
)
def test_a_destination_that_would_harm_or_mislead_is_refused(tmp_path, name):
    job = finished(tmp_path, prompts(1))
    with pytest.raises(UsageError):
        export(job.output, str(tmp_path / name))


@pytest.mark.slow
def test_results_in_a_bucket_are_read_and_exported_to_it(tmp_path, minio, bucket):
    job = finished(tmp_path, prompts(3), output={"path": f"{bucket}/out", "storage_options": minio})
    assert [row["text"] for row in rows_of(job)] == ["p0", "p1", "p2"]
    export(job.output, f"{bucket}/e.jsonl")
    lines = fsspec.filesystem("s3", **minio).cat(f"{bucket}/e.jsonl").splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["p0", "p1", "p2"]


@pytest.mark.parametrize("max_runs", [2, 128])
def test_rows_that_do_not_fit_in_memory_are_sorted_on_disk(monkeypatch, max_runs):
    monkeypatch.setattr(sorting, "MEMORY_BYTES", 1 << 20)
    monkeypatch.setattr(sorting, "_BLOCK_BYTES", 16 << 10)
    monkeypatch.setattr(sorting, "MAX_RUNS", max_runs)
    numbers = random.Random(0).sample(range(20_000), 20_000)
    batches = (
        pa.table({"n": some, "text": [f"{n:1000}" for n in some]})
        for some in (numbers[at : at + 100] for at in range(0, 20_000, 100))
    )
    found, before, most = [], pa.total_allocated_bytes(), 0
    for rows in sorting.sorted_by(batches, "n"):
        found += map(int, rows["text"].to_pylist())
        most = max(most, pa.total_allocated_bytes() - before)
    assert found == sorted(numbers)
    assert most < 4 << 20  # of 20 MB


def test_large_rows_are_exported_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "MEMORY_BYTES", 4 << 20)
    records = [{"id": str(n), "prompt": f"{n % 7} {n:100000}"} for n in range(100)]
    output = Output.open(finished(tmp_path, records).output)
    batches = list(reading.in_input_order(output, Ledger(output), RESULT_SCHEMA.names))
    assert [id_ for rows in batches for id_ in rows["id"].to_pylist()] == [r["id"] for r in records]
    assert max(rows.nbytes for rows in batches) <= 4 << 20  # of 30 MB


@pytest.mark.slow
def test_a_temporary_folder_that_is_too_small_is_named_with_its_size(tmp_path):
    noise = [{"prompt": random.Random(n).randbytes(20_000).hex()} for n in range(50)]
    job, small = finished(tmp_path, noise), tmp_path / "small"
    environment = os.environ | {"TMPDIR": str(small)}
    arguments = ("export", job.output.path, tmp_path / "e.jsonl")
    error = finish(start_cli(*arguments, prefix=on_small_disk(small, "1m"), env=environment), 1)
    assert f"no space left in {small}. Its disk has 1.0 MiB" in error.stderr
    assert "Set TMPDIR to a folder with room for up to 11.5 MiB" in error.stderr
    assert not (tmp_path / "e.jsonl").exists()
