"""The checks before a run share what they fetch."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.look.chain_fields import first_step
from batchgen.look.fields import check_fields, first_records
from batchgen.render.renderer import Renderer
from batchgen.sources import look
from batchgen.sources.files import list_input
from batchgen.storage.disk import Disk
from tests.support.in_process import LocalPool, submit
from tests.support.jobs import make_job, prompts, write_jsonl

RECORDS = prompts(40)
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
WRITERS = {
    "jsonl": lambda path: path.write_bytes(LINES),
    "jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES)),
    "csv": lambda path: path.write_text("id,prompt\n" + "a,b\n" * 40),
    "parquet": lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path),
}


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """Lists an input file each time that any of it is read."""
    urls, read = [], Disk.read

    def counted(self, url, *span):
        urls.extend([url] * url.startswith(f"{tmp_path}/in/"))
        return read(self, url, *span)

    monkeypatch.setattr(Disk, "read", counted)
    return urls


@pytest.mark.parametrize("extension", WRITERS)
@pytest.mark.parametrize("selection", [{}, {"where": "id != 'p0'", "sample": {"count": 50}}])
def test_a_small_file_is_fetched_once_before_its_reader_starts(
    tmp_path, monkeypatch, fetched, extension, selection
):
    (tmp_path / "in").mkdir()
    paths = [tmp_path / "in" / f"{name}.{extension}" for name in "ab"]
    for path in paths:
        WRITERS[extension](path)
    job = make_job(
        tmp_path, input={"path": "in"} | selection, request={"prompt": "{{ prompt }} {other}"}
    )
    before, start = [], LocalPool.start
    monkeypatch.setattr(LocalPool, "start", lambda *a: before.extend(fetched) or start(*a))
    assert submit(job).records.ok == (50 if selection else 80)
    assert before == list(map(str, paths))


def test_checks_that_are_given_one_listing_share_it(tmp_path, fetched):
    job = make_job(tmp_path, RECORDS)
    check_fields(job, files := list_input(job.input, job.output))
    assert len(first_records(job, files, 1000)) == 40
    assert first_step(job, files, 100) == ({"id": None, "prompt": None}, False)
    assert len(fetched) == 1


def test_a_new_listing_sees_the_file_anew(tmp_path):
    job = make_job(tmp_path, RECORDS)
    check_fields(job, list_input(job.input, job.output))
    write_jsonl(tmp_path / "in" / "a.jsonl", prompts(40, "q"))
    assert first_records(job, list_input(job.input, job.output), 1)[0].id == "q0"


def test_what_does_not_fit_is_fetched_again(tmp_path, monkeypatch, fetched):
    monkeypatch.setattr(look, "MOST_BYTES", len(LINES))
    write_jsonl(tmp_path / "in" / "b.jsonl", RECORDS)
    job = make_job(tmp_path, RECORDS)
    files = list_input(job.input, job.output)
    first_records(job, files, 80)
    fetched.clear()
    assert len(first_records(job, files, 80)) == 80
    assert set(fetched) == {files[1].url}


def test_any_range_is_as_stored_whatever_is_held(tmp_path):
    job, dice = make_job(tmp_path, RECORDS), random.Random(0)
    for _ in range(50):
        files = list_input(job.input, job.output)
        storage = files.open(files[0], Renderer(job)).storage
        for _ in range(12):
            start, end = sorted(dice.sample(range(len(LINES) + 200), 2))
            assert storage.read(files[0].url, start, end) == LINES[start:end]
