"""Streams a multipart upload to a file, whether or not its part has a file name."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from batchgen.service.documents import Refusal
from batchgen.service.reserve import Reserve

MAX_FILE_BYTES = 5_000_000_000
_MAX_OTHER_BYTES = 64 << 10  # of all that is not the file


@dataclass
class Upload:
    fields: dict[str, str] = field(default_factory=dict)
    filename: str | None = None  # None if there was no `file`
    size: int = 0


def _too_large() -> Refusal:
    return Refusal(413, f"A file may have {MAX_FILE_BYTES:,} bytes.", "file", "file_too_large")


class _Parts:
    """Takes the parser's callbacks."""

    def __init__(self, file: BinaryIO) -> None:
        self.upload = Upload()
        self.is_whole = False
        self._file = file
        self._header = bytearray()  # the name of the header that is being read
        self._value = bytearray()  # and its value
        self._name = ""  # the current part's name in the form

    def on_part_begin(self) -> None:
        self._name = ""

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, options = parse_options_header(bytes(self._value))
            self._name = options.get(b"name", b"").decode(errors="replace")
            if self._name == "file":
                if self.upload.filename is not None:
                    raise Refusal(400, "Send one file at a time.", "file")
                self.upload.filename = options.get(b"filename", b"file").decode(errors="replace")
        self._header.clear()
        self._value.clear()

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self.upload.size += self._file.write(memoryview(data)[start:end])
        else:
            fields = self.upload.fields
            text = data[start:end].decode(errors="replace")
            fields[self._name] = fields.get(self._name, "") + text

    def on_end(self) -> None:
        self.is_whole = True


async def receive(
    content_type: str, length: int, chunks: AsyncIterator[bytes], file: BinaryIO, reserve: Reserve
) -> Upload:
    """`length` is what the client says that it will send, or 0 if it does not say."""
    if length > MAX_FILE_BYTES + _MAX_OTHER_BYTES:
        raise _too_large()
    _, options = parse_options_header(content_type)
    boundary = options.get(b"boundary")
    if not boundary:
        raise Refusal(400, "Send the file as multipart/form-data.", "file")
    parts = _Parts(file)
    received = 0
    reserve.require_room_for_upload(length, 0)
    callbacks = {name: getattr(parts, name) for name in dir(parts) if name.startswith("on_")}
    try:
        parser = MultipartParser(boundary, callbacks)  # type: ignore[arg-type]
        async for chunk in chunks:
            # Other uploads and batches take room meanwhile.
            reserve.require_room_for_upload(max(length, received + len(chunk)), received)
            parser.write(chunk)
            if parts.upload.size > MAX_FILE_BYTES:
                raise _too_large()
            received += len(chunk)
            if received - parts.upload.size > _MAX_OTHER_BYTES:
                raise Refusal(413, "The fields beside `file` are too large.")
    except FormParserError:
        parts.is_whole = False
    if not parts.is_whole:
        raise Refusal(400, "The multipart body is cut off or malformed.", "file")
    return parts.upload
