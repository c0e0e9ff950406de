"""`format: document`."""

import json

import docx
import pypdf
import pytest
from pypdf.generic import ContentStream, DictionaryObject, NameObject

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
    save(tmp_path / "in/scan.tiff", "II*")
    job = make_job(tmp_path, input={"path": "in", "format": "document"})
    (warning,) = submit(job).warnings
    assert "not data: 1" in warning and "scan.tiff" in warning
    assert [(json.loads(row["input"])["path"], row["text"]) for row in rows_of(job)] == [
        (str(tmp_path / "in" / name), f"re: {text}") for name, text in TEXTS.items()
    ]
    (tmp_path / "in/README.md").unlink()
    with pytest.raises(UsageError, match="gone"):
        submit(job)
    with pytest.raises(UsageError, match=r"scan\.tiff"):
        submit(make_job(tmp_path, input={"path": "in/scan.tiff", "format": "document"}, output="o"))


def write_pdf(path, *pages, password=None):
    def named(**values):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in values.items()})

    writer = pypdf.PdfWriter()
    font = named(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, content = writer.add_blank_page(600, 800), ContentStream(None, writer)
        page[NameObject("/Resources")] = named(Font=named(F1=font))
        content.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET".encode() if text else b"")
        page.replace_contents(content)
        page.compress_content_streams()
    if password:
        writer.encrypt(password, algorithm="AES-256")
    writer.write(path)


def rows_in(folder):
    submit(job := make_job(folder, input={"path": "in", "format": "document"}))
    return {row["source"].rpartition("/")[2]: row for row in rows_of(job)}


def test_pdf_and_word_files_give_their_text_with_tables_in_place(tmp_path):
    (tmp_path / "in").mkdir()
    write_pdf(tmp_path / "in/a.PDF", "Page one", "Page two")
    document = docx.Document()
    document.add_paragraph("Before")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Total", "12 €"), strict=True):
        cell.text = text
    document.add_paragraph("After")
    document.save(tmp_path / "in/b.docx")
    save(tmp_path / "in/~$b.docx", "the lock of an open file")
    assert {name: row["text"] for name, row in rows_in(tmp_path).items()} == {
        "a.PDF": "re: Page one\n\nPage two",
        "b.docx": "re: Before\nTotal\t12 €\nAfter",
    }


def test_a_document_with_no_text_to_give_is_an_invalid_row_that_says_why(tmp_path):
    save(tmp_path / "in/broken.pdf", "%PDF-1.7")
    save(tmp_path / "in/broken.docx", "PK")
    write_pdf(tmp_path / "in/good.pdf", "Text")
    write_pdf(tmp_path / "in/scan.pdf", "")
    write_pdf(tmp_path / "in/locked.pdf", "Text", password="secret")
    write_pdf(tmp_path / "in/inflating.pdf", "x" * (33 << 20))
    docx.Document().save(tmp_path / "in/empty.docx")
    causes = {
        "broken.pdf": "damaged",
        "broken.docx": "damaged",
        "scan.pdf": "OCR",
        "locked.pdf": "encrypted",
        "inflating.pdf": "limit of 32 MiB",
        "empty.docx": "no text",
    }
    rows = rows_in(tmp_path)
    assert rows.pop("good.pdf")["status"] == "ok" and rows.keys() == causes.keys()
    for name, row in rows.items():
        assert row["status"] == "invalid" and causes[name] in row["error_message"], name
