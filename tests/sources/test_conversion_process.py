"""Native code that hangs or crashes costs one file, and no more."""

import os
import signal

import pytest

from batchgen.sources.conversion import process
from tests.support.documents import line, rows_in, write_pdf

# The worker imports this at its start. Its library then meets a real fault on one kind of file.
FAULT = """
import ctypes, itertools, anydoc
real = anydoc.to_markdown_bytes
def faulty(data, *arguments, **options):
    if b"fault" in data:
        {}
    return real(data, *arguments, **options)
anydoc.to_markdown_bytes = faulty
"""


@pytest.fixture(autouse=True)
def fresh_workers():
    process.stop_workers()
    process._cache.clear()
    yield
    process.stop_workers()


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("ctypes.string_at(0)", "crashes"),
        ("bytearray(3 << 30)", "2 GiB"),
        ("sum(itertools.repeat(0))", "takes over the limit"),
    ],
)
def test_a_fault_in_a_library_makes_only_that_file_invalid(tmp_path, monkeypatch, fault, says):
    (tmp_path / "sitecustomize.py").write_text(FAULT.format(fault))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(process, "MAX_CPU_SECONDS", 0.5)
    (tmp_path / "in").mkdir()
    for name in ("before", "fault", "later"):
        (tmp_path / f"in/{name}.rtf").write_text(rf"{{\rtf1 {name}\par}}")
    rows = rows_in(tmp_path)
    assert [row["status"] for row in rows.values()] == ["ok", "invalid", "ok"]
    assert says in rows["fault.rtf"]["error_message"]


def test_a_worker_that_was_killed_from_outside_costs_no_file(tmp_path):
    write_pdf(tmp_path / "a.pdf", line("First"))
    write_pdf(tmp_path / "b.pdf", line("Second"))
    process.convert((tmp_path / "a.pdf").read_bytes(), "pdf")
    os.kill(process._idle_workers[0]._process.pid, signal.SIGKILL)
    assert "Second" in process.convert((tmp_path / "b.pdf").read_bytes(), "pdf").text
