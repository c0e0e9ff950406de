"""Format 3 stopped after three chunks of a PDF, whose text now comes out differently."""

import re
import shutil

import pytest

from batchgen.errors import BatchgenError, UsageError
from batchgen.prepare import readers
from batchgen.render import windows
from batchgen.sources import base, documents
from batchgen.spec.job import Job
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from tests.support.documents import SCAN, write_pdf
from tests.support.faults import Memory
from tests.support.in_process import retry, submit
from tests.support.jobs import ROOT, rows_of
from tests.support.offline import COMPLETION_MODEL

FIXTURES = ROOT / "tests/fixtures/format-3"
FOLDER = "s3://fixture/in"
PDF = f"{FOLDER}/b.pdf"


@pytest.fixture(autouse=True)
def store(monkeypatch):
    files = {
        f"{FOLDER}/a.txt": (b"A first note.", "v1"),
        PDF: ((FIXTURES / "prices.pdf").read_bytes(), "v1"),
        f"{FOLDER}/c.txt": (b"A last note.", "v1"),
    }
    store = Memory(files)
    for module in (base, documents, windows):
        monkeypatch.setattr(module, "storage_for", lambda *_: store)
    return store


def job_at(output):
    source = {"path": FOLDER, "format": "document", "chunk": {"tokens": 32}}
    return Job(input=source, model=COMPLETION_MODEL, output=str(output))


@pytest.fixture
def job(tmp_path):
    return job_at(shutil.copytree(FIXTURES / "half-read-pdf", tmp_path / "out"))


def places_and_texts(job):
    return [(row["source"], row["row"], row["text"]) for row in rows_of(job)]


def snapshots_of(job):
    return Ledger(Output.open(job.output)).snapshots


def test_the_file_is_read_again_whole_and_the_others_are_not(job, tmp_path):
    first_row = rows_of(job)[0]
    assert submit(job).exit_code == 0
    text = " ".join(row["text"] for row in rows_of(job))
    assert re.findall(r"crate(\d+)", text) == [str(n) for n in range(24)]
    assert rows_of(job)[0] == first_row
    assert [snapshot.dropped for snapshot in snapshots_of(job)] == [[], [PDF]]

    fresh = job_at(tmp_path / "fresh")
    submit(fresh)
    assert places_and_texts(job) == places_and_texts(fresh)
    assert submit(job, pytest.fail).exit_code == 0


def test_a_retry_does_not_go_on_in_the_other_text(job):
    before = rows_of(job)
    with pytest.raises(UsageError, match=r"b\.pdf is half read"):
        retry(job)
    assert rows_of(job) == before
    assert submit(job).exit_code == 0


def test_a_file_that_is_refused_now_has_one_row_that_says_so(job, store, tmp_path):
    write_pdf(tmp_path / "scan.pdf", SCAN)
    store.objects[PDF] = (tmp_path / "scan.pdf").read_bytes(), "v1"
    submit(job)
    assert [row["status"] for row in rows_of(job)] == ["ok", "invalid", "ok"]


def test_a_file_that_has_also_changed_still_needs_a_sync(job, store):
    store.objects[PDF] = store.read(PDF) + b"\n", "v2"
    with pytest.raises(UsageError, match=r"b\.pdf: changed"):
        submit(job)


def test_a_job_of_today_goes_on_in_the_middle_of_the_file(tmp_path, monkeypatch):
    def stopping(*arguments):
        yield next(windows.read_windows(*arguments))
        raise BatchgenError("Stopped.")

    job = job_at(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(windows, "WINDOW_RECORDS", 4)
        patch.setattr(readers, "read_windows", stopping)
        with pytest.raises(BatchgenError, match="Stopped"):
            submit(job)
    assert Ledger(Output.open(job.output)).preparation.cursor_of(1, 0).pieces == 3
    assert submit(job).exit_code == 0
    assert len(snapshots_of(job)) == 1
