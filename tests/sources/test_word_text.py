"""The model gets what a Word file's reader sees."""

import io
import zipfile

import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml.ns import nsdecls
from PIL import Image

from batchgen.sources.conversion.process import convert
from tests.support.documents import word_document


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*runs):
    return f"<w:p>{''.join(runs)}</w:p>"


def cell(text, properties=""):
    return f"<w:tc><w:tcPr>{properties}</w:tcPr>{paragraph(run(text))}</w:tc>"


def form_field(data):
    begin = f'<w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar>'
    return f'<w:r>{begin}</w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'


def saved(document):
    stream = io.BytesIO()
    document.save(stream)
    return stream.getvalue()


def text_of(document):
    converted = convert(saved(document), "docx")
    assert converted.problem is None
    return converted.text


def rewritten(data, change):
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream, "w") as new:
        for name in old.namelist():
            if content := change(name, old.read(name)):
                new.writestr(name, content)
    return stream.getvalue()


FRACTION = "<m:num><m:r><m:t>5</m:t></m:r></m:num><m:den><m:r><m:t>8</m:t></m:r></m:den>"
CHOICES = '<w:result w:val="1"/><w:listEntry w:val="Low"/><w:listEntry w:val="High"/>'


@pytest.mark.parametrize(
    ("runs", "shown"),
    [
        (f"<m:oMath><m:f>{FRACTION}</m:f></m:oMath>", r"$\frac{5}{8}$"),
        (run("10") + run("6", '<w:vertAlign w:val="superscript"/>'), "10⁶"),
        (run("Open") + run(" secret", "<w:vanish/>"), "Open"),
        (run("Shown", '<w:vanish w:val="0"/>'), "Shown"),
        (f"<w:del>{run('Old')}</w:del><w:ins>{run('New')}</w:ins>", "New"),
        (run("10") + "<w:r><w:noBreakHyphen/></w:r>" + run("20"), "10-20"),
        ('<w:r><w:sym w:font="Symbol" w:char="F0A3"/></w:r>' + run("5"), "≤5"),
        (form_field("<w:checkBox><w:checked/></w:checkBox>") + run(" Yes"), "☒ Yes"),
        (form_field(f"<w:ddList>{CHOICES}</w:ddList>"), "High"),
        (run(r"1. Save [it] in C:\temp as *a*_b_"), r"1. Save [it] in C:\temp as *a*_b_"),
    ],
    ids=lambda value: value[:20],
)
def test_a_paragraph_reads_as_it_is_shown(runs, shown):
    assert text_of(word_document(paragraph(runs))) == shown


def test_text_that_a_style_hides_is_left_out():
    document = word_document()
    hidden = document.styles.add_style("Aside", WD_STYLE_TYPE.PARAGRAPH)
    hidden.font.hidden = True
    derived = document.styles.add_style("Answer", WD_STYLE_TYPE.PARAGRAPH)
    derived.base_style = hidden
    document.add_paragraph("Question")
    document.add_paragraph("The answer", derived)
    assert text_of(document) == "Question"


def test_the_headers_and_footers_that_are_shown_come_once():
    document = word_document()
    document.add_paragraph("Body")
    section = document.sections[0]
    section.header.paragraphs[0].text = "Draft"
    section.footer.paragraphs[0].text = "Ref 77"
    section.first_page_header.paragraphs[0].text = "Switched off"
    document.add_section()
    assert text_of(document) == "Draft\n\nBody\n\nRef 77"


def test_footnotes_and_automatic_numbers_are_kept():
    document = word_document(paragraph(run("Rent"), '<w:r><w:footnoteReference w:id="2"/></w:r>'))
    note = paragraph(run("Monthly"), run(" secret", "<w:vanish/>"))
    notes = f'<w:footnotes {nsdecls("w")}><w:footnote w:id="2">{note}</w:footnote></w:footnotes>'
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, notes.encode())
    document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    document.add_paragraph("Pay", "List Number")
    document.add_paragraph("Leave", "List Number")
    assert text_of(document) == "Rent[^1]\n\n1. Pay\n2. Leave\n\n[^1]: Monthly"


def test_cells_keep_their_columns_and_only_shown_rows_are_read():
    wide = cell("Post", '<w:gridSpan w:val="2"/>')
    rows = (
        f"<w:tr>{cell('Item')}{cell('Size')}{cell('Price')}</w:tr>"
        f"<w:sdt><w:sdtContent><w:tr>{wide}{cell('9')}</w:tr></w:sdtContent></w:sdt>"
        f"<w:tr><w:trPr><w:del/></w:trPr>{cell('Gone') * 3}</w:tr>"
    )
    assert text_of(word_document(f"<w:tbl>{rows}</w:tbl>")).splitlines() == [
        "| Item | Size | Price |",
        "| --- | --- | --- |",
        "| Post |  | 9 |",
    ]


def test_a_missing_picture_costs_no_text():
    picture = io.BytesIO()
    Image.new("L", (1, 1)).save(picture, "PNG")
    document = word_document(paragraph(run("Caption")))
    document.add_picture(picture)
    data = rewritten(saved(document), lambda name, part: None if "media" in name else part)
    assert convert(data, "docx").text == "Caption"


def test_a_body_that_is_cut_off_is_refused():
    data = saved(word_document(paragraph(run("First")) + paragraph(run("Second"))))
    data = rewritten(data, lambda name, part: part.partition(b"Second")[0])
    assert "damaged" in convert(data, "docx").problem
