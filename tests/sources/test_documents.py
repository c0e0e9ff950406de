"""`format: document`: which files get a row, and what the row says."""

import json
import re

import pytest

from batchgen.errors import UsageError
from batchgen.render import windows
from batchgen.sources import documents
from tests.sources.test_formats import save
from tests.support.documents import SCAN, line, rows_in, word_document, write_pdf
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of

TEXTS = {"README.md": "# Café\n\nOne.\n", "b/page.HTML": "<p>Two</p>", "c.txt": "a,b\r\n1,2"}


def test_each_text_file_is_a_record(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 1)
    for name, text in TEXTS.items():
        save(tmp_path / "in" / name, text.encode("utf-16" if name == "c.txt" else "utf-8-sig"))
    job = make_job(tmp_path, input={"path": "in", "format": "document"})
    submit(job)
    assert [(json.loads(row["input"])["path"], row["text"]) for row in rows_of(job)] == [
        (str(tmp_path / "in" / name), f"re: {text}") for name, text in TEXTS.items()
    ]
    (tmp_path / "in/README.md").unlink()
    with pytest.raises(UsageError, match="gone"):
        submit(job)


def test_what_the_libraries_read_is_read_whatever_its_name(tmp_path):
    write_pdf(tmp_path / "in/a.PDF", line("Page one"), line("Page two"))
    write_pdf(tmp_path / "in/attachment", line("No extension"))
    word_document("<w:p><w:r><w:t>Renamed</w:t></w:r></w:p>").save(tmp_path / "in/b.doc")
    save(tmp_path / "in/c.rtf", r"{\rtf1\ansi A letter\par}")
    for hidden in ("~$b.docx", ".DS_Store", "Thumbs.db"):
        save(tmp_path / "in" / hidden, "no document")
    texts = {name: re.sub("#+ ", "", row["text"]) for name, row in rows_in(tmp_path).items()}
    assert texts == {
        "a.PDF": "re: Page one\n\nPage two",
        "attachment": "re: No extension",
        "b.doc": "re: Renamed",
        "c.rtf": "re: A letter",
    }


@pytest.mark.parametrize("keep", [None, ["path"]])
def test_a_file_with_no_text_to_give_is_an_invalid_row_with_its_path(tmp_path, keep):
    folder = tmp_path / "in"
    write_pdf(folder / "good.pdf", line("Text"))
    write_pdf(folder / "scan.pdf", SCAN)
    write_pdf(folder / "locked.pdf", line("Text"), password="secret")
    word_document().save(folder / "blank.docx")
    save(folder / "broken.pdf", "%PDF-1.7")
    save(folder / "broken.docx", "PK")
    save(folder / "broken.doc", b"\xd0\xcf\x11\xe0")
    save(folder / "empty.txt", "")
    save(folder / "latin.txt", "café au lait".encode("cp1252"))
    save(folder / "mail.eml", "Subject: Hello")
    save(folder / "photo.tiff", "II*")
    causes = {
        "scan.pdf": "OCR",
        "locked.pdf": "encrypted",
        "blank.docx": "no text",
        "broken.pdf": "damaged",
        "broken.docx": "damaged",
        "broken.doc": "damaged",
        "empty.txt": "empty",
        "latin.txt": "input.csv.encoding",
        "mail.eml": "not read",
        "photo.tiff": "not read",
    }
    rows = rows_in(tmp_path, keep=keep)
    assert rows.pop("good.pdf")["status"] == "ok"
    assert rows.keys() == causes.keys()
    for name, row in rows.items():
        assert row["status"] == "invalid"
        assert causes[name] in row["error_message"], name
        assert json.loads(row["input"]) == {"path": str(folder / name)}


def test_scanned_pages_are_named_unless_they_are_allowed(tmp_path):
    write_pdf(tmp_path / "in/mixed.pdf", line("Cover"), SCAN, line("Terms"), *[SCAN] * 4)
    write_pdf(tmp_path / "in/scan.pdf", SCAN)
    row = rows_in(tmp_path)["mixed.pdf"]
    assert row["status"] == "invalid"
    assert "pages 2, 4-7" in row["error_message"]
    assert "input.allow_scanned_pages" in row["error_message"]
    source = {"path": "in", "format": "document", "allow_scanned_pages": True}
    job = make_job(tmp_path, input=source, output="allowed")
    submit(job)
    mixed, scan = rows_of(job)
    assert "Cover" in mixed["text"] and "Terms" in mixed["text"]
    assert scan["status"] == "invalid"


def test_a_job_whose_listing_left_files_out_goes_on_and_gives_them_rows(tmp_path, monkeypatch):
    save(tmp_path / "in/a.txt", "")
    save(tmp_path / "in/b.txt", "Text")
    save(tmp_path / "in/c.rtf", r"{\rtf1\ansi A letter\par}")
    with monkeypatch.context() as earlier:
        earlier.setattr(documents.Documents, "lists_empty_files", False)
        earlier.setattr(documents, "_HIDDEN", re.compile(r"\.rtf$"))
        before = rows_in(tmp_path)
    assert list(before) == ["b.txt"]
    rows = rows_in(tmp_path)
    assert rows["b.txt"] == before["b.txt"]
    assert [row["status"] for row in rows.values()] == ["invalid", "ok", "ok"]
