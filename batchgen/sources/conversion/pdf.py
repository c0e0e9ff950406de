"""Takes each page of a PDF from pdf-inspector, or from PDFium where that would lose something."""

import itertools
import re
import unicodedata
from collections import Counter
from typing import Any, NamedTuple

import pdf_inspector
import pypdfium2
import pypdfium2.raw as pdfium

from batchgen.errors import UnreadableFileError
from batchgen.sources.conversion import pdf_layout
from batchgen.sources.conversion.pdf_page import (
    MAX_PAGE_CHARACTERS,
    Page,
    page_limit_error,
    read_page,
)
from batchgen.sources.conversion.result import MAX_PAGES, Converted

# A scan may carry this much real text, such as a stamp or a fax's header.
_MAX_STAMP_CHARACTERS = 300
# A page is a scan if pictures cover this share of it. Less will do if pdf-inspector takes it for
# a scan too, or if it has no text at all.
_MIN_SCAN_SHARE = 0.4
_MIN_SUSPECTED_SCAN_SHARE = 0.15
_MIN_SCAN_SHARE_WITHOUT_TEXT = 0.05
_MARKUP = re.compile(r"</?(u|s|sup|sub)>|[*\\]")


class _Inspected(NamedTuple):
    """Holds what pdf-inspector makes of one page."""

    markdown: str = ""
    ocr_reason: str | None = None
    has_columns: bool = False


def convert(data: bytes) -> Converted:
    with _opened(data) as document:
        pages = [read_page(document, index) for index in range(len(document))]
    inspected_pages = _inspect(data)
    texts = []
    scanned_pages = []
    for index, page in enumerate(pages):
        inspected = inspected_pages.get(index, _Inspected())
        # PDFium cuts a very long string short, so its own count may be under the limit.
        if len(inspected.markdown) > 2 * MAX_PAGE_CHARACTERS:
            raise page_limit_error(index, f"{MAX_PAGE_CHARACTERS:,} characters")
        if _needs_ocr(page, inspected):
            scanned_pages.append(index + 1)
        if page.is_garbled:
            continue
        if text := _text_of(page, inspected).strip("\n"):
            texts.append(text)
    return Converted("\n\n".join(texts), tuple(scanned_pages))


def _opened(data: bytes) -> Any:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
            raise UnreadableFileError("it is encrypted. Save a copy with no password") from None
        raise
    if len(document) > MAX_PAGES:
        raise UnreadableFileError(
            f"it has {len(document):,} pages, over the limit of {MAX_PAGES:,}. Split it"
        )
    if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
        raise UnreadableFileError("it is an XFA form, with no pages of its own. Print it to PDF")
    document.init_forms()
    return document


def _inspect(data: bytes) -> dict[int, _Inspected]:
    """Returns the pages by their index, from 0."""
    try:
        result = pdf_inspector.extract_pages_markdown_bytes(data)
    except ValueError:  # PDFium has opened it, and is the more forgiving
        return {}
    with_columns = set(result.pages_with_columns)  # these are numbered from 1
    return {
        page.page: _Inspected(page.markdown, page.ocr_reason, page.page + 1 in with_columns)
        for page in result.pages
    }


def _needs_ocr(page: Page, inspected: _Inspected) -> bool:
    """pdf-inspector alone would also refuse a logo over a short text, or a scan that had OCR."""
    if page.is_garbled:
        return True
    characters = sum(len(span.text) for span in page.spans)
    if not characters:
        has_drawn_text = inspected.ocr_reason == "vector_text"
        return has_drawn_text or page.image_share >= _MIN_SCAN_SHARE_WITHOUT_TEXT
    if page.has_ocr_layer or characters > _MAX_STAMP_CHARACTERS:
        return False
    if inspected.ocr_reason == "scanned":  # pdf-inspector goes by the number of pixels
        return page.image_share >= _MIN_SUSPECTED_SCAN_SHARE
    return page.image_share >= _MIN_SCAN_SHARE


def _text_of(page: Page, inspected: _Inspected) -> str:
    lines = pdf_layout.lines_by_height(page.spans + page.fields)
    # Columns of prose are read one after the other, which is how they are stored.
    may_have_columns = inspected.has_columns and not page.fields
    keeps_order = may_have_columns and pdf_layout.has_prose_columns(lines)
    if keeps_order:
        lines = pdf_layout.lines_as_stored(page.spans)
    # pdf-inspector lists a form's values apart from their labels, hidden ones too.
    is_whole = not page.has_form and _has_all_text(inspected.markdown, page.spans)
    if is_whole and not _misses_a_table(inspected.markdown, lines):
        return inspected.markdown
    if keeps_order:
        return pdf_layout.with_tables_laid_out(lines)
    return pdf_layout.laid_out(lines)


def _misses_a_table(markdown: str, lines: list[list[pdf_layout.Span]]) -> bool:
    """Tells whether two adjacent lines are a table's rows, with a cell that the Markdown lacks."""
    rows = [line.split("|") for line in markdown.splitlines() if line.startswith("|")]
    cells = {"".join(_words(cell)) for cell in itertools.chain.from_iterable(rows)}
    for above, below in itertools.pairwise(lines):
        if pdf_layout.are_table_rows(above, below):
            texts = ("".join(_words(span.text)) for span in above + below)
            if any(text and text not in cells for text in texts):
                return True
    return False


def _has_all_text(markdown: str, spans: list[pdf_layout.Span]) -> bool:
    """The two libraries split words differently, so this counts letters and whole numbers."""

    def tally(text: str) -> Counter[str]:
        counts: Counter[str] = Counter()
        for word in _words(text):
            if word.isdigit():
                counts[word] += 1
            else:
                counts.update(word)  # letter by letter
        return counts

    shown = tally("\n".join(span.text for span in spans))
    return bool(shown) and shown <= tally(markdown)


def _words(text: str) -> list[str]:
    """Returns the runs of letters, and of plain, raised and lowered digits, without markup."""
    text = re.sub(r"<su[pb]>", " ", text)
    text = _MARKUP.sub("", text)
    words = re.findall(r"\d+|[⁰¹²³⁴-⁹]+|[₀-₉]+|[^\W\d_⁰¹²³⁴-⁹₀-₉]+", text)
    return [unicodedata.normalize("NFKC", word) for word in words]
