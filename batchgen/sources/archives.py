"""Checks a workbook or a Word file, each of which is a zip archive, before a library opens it."""

import zipfile
from typing import BinaryIO

from batchgen.errors import UnreadableFileError

MAX_BYTES = 256 << 20
# A file from before Office 2007 begins with this, and so does an encrypted one of any age.
_OLD_OFFICE_SIGNATURE = b"\xd0\xcf\x11\xe0"


def require_small(stream: BinaryIO, max_xml_bytes: int = MAX_BYTES) -> None:
    """Raises UnreadableFileError unless the stream is a zip archive within the size limits.

    Only the archive's directory is read, since no member inflates past the size that it declares.
    """
    stream.seek(0)
    if stream.read(len(_OLD_OFFICE_SIGNATURE)) == _OLD_OFFICE_SIGNATURE:
        raise UnreadableFileError(
            "it is encrypted, or in the format before Office 2007. Save it anew with no password"
        )
    try:
        with zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile:
        raise UnreadableFileError("it is cut off or damaged, or not what its name says") from None
    total_bytes = sum(member.file_size for member in members)
    xml_bytes = sum(member.file_size for member in members if "/media/" not in member.filename)
    _require_within(total_bytes, MAX_BYTES)
    _require_within(xml_bytes, max_xml_bytes)
    stream.seek(0)


def _require_within(size: int, limit: int) -> None:
    if size > limit:
        raise UnreadableFileError(
            f"it inflates to {size >> 20:,} MiB, over the limit of {limit >> 20} MiB. Split it"
        )
