"""Rewrites a Word file so that anydoc, which reads its body, finds just what Word shows."""

import io
import itertools
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any

from lxml import etree

from batchgen.errors import UnreadableFileError
from batchgen.sources.conversion.scripts import subscript, superscript

Element = Any  # of lxml, which has no types

_REPLACEMENT_CHARACTER = 0xFFFD
_SYMBOL_CODES = range(0xF000, 0xF100)  # Word stores a symbol font's codes in this private range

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
    """Returns the rewritten file, without its pictures."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        changed = _Package(archive).shown_parts()
        rewritten = io.BytesIO()
        with zipfile.ZipFile(rewritten, "w") as new_archive:
            for name in archive.namelist():
                if name in changed:
                    new_archive.writestr(name, etree.tostring(changed[name]))
                elif "/media/" not in name:
                    new_archive.writestr(name, archive.read(name))
    return rewritten.getvalue()


class _Package:
    """Opens the XML files in a Word file's archive, which the format calls its parts."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._main = self._links("").get("officeDocument", "word/document.xml")
        self._parts = self._links(self._main)
        self._styles = _Styles(self._part("styles"))

    def shown_parts(self) -> dict[str, Element]:
        """Returns the rewritten body and notes, by their names in the archive."""
        document = self._parse(self._main)
        body = document.find("{*}body")
        if body.find(".//{*}altChunk") is not None:
            raise UnreadableFileError(
                "it holds another file's text, which Word merges on opening. Save it again in Word"
            )
        headers = self._headers_or_footers(body, "header")
        footers = self._headers_or_footers(body, "footer")
        body[:0] = headers  # puts them at the start
        body.extend(footers)
        parts = {self._main: document}
        for kind in ("footnotes", "endnotes"):
            notes = self._part(kind)
            if notes is not None:
                parts[self._parts[kind]] = notes
        for root in parts.values():
            _drop_unseen(root, self._styles)
            _spell_out(root, self._styles)
        return parts

    def _headers_or_footers(self, body: Element, kind: str) -> list[Element]:
        """Returns the content of each distinct header or footer that some page shows."""
        settings = self._part("settings")
        has_even = settings is not None and _is_on(settings.find("{*}evenAndOddHeaders"))
        links: dict[str | None, str | None] = {}  # a section inherits those that it does not set
        blocks_by_text: dict[str, list[Element]] = {}
        for section in body.iter("{*}sectPr"):
            for reference in section.findall(f"{{*}}{kind}Reference"):
                links[_attribute(reference, "type")] = _attribute(reference, "id")
            has_first = _is_on(section.find("{*}titlePg"))
            for pages, is_shown in (("first", has_first), ("default", True), ("even", has_even)):
                part = self._part(links.get(pages)) if is_shown else None
                if part is None:
                    continue
                # Its links have ids of their own, which would mean other links in the body.
                for element in part.iter("{*}hyperlink", "{*}blip", "{*}imagedata"):
                    element.attrib.clear()
                blocks_by_text.setdefault("".join(part.itertext()), list(part))
        return list(itertools.chain.from_iterable(blocks_by_text.values()))

    def _links(self, source: str) -> dict[str, str]:
        """Returns the parts that one part links to, both by the link's id and by its kind."""
        folder, name = posixpath.split(source)
        listing = posixpath.join(folder, "_rels", f"{name}.rels")
        names = set(self._archive.namelist())
        if listing not in names:
            return {}
        links = {}
        for link in self._parse(listing).findall("{*}Relationship"):
            target = posixpath.normpath(posixpath.join(folder, link.get("Target"))).lstrip("/")
            if target in names:
                kind = link.get("Type").rpartition("/")[2]
                links[link.get("Id")] = target
                links[kind] = target
        return links

    def _part(self, link: str | None) -> Element:
        """Parses the part with this link's id or kind. Returns None if there is none."""
        if link not in self._parts:
            return None
        return self._parse(self._parts[link])

    def _parse(self, name: str) -> Element:
        """Unlike anydoc, this refuses XML that is cut off."""
        parser = etree.XMLParser(resolve_entities=False, no_network=True, huge_tree=True)
        return etree.fromstring(self._archive.read(name), parser)


class _Styles:
    def __init__(self, root: Element) -> None:
        styles = () if root is None else root.findall("{*}style")
        self._by_id = {_attribute(style, "styleId"): style for style in styles}

    def property_of(self, run: Element, name: str) -> Element:
        """Looks at the run, then at its style, and then at its paragraph's."""
        holders = [run, *self._ancestry(run.find("{*}rPr/{*}rStyle"))]
        paragraph = next(run.iterancestors("{*}p"), None)
        if paragraph is not None:
            holders += self._ancestry(paragraph.find("{*}pPr/{*}pStyle"))
        for holder in holders:
            property_ = holder.find(f"{{*}}rPr/{{*}}{name}")
            if property_ is not None:
                return property_
        return None

    def _ancestry(self, reference: Element) -> Iterator[Element]:
        """Yields a style, then the style that it is based on, and so on."""
        seen = set()
        style_id = _attribute(reference, "val")
        while style_id in self._by_id and style_id not in seen:
            seen.add(style_id)
            style = self._by_id[style_id]
            yield style
            style_id = _attribute(style.find("{*}basedOn"), "val")


def _drop_unseen(root: Element, styles: _Styles) -> None:
    """Takes out hidden text, deleted rows, and whatever else anydoc would print and Word hides."""
    for mark in root.findall(".//{*}tr/{*}trPr/{*}del"):
        deleted_row = mark.getparent().getparent()
        _remove(deleted_row)
    with_hidden_text = set()
    for run in list(root.iter("{*}r")):
        if _is_on(styles.property_of(run, "vanish")):
            run[:] = run.findall("{*}fldChar")  # a field may begin or end in hidden text
            with_hidden_text.add(run.getparent())
    # A paragraph that is wholly hidden or deleted must take no number in its list.
    for paragraph in root.findall(".//{*}p"):
        is_deleted = paragraph.find("{*}pPr/{*}rPr/{*}del") is not None
        has_text = paragraph.find(".//{*}t") is not None
        if (is_deleted or paragraph in with_hidden_text) and not has_text:
            for properties in paragraph.findall("{*}pPr"):
                _remove(properties)
    for link in root.findall(".//{*}hyperlink"):
        if link.find(".//{*}t") is None:
            link.attrib.clear()  # or anydoc would print its address
    for picture in root.iter("{*}docPr"):
        picture.attrib.pop("descr", None)  # its alt text would make a scan look like text
    etree.strip_elements(root, "{*}bookmarkStart")


def _spell_out(root: Element, styles: _Styles) -> None:
    """Turns into plain text and rows what anydoc would pass over."""
    for table in root.findall(".//{*}tbl"):
        _unwrap_rows(table)
    for ruby in root.findall(".//{*}ruby"):  # text with its pronunciation above it
        base = "".join(text.text or "" for text in ruby.iterfind("{*}rubyBase//{*}t"))
        ruby.addnext(_text_element(ruby, base))
    for hyphen in root.findall(".//{*}noBreakHyphen"):
        hyphen.addnext(_text_element(hyphen, "-"))
    for symbol in root.findall(".//{*}sym"):
        symbol.addnext(_text_element(symbol, _symbol_text(symbol)))
    for field in root.findall(".//{*}fldChar/{*}ffData"):
        field.getparent().addprevious(_text_element(field, _field_text(field)))
    for run in root.iter("{*}r"):
        position = _attribute(styles.property_of(run, "vertAlign"), "val")
        for text in run.findall("{*}t"):
            if position == "superscript":
                text.text = superscript(text.text or "")
            elif position == "subscript":
                text.text = subscript(text.text or "")


def _unwrap_rows(table: Element) -> None:
    """Moves the table's rows out of any content control or custom XML that is around them."""
    for wrapper in table.xpath("*[local-name() = 'sdt' or local-name() = 'customXml']"):
        for row in wrapper.findall(".//{*}tr"):
            if next(row.iterancestors("{*}tbl")) is table:  # and not a table inside a cell
                wrapper.addprevious(row)


def _symbol_text(symbol: Element) -> str:
    code = int(_attribute(symbol, "char") or "FFFD", 16)
    font = _attribute(symbol, "font") or ""
    if font in _SYMBOL_FONTS or code in _SYMBOL_CODES:
        pictures = _SYMBOL_FONTS.get(font, {})
        return chr(pictures.get(code & 0xFF, _REPLACEMENT_CHARACTER))
    return chr(code)


def _field_text(field: Element) -> str:
    """Returns what a form's check box or drop-down list shows."""
    box = field.find("{*}checkBox")
    if box is not None:
        state = box.find("{*}checked")
        if state is None:
            state = box.find("{*}default")
        return "☒" if _is_on(state) else "☐"
    entries = field.findall("{*}ddList/{*}listEntry")
    chosen = int(_attribute(field.find("{*}ddList/{*}result"), "val") or 0)
    if chosen >= len(entries):
        return ""
    return _attribute(entries[chosen], "val") or ""


def _text_element(neighbour: Element, text: str) -> Element:
    """Makes an element that holds text, in the namespace of `neighbour`."""
    namespace = etree.QName(neighbour).namespace
    element = etree.Element(etree.QName(namespace, "t"))
    element.text = text
    return element


def _remove(element: Element) -> None:
    parent = element.getparent()
    if parent is not None:
        parent.remove(element)


def _attribute(element: Element, name: str) -> str | None:
    """Ignores the namespace, which differs between the format's Strict and Transitional forms."""
    if element is None:
        return None
    for key, value in element.items():
        if key.rpartition("}")[2] == name:
            return str(value)
    return None


def _is_on(element: Element) -> bool:
    """A switch is on if its element is there, unless its value says otherwise."""
    return element is not None and _attribute(element, "val") not in ("0", "false", "off")
