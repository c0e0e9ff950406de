"""`--sync-input` throws away no paid answer, and keeps none whose files have changed."""

import base64
import gzip
import io
import json
import os

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.engines import Engine
from batchgen.errors import BatchgenError, UsageError
from batchgen.render import windows
from batchgen.run.clean import clean_job
from batchgen.state.output import Output
from tests.support.chains import Script, texts_of
from tests.support.documents import SCAN, line, write_pdf
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts, rows_of, write_jsonl
from tests.support.server import WARM_UP, answer, prompt_of

RECORDS = prompts(60)


def as_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def as_csv(records):
    return ("id,prompt\n" + "".join(f"{one['id']},{one['prompt']}\n" for one in records)).encode()


def as_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), sink := io.BytesIO())
    return sink.getvalue()


def as_xlsx(records):
    book = openpyxl.Workbook()
    for row in [["id", "prompt"], *(list(one.values()) for one in records)]:
        book.active.append(row)
    book.save(sink := io.BytesIO())
    return sink.getvalue()


WRITERS = {
    "a.jsonl": as_jsonl,
    "a.jsonl.gz": lambda records: gzip.compress(as_jsonl(records)),
    "a.json": lambda records: json.dumps(records).encode(),
    "a.csv": as_csv,
    "a.parquet": as_parquet,
    "a.xlsx": as_xlsx,
}


def half(data):
    return data[: len(data) // 2 + 3]


def nothing(data):
    return b""


def zeros(data):
    return bytes(len(data))


def first_line(data):
    return data.partition(b"\n")[0] + b"\n"


@pytest.fixture
def script():
    return Script()


def finished_job(folder, script, name):
    (file := folder / "in" / name).parent.mkdir()
    file.write_bytes(WRITERS[name](RECORDS))
    submit(job := make_job(folder), script)
    script.take()
    return job, file


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        *((name, half) for name in WRITERS if name != "a.csv"),
        ("a.jsonl", nothing),
        ("a.jsonl", zeros),
        ("a.parquet", zeros),
        ("a.csv", first_line),
    ],
)
def test_a_file_that_became_empty_or_unreadable_keeps_its_rows(
    tmp_path, script, monkeypatch, name, spoil
):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 25)
    job, file = finished_job(tmp_path, script, name)
    whole, before = file.read_bytes(), rows_of(job)
    file.write_bytes(spoil(whole))
    write_jsonl(tmp_path / "in/b.jsonl", prompts(1, "other"))
    with pytest.raises(BatchgenError, match=f"(?s)keep their rows.*{name}") as stop:
        submit(job, script, sync_input=True)
    assert stop.value.exit_code == batchgen.status(job).exit_code == 1
    assert rows_of(job)[:-1] == before
    assert script.take() == ["other0"]
    assert not (tmp_path / "out/_SUCCESS").exists()

    file.write_bytes(whole)
    assert submit(job, pytest.fail, sync_input=True).exit_code == 0
    assert rows_of(job)[:-1] == before


def test_a_file_that_is_gone_keeps_its_rows_until_the_new_ones_can_be_read(tmp_path, script):
    job, file = finished_job(tmp_path, script, "a.jsonl")
    before = rows_of(job)
    file.unlink()
    (tmp_path / "in/x.parquet").write_bytes(as_parquet(RECORDS[:30]))
    (tmp_path / "in/y.parquet").write_bytes(half(as_parquet(RECORDS[30:])))
    with pytest.raises(BatchgenError, match=r"y\.parquet"):
        submit(job, pytest.fail, sync_input=True)
    assert rows_of(job) == before

    (tmp_path / "in/y.parquet").write_bytes(as_parquet(RECORDS[30:]))
    assert submit(job, pytest.fail, sync_input=True).kept_answers == len(rows_of(job)) == 60


def test_a_file_with_no_answer_to_lose_is_replaced_as_it_is(tmp_path, script):
    job = make_job(tmp_path, RECORDS, output={"path": "out", "max_failed_fraction": 1})
    for text in ("not JSON\n", "still not JSON\nnor this\n"):
        (tmp_path / "in/b.jsonl").write_text(text)
        assert submit(job, script, sync_input=True).records.invalid == text.count("\n")


def test_a_cut_that_looks_like_an_edit_costs_nothing_once_it_is_mended(tmp_path, script):
    job, file = finished_job(tmp_path, script, "a.csv")
    before = texts_of(job)
    for count in (10, 40, 60):
        file.write_bytes(as_csv(RECORDS[:count]))
        assert submit(job, pytest.fail, sync_input=True).records.ok == count
    assert texts_of(job) == before
    assert not list(tmp_path.glob("out/_state/dropped/*"))


@pytest.mark.parametrize("is_cleaned", [False, True])
def test_a_file_that_comes_back_has_its_answers_until_clean(tmp_path, script, is_cleaned):
    job, file = finished_job(tmp_path, script, "a.jsonl")
    write_jsonl(tmp_path / "in/b.jsonl", prompts(1, "other"))
    submit(job, script)
    file.unlink()
    assert submit(job, pytest.fail, sync_input=True).records.ok == 1
    if is_cleaned:
        clean_job(Output.open(job.output))
    script.take()
    file.write_bytes(as_jsonl(RECORDS))
    assert submit(job, script).records.ok == 61
    assert len(script.take()) == (60 if is_cleaned else 0)


def test_scanned_pages_that_are_allowed_later_are_run_by_a_sync(tmp_path, script):
    write_pdf(tmp_path / "in/mixed.pdf", line("Cover"), SCAN)
    write_pdf(tmp_path / "in/typed.pdf", line("Terms"))
    source = {"path": "in", "format": "document"}
    submit(make_job(tmp_path, input=source), script)
    script.take()
    job = make_job(tmp_path, input=source | {"allow_scanned_pages": True})
    with pytest.raises(UsageError, match=r"mixed\.pdf: read otherwise"):
        submit(job, script)
    assert submit(job, script, sync_input=True).records.ok == 2
    assert ["Cover" in prompt for prompt in script.take()] == [True]


class Describing(Engine):
    """Answers with the bytes of the image."""

    async def send(self, request):
        content = prompt_of(request.body)
        if content == WARM_UP:
            return answer(request.body)
        url = next(part["image_url"]["url"] for part in content if "image_url" in part)
        return answer(request.body, base64.b64decode(url.partition(",")[2]).decode())


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_answer_is_kept_only_if_its_image_is_the_same(tmp_path, is_edited):
    (images := tmp_path / "images").mkdir()
    names = ["replaced", "touched", "same", "removed"]
    for name in names:
        (images / f"{name}.png").write_text("old")
    records = [{"id": name, "image": f"../images/{name}.png"} for name in names]
    job = make_job(
        tmp_path,
        records,
        input={"path": "in", "media_paths": ["images"]},
        request={"prompt": "Describe it.", "image_field": "image"},
    )
    submit(job, Describing)
    before = rows_of(job)
    assert submit(job, pytest.fail, sync_input=True).kept_answers == 0

    for text in ("new", "two"):
        (images / "replaced.png").write_text(text)
        os.utime(images / "touched.png", (1, 1))
        (images / "removed.png").unlink(missing_ok=True)
        if is_edited:
            write_jsonl(tmp_path / "in/a.jsonl", [one | {"note": text} for one in records])
        assert submit(job, Describing, sync_input=True).kept_answers == 3
        after = rows_of(job)
        assert [row["text"] for row in after] == [text, "old", "old", "old"]
        assert [row["finished_at"] for row in after[1:]] == [r["finished_at"] for r in before[1:]]
