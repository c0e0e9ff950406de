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
_FIELD_FONT_SIZE = 10
_UNSEEN_FLAGS = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD_FLAG = 1 << 13
_NOT_IN_FORM = -1  # PDFium's type for a widget that no form lists

# These are shares of the font's size.
_MAX_BASELINE_GAP = 0.7  # between two characters of one line
_MAX_SUPERSCRIPT_SIZE = 0.9
_MIN_SUPERSCRIPT_RISE = 0.15


class Page(NamedTuple):
    spans: list[Span]  # in the order in which they are stored
    fields: list[Span]  # what is typed into a form, or onto the page
    has_form: bool
    image_share: float  # of the page's area
    has_ocr_layer: bool
    is_garbled: bool  # its fonts do not say which letters they draw


class _Character(NamedTuple):
    text: str
    x: float
    y: float
    end: float  # where it ends, along its line
    size: float
    rotation: int  # of its line, in right angles anticlockwise


def read_page(document: Any, index: int) -> Page:
    with closing(document[index]) as page:
        objects = list(itertools.islice(page.get_objects(), _MAX_OBJECTS + 1))
        if len(objects) > _MAX_OBJECTS:
            raise page_limit_error(index, f"{_MAX_OBJECTS:,} objects")
        text_page = page.get_textpage()
        count = text_page.count_chars()
        if count > MAX_PAGE_CHARACTERS:
            raise page_limit_error(index, f"{MAX_PAGE_CHARACTERS:,} characters")
        characters = list(_characters(text_page))
        page_rotation = _usual_rotation(characters)
        fields = list(_fields(document, page, page_rotation))
        unmapped = _count_unmapped(text_page)
        ocr_layer = list(filter(_is_invisible_text, objects))
        return Page(
            spans=[_span(run, page_rotation) for run in _runs(characters)],
            fields=[field for field in fields if field.text],
            has_form=bool(fields),
            image_share=_image_area(objects) / math.prod(page.get_size()),
            has_ocr_layer=bool(ocr_layer),
            is_garbled=unmapped > count / 2 or _count_dropped(ocr_layer) > count,
        )


def page_limit_error(index: int, limit: str) -> UnreadableFileError:
    return UnreadableFileError(
        f"page {index + 1} is over the limit of {limit}. Leave that page out"
    )


def _usual_rotation(characters: list[_Character]) -> int:
    if not characters:
        return 0
    rotation, _ = Counter(character.rotation for character in characters).most_common(1)[0]
    return rotation


def _upright(x: float, y: float, rotation: int) -> tuple[float, float]:
    """Returns where a point is, once the page is rotated so that text of this rotation is level."""
    if rotation == 1:
        return y, -x
    if rotation == 2:
        return -x, -y
    if rotation == 3:
        return -y, x
    return x, y


def _characters(text_page: Any) -> Iterator[_Character]:
    # PDFium writes its answers into these.
    matrix = pdfium.FS_MATRIX()
    box = pdfium.FS_RECTF()
    x = ctypes.c_double()
    y = ctypes.c_double()
    last = None
    for index in range(text_page.count_chars()):
        letter = chr(pdfium.FPDFText_GetUnicode(text_page.raw, index))
        if letter.isspace() or letter == "\0":
            if last and letter not in "\r\n":
                yield last._replace(text=" ")
            continue
        pdfium.FPDFText_GetMatrix(text_page.raw, index, matrix)
        pdfium.FPDFText_GetCharOrigin(text_page.raw, index, x, y)
        pdfium.FPDFText_GetLooseCharBox(text_page.raw, index, box)
        angle = math.atan2(matrix.b, matrix.a)
        rotation = round(angle / (math.pi / 2)) % 4
        font_size = abs(pdfium.FPDFText_GetFontSize(text_page.raw, index))
        size = font_size * math.hypot(matrix.c, matrix.d)
        if not size:
            size = box.top - box.bottom
        ends_by_rotation = (box.right, box.top, -box.left, -box.bottom)
        if letter in "\x02\ufffe":  # PDFium's marks for a hyphen at the end of a line
            letter = "-"
        last = _Character(letter, x.value, y.value, ends_by_rotation[rotation], size, rotation)
        yield last


def _count_unmapped(text_page: Any) -> int:
    """Counts the characters whose font does not say which letter they are."""
    indexes = range(text_page.count_chars())
    return sum(pdfium.FPDFText_HasUnicodeMapError(text_page.raw, index) == 1 for index in indexes)


def _runs(characters: list[_Character]) -> Iterator[list[_Character]]:
    """Cuts at the end of each line, and at each gap that is wider than a space could be."""
    run: list[_Character] = []
    for character in characters:
        if run and character.text != " " and not _follows(character, run[-1]):
            yield run
            run = []
        run.append(character)
    if run:
        yield run


def _follows(character: _Character, last: _Character) -> bool:
    if character.rotation != last.rotation:
        return False
    start, baseline = _upright(character.x, character.y, character.rotation)
    last_start, last_baseline = _upright(last.x, last.y, last.rotation)
    size = max(character.size, last.size)
    gap = max(start - last.end, last_start - character.end)  # the second is for right-to-left text
    return abs(baseline - last_baseline) < _MAX_BASELINE_GAP * size and gap < size


def _span(run: list[_Character], page_rotation: int) -> Span:
    largest = max(run, key=lambda character: character.size)
    starts = [_upright(character.x, character.y, page_rotation)[0] for character in run]
    _, baseline = _upright(largest.x, largest.y, page_rotation)
    return Span(
        text=_run_text(run, largest),
        left=min(starts),
        right=max(starts) + largest.size / 2,  # a character is about half as wide as it is high
        baseline=baseline,
        size=largest.size,
    )


def _run_text(run: list[_Character], largest: _Character) -> str:
    _, baseline = _upright(largest.x, largest.y, largest.rotation)

    def is_superscript(character: _Character) -> bool:
        _, height = _upright(character.x, character.y, character.rotation)
        is_small = character.size < _MAX_SUPERSCRIPT_SIZE * largest.size
        is_raised = height - baseline > _MIN_SUPERSCRIPT_RISE * largest.size
        return character.text != " " and is_small and is_raised

    text = ""
    for is_raised, group in itertools.groupby(run, is_superscript):
        letters = "".join(character.text for character in group)
        text += superscript(letters) if is_raised else letters
    # PDFium gives a character beyond U+FFFF as two halves.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").strip()


def _fields(document: Any, page: Any, page_rotation: int) -> Iterator[Span]:
    """Yields what is typed into a form's fields, or onto the page."""
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        subtype = pdfium.FPDFAnnot_GetSubtype(annotation)
        if subtype in (pdfium.FPDF_ANNOT_WIDGET, pdfium.FPDF_ANNOT_FREETEXT):
            if pdfium.FPDFAnnot_GetFlags(annotation) & _UNSEEN_FLAGS:
                value = ""
            elif subtype == pdfium.FPDF_ANNOT_FREETEXT:
                value = _string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")
            else:
                value = _field_value(document.formenv, annotation)
            yield _field_span(annotation, value, page_rotation)
        pdfium.FPDFPage_CloseAnnot(annotation)


def _field_span(annotation: Any, value: str, page_rotation: int) -> Span:
    """Places a value on one line: in the middle of a low box, or at the top of a tall one."""
    box = pdfium.FS_RECTF()
    pdfium.FPDFAnnot_GetRect(annotation, box)
    x1, y1 = _upright(box.left, box.bottom, page_rotation)
    x2, y2 = _upright(box.right, box.top, page_rotation)
    left = min(x1, x2)
    bottom, top = sorted((y1, y2))
    letter_height = 0.7 * _FIELD_FONT_SIZE
    centred_baseline = (bottom + top - letter_height) / 2
    first_line_baseline = top - 1.5 * _FIELD_FONT_SIZE
    text = " ".join(value.split())
    return Span(
        text=text,
        left=left,
        right=left + len(text) * _FIELD_FONT_SIZE / 2,
        baseline=max(centred_baseline, first_line_baseline),
        size=_FIELD_FONT_SIZE,
    )


def _field_value(form: Any, widget: Any) -> str:
    kind = pdfium.FPDFAnnot_GetFormFieldType(form, widget) if form else _NOT_IN_FORM
    if kind == _NOT_IN_FORM:  # merging PDFs often leaves such a widget
        state = _string(pdfium.FPDFAnnot_GetStringValue, widget, b"AS")
        if state:
            return "☐" if state == "Off" else "☒"
        return _string(pdfium.FPDFAnnot_GetStringValue, widget, b"V")
    if kind in (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON):
        return "☒" if pdfium.FPDFAnnot_IsChecked(form, widget) else "☐"
    if kind == pdfium.FPDF_FORMFIELD_TEXTFIELD:
        if pdfium.FPDFAnnot_GetFormFieldFlags(form, widget) & _PASSWORD_FLAG:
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
    for page_object in objects:
        if page_object.type == pdfium.FPDF_PAGEOBJ_IMAGE:
            # A picture is a unit square, which its own matrix scales, and then each container's.
            area = 1.0
            scaled = page_object
            while scaled is not None:
                matrix = scaled.get_matrix()
                area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
                scaled = scaled.container
            total += area
    return total


def _count_dropped(ocr_layer: list[Any]) -> int:
    """PDFium drops text of no width, which is how some OCR programs write it."""
    boxes = (text_object.get_bounds() for text_object in ocr_layer)
    return sum(right - left < 0.01 for left, _, right, _ in boxes)


def _is_invisible_text(page_object: Any) -> bool:
    if page_object.type != pdfium.FPDF_PAGEOBJ_TEXT:
        return False
    mode = pdfium.FPDFTextObj_GetTextRenderMode(page_object)
    return bool(mode == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE)
