"""Takes the text out of a PDF or a Word file. Each raises UnreadableFileError with the cause."""

import logging
from typing import Any

from batchgen.errors import UnreadableFileError, missing_extra
from batchgen.sources import archives
from batchgen.sources.base import OpenFile
from batchgen.sources.streams import MAX_RECORD_BYTES

_MOST_PAGE_BYTES = 32 << 20  # of all its pages' instructions, once inflated
_MARKS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_ENDINGS = {"p": "\n", "tc": "\t", "tr": "\n"}
# These hold settings, what was deleted or moved, or a second copy of a text box.
_LEFT_OUT = ("pPr", "del", "moveFrom", "Fallback")


def pdf_text(file: OpenFile) -> str:
    try:
        import pypdf
    except ImportError:
        raise missing_extra("Reading a PDF", "office") from None
    logging.getLogger("pypdf").setLevel(logging.ERROR)
    if file.file.size > archives.MOST_BYTES:
        raise UnreadableFileError(f"it is over the limit of {archives.MOST_BYTES >> 20} MiB")
    reader, size = pypdf.PdfReader(file.stored), 0
    if reader.is_encrypted and not reader.decrypt(""):
        raise UnreadableFileError("it is encrypted. Save a copy with no password")
    for page in reader.pages:
        try:
            size += 0 if (content := page.get_contents()) is None else len(content.get_data())
        except pypdf.errors.LimitReachedError:
            size += _MOST_PAGE_BYTES + 1
        if size > _MOST_PAGE_BYTES:
            limit = f"the limit of {_MOST_PAGE_BYTES >> 20} MiB"
            raise UnreadableFileError(f"its pages inflate to more than {limit}. Split it")
    pages = [page.extract_text().strip() for page in reader.pages]
    if not any(pages):
        raise UnreadableFileError("it has no text. If it is a scan, run OCR on it first")
    if blank := pages.count(""):
        file.note("scan", f"{blank} of its {len(pages)} pages have no text. Scans need OCR first.")
    return "\n\n".join(filter(None, pages))


def docx_text(file: OpenFile) -> str:
    try:
        import docx
    except ImportError:
        raise missing_extra("Reading a Word file", "office") from None
    archives.require_small(file.stored, MAX_RECORD_BYTES)
    if not (text := _text_in(docx.Document(file.stored).element.body).strip()):
        raise UnreadableFileError("it has no text. If it holds a scan, run OCR on it first")
    return text


def _text_in(element: Any) -> str:
    """python-docx's own `text` leaves out tracked insertions, content controls and text boxes."""
    name = str(element.tag).rpartition("}")[2]
    if name in _LEFT_OUT:
        return ""
    if name == "t" or name in _MARKS:
        return _MARKS.get(name) or str(element.text or "")
    inner = "".join(map(_text_in, element))
    if name in ("tc", "tr"):
        inner = inner.removesuffix("\n" if name == "tc" else "\t")
    return inner + _ENDINGS.get(name, "")
