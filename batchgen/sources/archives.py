"""Checks a workbook or a Word file, each of which is a zip archive, before a library opens it."""

import zipfile
from typing import BinaryIO

from batchgen.errors import UnreadableFileError

MAX_BYTES = 256 << 20
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # which an encrypted file begins with too


def require_small(stream: BinaryIO, max_xml_bytes: int = MAX_BYTES) -> None:
    """No member inflates past the size that it declares, so this reads only the directory."""
    stream.seek(0)
    if stream.read(4) == _OLD_OFFICE:
        raise UnreadableFileError(
            "it is encrypted, or in the format before Office 2007. Save it anew with no password"
        )
    try:
        with zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile:
        raise UnreadableFileError("it is cut off or damaged, or not what its name says") from None
    xml = sum(one.file_size for one in members if "/media/" not in one.filename)
    for size, most in ((sum(one.file_size for one in members), MAX_BYTES), (xml, max_xml_bytes)):
        if size > most:
            raise UnreadableFileError(
                f"it inflates to {size >> 20:,} MiB, over the limit of {most >> 20} MiB. Split it"
            )
    stream.seek(0)
