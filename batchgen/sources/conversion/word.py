"""Rewrites a Word file so that the library, which reads its body, finds what a reader sees."""

import io
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any

from lxml import etree

from batchgen.errors import UnreadableFileError
from batchgen.sources.conversion.scripts import subscript, superscript

Element = Any  # of lxml, which has no types

# These fonts put their own pictures at the codes of letters.
_SYMBOL_FONTS = {
    "Symbol": str.maketrans(
        "abcdefghiklmnpqrstuwxyzDFGLPQSW£³±´¸¹»°¥®¬·-Ö",  # noqa: RUF001
        "αβχδεφγηικλμνπθρστυωξψζΔΦΓΛΠΘΣΩ≤≥±×÷≠≈°∞→←•−√",  # noqa: RUF001
    ),
    "Wingdings": str.maketrans("oq¨xýþûüàè§", "☐☐☐☒☒☑✗✓→→▪"),
    "Wingdings 2": str.maketrans("£OPQRST", "☐✗✓☒☑☒☒"),
}


def as_shown(data: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        package = _Package(archive)
        changed = package.shown_parts()
        rewritten = io.BytesIO()
        with zipfile.ZipFile(rewritten, "w") as new:
            for name in archive.namelist():
                if name in changed:
                    new.writestr(name, etree.tostring(changed[name]))
                elif "/media/" not in name:
                    new.writestr(name, archive.read(name))
    return rewritten.getvalue()


class _Package:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._main = self._links("").get("officeDocument", "word/document.xml")
        self._parts = self._links(self._main)
        self._styles = _Styles(self._part("styles"))

    def shown_parts(self) -> dict[str, Element]:
        document = self._parse(self._main)
        body = document.find("{*}body")
        if body.find(".//{*}altChunk") is not None:
            raise UnreadableFileError(
                "it holds another file's text, which Word merges on opening. Save it again in Word"
            )
        headers = self._margins(body, "header")
        footers = self._margins(body, "footer")
        body[:0] = headers
        body.extend(footers)
        parts = {self._main: document}
        for kind in ("footnotes", "endnotes"):
            if (notes := self._part(kind)) is not None:
                parts[self._parts[kind]] = notes
        for root in parts.values():
            _drop_unseen(root, self._styles)
            _spell_out(root, self._styles)
        return parts

    def _margins(self, body: Element, kind: str) -> list[Element]:
        """Returns the content of each distinct header or footer that some page shows."""
        settings = self._part("settings")
        has_even = settings is not None and _is_on(settings.find("{*}evenAndOddHeaders"))
        links: dict[str | None, str | None] = {}  # a section inherits those that it does not set
        blocks: dict[str, list[Element]] = {}
        for section in body.iter("{*}sectPr"):
            for reference in section.findall(f"{{*}}{kind}Reference"):
                links[_attribute(reference, "type")] = _attribute(reference, "id")
            has_first = _is_on(section.find("{*}titlePg"))
            for pages, is_shown in (("first", has_first), ("default", True), ("even", has_even)):
                if is_shown and (part := self._part(links.get(pages))) is not None:
                    # Its links are numbered apart from the body's.
                    for element in part.iter("{*}hyperlink", "{*}blip", "{*}imagedata"):
                        element.attrib.clear()
                    blocks.setdefault("".join(part.itertext()), list(part))
        return [block for some in blocks.values() for block in some]

    def _links(self, source: str) -> dict[str, str]:
        """Returns the parts that one part links to, both by the link's id and by its kind."""
        folder, name = posixpath.split(source)
        listing = posixpath.join(folder, "_rels", f"{name}.rels")
        names = set(self._archive.namelist())
        links = {}
        for link in self._parse(listing).findall("{*}Relationship") if listing in names else ():
            target = posixpath.normpath(posixpath.join(folder, link.get("Target"))).lstrip("/")
            if target in names:
                links[link.get("Id")] = target
                links[link.get("Type").rpartition("/")[2]] = target
        return links

    def _part(self, link: str | None) -> Element:
        return self._parse(self._parts[link]) if link in self._parts else None

    def _parse(self, name: str) -> Element:
        """Unlike the library, this refuses XML that is cut off."""
        parser = etree.XMLParser(resolve_entities=False, no_network=True, huge_tree=True)
        return etree.fromstring(self._archive.read(name), parser)


class _Styles:
    def __init__(self, root: Element) -> None:
        styles = () if root is None else root.findall("{*}style")
        self._by_id = {_attribute(style, "styleId"): style for style in styles}

    def property_of(self, run: Element, name: str) -> Element:
        """Looks at the run, then at its style, and then at its paragraph's."""
        holders = [run, *self._ancestry(run.find("{*}rPr/{*}rStyle"))]
        if (paragraph := next(run.iterancestors("{*}p"), None)) is not None:
            holders += self._ancestry(paragraph.find("{*}pPr/{*}pStyle"))
        for holder in holders:
            if (found := holder.find(f"{{*}}rPr/{{*}}{name}")) is not None:
                return found
        return None

    def _ancestry(self, reference: Element) -> Iterator[Element]:
        seen = set()
        while (id_ := _attribute(reference, "val")) in self._by_id and id_ not in seen:
            seen.add(id_)
            yield self._by_id[id_]
            reference = self._by_id[id_].find("{*}basedOn")


def _drop_unseen(root: Element, styles: _Styles) -> None:
    for mark in root.findall(".//{*}tr/{*}trPr/{*}del"):
        _remove(mark.getparent().getparent())
    emptied = set()
    for run in list(root.iter("{*}r")):
        if _is_on(styles.property_of(run, "vanish")):
            run[:] = run.findall("{*}fldChar")  # a field may begin or end in hidden text
            emptied.add(run.getparent())
    # A paragraph that is hidden or deleted with its mark takes no number.
    for paragraph in root.findall(".//{*}p"):
        is_deleted = paragraph.find("{*}pPr/{*}rPr/{*}del") is not None
        if (is_deleted or paragraph in emptied) and paragraph.find(".//{*}t") is None:
            for properties in paragraph.findall("{*}pPr"):
                _remove(properties)
    for link in root.findall(".//{*}hyperlink"):
        if link.find(".//{*}t") is None:
            link.attrib.clear()  # or the library would print its address
    for picture in root.iter("{*}docPr"):
        picture.attrib.pop("descr", None)  # would make a scan look like text
    etree.strip_elements(root, "{*}bookmarkStart")


def _spell_out(root: Element, styles: _Styles) -> None:
    """Turns into plain text and rows what the library would pass over."""
    for table in root.findall(".//{*}tbl"):
        for wrapper in table.xpath("*[local-name() = 'sdt' or local-name() = 'customXml']"):
            for row in wrapper.findall(".//{*}tr"):
                if next(row.iterancestors("{*}tbl")) is table:
                    wrapper.addprevious(row)
    for ruby in root.findall(".//{*}ruby"):
        base = "".join(text.text or "" for text in ruby.iterfind("{*}rubyBase//{*}t"))
        ruby.addnext(_text_like(ruby, base))
    for hyphen in root.findall(".//{*}noBreakHyphen"):
        hyphen.addnext(_text_like(hyphen, "-"))
    for symbol in root.findall(".//{*}sym"):
        symbol.addnext(_text_like(symbol, _symbol_text(symbol)))
    for field in root.findall(".//{*}fldChar/{*}ffData"):
        field.getparent().addprevious(_text_like(field, _field_text(field)))
    for run in root.iter("{*}r"):
        position = _attribute(styles.property_of(run, "vertAlign"), "val")
        for text in run.findall("{*}t"):
            if position == "superscript":
                text.text = superscript(text.text or "")
            elif position == "subscript":
                text.text = subscript(text.text or "")


def _symbol_text(symbol: Element) -> str:
    code = int(_attribute(symbol, "char") or "FFFD", 16)
    font = _attribute(symbol, "font") or ""
    if font in _SYMBOL_FONTS or code >> 8 == 0xF0:
        return chr(_SYMBOL_FONTS.get(font, {}).get(code & 0xFF, 0xFFFD))
    return chr(code)


def _field_text(field: Element) -> str:
    """Returns what a form's check box or drop-down list shows."""
    if (box := field.find("{*}checkBox")) is not None:
        state = box.find("{*}checked")
        return "☒" if _is_on(box.find("{*}default") if state is None else state) else "☐"
    entries = field.findall("{*}ddList/{*}listEntry")
    chosen = int(_attribute(field.find("{*}ddList/{*}result"), "val") or 0)
    return (_attribute(entries[chosen], "val") or "") if chosen < len(entries) else ""


def _text_like(element: Element, text: str) -> Element:
    made = etree.Element(etree.QName(etree.QName(element).namespace, "t"))
    made.text = text
    return made


def _remove(element: Element) -> None:
    if (parent := element.getparent()) is not None:
        parent.remove(element)


def _attribute(element: Element, name: str) -> str | None:
    """Ignores the namespace, which differs between the two editions of the format."""
    for key, value in () if element is None else element.items():
        if key.rpartition("}")[2] == name:
            return str(value)
    return None


def _is_on(element: Element) -> bool:
    return element is not None and _attribute(element, "val") not in ("0", "false", "off")
