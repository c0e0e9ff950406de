"""Asks PDFium what one page shows: its text, its form's values and its pictures."""

import ctypes
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium

from batchgen.errors import UnreadableFileError
from batchgen.sources.conversion.pdf_layout import Span
from batchgen.sources.conversion.scripts import superscript

MAX_PAGE_CHARACTERS = 200_000
_MAX_OBJECTS = 500_000
_FIELD_SIZE = 10
_UNSEEN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD = 1 << 13


class Page(NamedTuple):
    spans: list[Span]  # in the order in which they are stored
    fields: list[Span]
    has_form: bool
    image_share: float
    has_ocr_layer: bool
    is_garbled: bool  # its fonts do not say which letters they draw


class _Character(NamedTuple):
    text: str
    x: float
    y: float
    end: float  # along its line
    size: float
    turns: int  # quarter turns of its line, anticlockwise


def read_page(document: Any, index: int) -> Page:
    with closing(document[index]) as page:
        objects = list(itertools.islice(page.get_objects(), _MAX_OBJECTS + 1))
        if len(objects) > _MAX_OBJECTS:
            raise too_full(index, f"{_MAX_OBJECTS:,} objects")
        text = page.get_textpage()
        count = text.count_chars()
        if count > MAX_PAGE_CHARACTERS:
            raise too_full(index, f"{MAX_PAGE_CHARACTERS:,} characters")
        characters = list(_characters(text))
        turns = Counter(one.turns for one in characters).most_common(1)
        upright = turns[0][0] if turns else 0
        fields = list(_fields(document, page, upright))
        unmapped = sum(pdfium.FPDFText_HasUnicodeMapError(text.raw, n) == 1 for n in range(count))
        ocr_layer = list(filter(_is_invisible_text, objects))
        return Page(
            spans=[_span(run, upright) for run in _runs(characters)],
            fields=[field for field in fields if field.text],
            has_form=bool(fields),
            image_share=_image_area(objects) / math.prod(page.get_size()),
            has_ocr_layer=bool(ocr_layer),
            is_garbled=unmapped > count / 2 or _count_dropped(ocr_layer) > count,
        )


def too_full(index: int, limit: str) -> UnreadableFileError:
    return UnreadableFileError(
        f"page {index + 1} is over the limit of {limit}. Leave that page out"
    )


def _turned(x: float, y: float, turns: int) -> tuple[float, float]:
    """Returns a point as it is seen once text with so many quarter turns is upright."""
    for _ in range(turns):
        x, y = y, -x
    return x, y


def _characters(text: Any) -> Iterator[_Character]:
    matrix = pdfium.FS_MATRIX()
    box = pdfium.FS_RECTF()
    x = ctypes.c_double()
    y = ctypes.c_double()
    last = None
    for index in range(text.count_chars()):
        letter = chr(pdfium.FPDFText_GetUnicode(text.raw, index))
        if letter.isspace() or letter == "\0":
            if last and letter not in "\r\n":
                yield last._replace(text=" ")
            continue
        pdfium.FPDFText_GetMatrix(text.raw, index, matrix)
        pdfium.FPDFText_GetCharOrigin(text.raw, index, x, y)
        pdfium.FPDFText_GetLooseCharBox(text.raw, index, box)
        turns = round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) % 4
        size = abs(pdfium.FPDFText_GetFontSize(text.raw, index)) * math.hypot(matrix.c, matrix.d)
        end = (box.right, box.top, -box.left, -box.bottom)[turns]
        if letter in "\x02\ufffe":  # PDFium's marks for a hyphen at the end of a line
            letter = "-"
        last = _Character(letter, x.value, y.value, end, size or box.top - box.bottom, turns)
        yield last


def _runs(characters: list[_Character]) -> Iterator[list[_Character]]:
    """Cuts at the end of each line, and at each gap that is wider than a space could be."""
    run: list[_Character] = []
    for one in characters:
        if run and one.text != " " and not _follows(one, run[-1]):
            yield run
            run = []
        run.append(one)
    if run:
        yield run


def _follows(one: _Character, last: _Character) -> bool:
    start, baseline = _turned(one.x, one.y, one.turns)
    last_start, last_baseline = _turned(last.x, last.y, one.turns)
    size = max(one.size, last.size)
    gap = max(start - last.end, last_start - one.end)  # the second is for right-to-left text
    return one.turns == last.turns and abs(baseline - last_baseline) < 0.7 * size and gap < size


def _span(run: list[_Character], upright: int) -> Span:
    largest = max(run, key=lambda one: one.size)
    baseline = _turned(largest.x, largest.y, largest.turns)[1]

    def is_raised(one: _Character) -> bool:
        rise = _turned(one.x, one.y, one.turns)[1] - baseline
        return one.text != " " and one.size < 0.9 * largest.size and rise > 0.15 * largest.size

    text = ""
    for raised, group in itertools.groupby(run, is_raised):
        letters = "".join(one.text for one in group)
        text += superscript(letters) if raised else letters
    # PDFium gives a character beyond U+FFFF as two halves.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    starts = [_turned(one.x, one.y, upright)[0] for one in run]
    height = _turned(largest.x, largest.y, upright)[1]
    return Span(text.strip(), min(starts), max(starts) + largest.size / 2, height, largest.size)


def _fields(document: Any, page: Any, upright: int) -> Iterator[Span]:
    """Yields what is typed into a form's fields, or onto the page."""
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        subtype = pdfium.FPDFAnnot_GetSubtype(annotation)
        if subtype in (pdfium.FPDF_ANNOT_WIDGET, pdfium.FPDF_ANNOT_FREETEXT):
            if pdfium.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
                value = ""
            elif subtype == pdfium.FPDF_ANNOT_FREETEXT:
                value = _string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")
            else:
                value = _field_value(document.formenv, annotation)
            box = pdfium.FS_RECTF()
            pdfium.FPDFAnnot_GetRect(annotation, box)
            corners = _turned(box.left, box.bottom, upright), _turned(box.right, box.top, upright)
            left = min(x for x, _ in corners)
            bottom, top = sorted(y for _, y in corners)
            baseline = max((bottom + top - 0.7 * _FIELD_SIZE) / 2, top - 1.5 * _FIELD_SIZE)
            value = " ".join(value.split())
            yield Span(value, left, left + len(value) * _FIELD_SIZE / 2, baseline, _FIELD_SIZE)
        pdfium.FPDFPage_CloseAnnot(annotation)


def _field_value(form: Any, widget: Any) -> str:
    kind = pdfium.FPDFAnnot_GetFormFieldType(form, widget) if form else -1
    if kind == -1:  # merging PDFs often leaves a widget that no form lists
        state = _string(pdfium.FPDFAnnot_GetStringValue, widget, b"AS")
        if state:
            return "☐" if state == "Off" else "☒"
        return _string(pdfium.FPDFAnnot_GetStringValue, widget, b"V")
    if kind in (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON):
        return "☒" if pdfium.FPDFAnnot_IsChecked(form, widget) else "☐"
    if kind == pdfium.FPDF_FORMFIELD_TEXTFIELD:
        if pdfium.FPDFAnnot_GetFormFieldFlags(form, widget) & _PASSWORD:
            return ""
    elif kind not in (pdfium.FPDF_FORMFIELD_COMBOBOX, pdfium.FPDF_FORMFIELD_LISTBOX):
        return ""
    labels = [
        _string(pdfium.FPDFAnnot_GetOptionLabel, form, widget, index)
        for index in range(pdfium.FPDFAnnot_GetOptionCount(form, widget))
        if pdfium.FPDFAnnot_IsOptionSelected(form, widget, index)
    ]
    return ", ".join(labels) or _string(pdfium.FPDFAnnot_GetFormFieldValue, form, widget)


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """Calls one of PDFium's getters twice: for the length, and for the text."""
    size = getter(*arguments, None, 0)
    buffer = (pdfium.FPDF_WCHAR * (size // 2))()
    getter(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")


def _image_area(objects: list[Any]) -> float:
    """Adds the pictures up, since a scanner may store a page as strips."""
    total = 0.0
    for one in objects:
        if one.type == pdfium.FPDF_PAGEOBJ_IMAGE:
            area = 1.0
            while one is not None:
                matrix = one.get_matrix()
                area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
                one = one.container
            total += area
    return total


def _count_dropped(ocr_layer: list[Any]) -> int:
    """PDFium drops text of no width, which is how some OCR programs write it."""
    boxes = (one.get_bounds() for one in ocr_layer)
    return sum(right - left < 0.01 for left, _, right, _ in boxes)


def _is_invisible_text(one: Any) -> bool:
    if one.type != pdfium.FPDF_PAGEOBJ_TEXT:
        return False
    mode = pdfium.FPDFTextObj_GetTextRenderMode(one)
    return bool(mode == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE)
