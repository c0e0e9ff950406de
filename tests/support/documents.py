"""Writes small PDF and Word files, and reads a folder of them as a job does."""

import docx
import pypdf
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from pypdf import generic

from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of

FONTS = {"F": {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica"}}
SCAN = "q 600 0 0 800 0 0 cm /Picture Do Q "


def line(text, x=72, y=700):
    return f"BT /F 11 Tf {x} {y} Td ({text}) Tj ET "


def pdf_object(value):
    if isinstance(value, generic.PdfObject):
        return value
    if isinstance(value, dict):
        items = {generic.NameObject(f"/{key}"): pdf_object(item) for key, item in value.items()}
        return generic.DictionaryObject(items)
    if isinstance(value, list):
        return generic.ArrayObject(map(pdf_object, value))
    if isinstance(value, int):
        return generic.NumberObject(value)
    return generic.NameObject(value) if value.startswith("/") else generic.TextStringObject(value)


def write_pdf(path, *pages, password=None, form_object="", widgets=(), pixels=8):
    """Each page is its drawing instructions, which may use /F, /Picture and /Form."""
    writer = pypdf.PdfWriter()

    def stream(data, **keys):
        made = generic.DecodedStreamObject()
        made.set_data(data.encode())
        made.update(pdf_object(keys))
        return writer._add_object(made.flate_encode())

    picture = stream(
        "a" * pixels**2,
        Subtype="/Image",
        Width=pixels,
        Height=pixels,
        ColorSpace="/DeviceGray",
        BitsPerComponent=8,
    )
    inner = {"Font": FONTS, "XObject": {"Picture": picture}}
    form = stream(form_object, Subtype="/Form", BBox=[0, 0, 600, 800], Resources=inner)
    for content in pages:
        page = writer.add_blank_page(600, 800)
        resources = {"Font": FONTS, "XObject": {"Picture": picture, "Form": form}}
        page.update(pdf_object({"Resources": resources, "Contents": stream(content)}))
    if widgets:
        looks = {"N": {"Yes": stream(""), "Off": stream("")}}
        fields = []
        for number, keys in enumerate(widgets):
            widget = {"Type": "/Annot", "Subtype": "/Widget", "T": f"f{number}"} | keys
            if "AS" in keys:
                widget["AP"] = looks
            fields.append(writer._add_object(pdf_object(widget)))
        writer.pages[0].update(pdf_object({"Annots": fields}))
        writer.root_object.update(pdf_object({"AcroForm": {"Fields": fields}}))
    if password:
        writer.encrypt(password, algorithm="AES-256")
    path.parent.mkdir(exist_ok=True)
    writer.write(path)


def word_document(body=""):
    """`body` is the XML of its paragraphs and tables."""
    document = docx.Document()
    document.element.body[:0] = list(parse_xml(f"<w:body {nsdecls('w', 'm')}>{body}</w:body>"))
    return document


def rows_in(folder, **settings):
    job = make_job(folder, input={"path": "in", "format": "document"} | settings)
    submit(job)
    return {row["source"].rpartition("/")[2]: row for row in rows_of(job)}
