"""`format: document`."""

import json

import pytest

from batchgen.errors import UsageError
from batchgen.render import windows
from tests.sources.test_formats import save
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of

TEXTS = {"README.md": "# Café\n\nOne.\n", "b/page.HTML": "<p>Two</p>", "c.txt": "a,b\r\n1,2"}


def test_each_file_is_a_record_and_other_kinds_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 1)
    for name, text in TEXTS.items():
        save(tmp_path / "in" / name, text.encode("utf-16" if name == "c.txt" else "utf-8-sig"))
    save(tmp_path / "in/scan.pdf", "%PDF-1.7")
    job = make_job(tmp_path, input={"path": "in", "format": "document"})
    (warning,) = submit(job).warnings
    assert "not data: 1" in warning and "scan.pdf" in warning
    assert [(json.loads(row["input"])["path"], row["text"]) for row in rows_of(job)] == [
        (str(tmp_path / "in" / name), f"re: {text}") for name, text in TEXTS.items()
    ]
    (tmp_path / "in/README.md").unlink()
    with pytest.raises(UsageError, match="gone"):
        submit(job)
    with pytest.raises(UsageError, match=r"scan\.pdf"):
        submit(make_job(tmp_path, input={"path": "in/scan.pdf", "format": "document"}, output="o"))
