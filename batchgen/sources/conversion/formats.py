"""Picks the library for a file, and explains its failures. Only the worker imports this."""

import io
import re

import anydoc

from batchgen.errors import UnreadableFileError, describe
from batchgen.sources import archives
from batchgen.sources.conversion import pdf, word
from batchgen.sources.conversion.result import Converted
from batchgen.sources.streams import MAX_RECORD_BYTES

# Matches Markdown's escape of a sign, with the sign as its group. Code and equations are matched
# whole, so that they keep their backslashes. A bar in a table's cell keeps its backslash too.
_ESCAPE = re.compile(r"```.*?```|`[^`\n]+`|\$\$.*?\$\$|\$[^$\n]+\$|\\([^\w |]|_)", re.S)


def convert(data: bytes, extension: str) -> Converted:
    try:
        converted = _convert(data, extension)
    except UnreadableFileError as error:
        return Converted(problem=str(error))
    except anydoc.EncryptedError:
        return Converted(problem="it is encrypted. Save a copy with no password")
    except anydoc.ResourceLimitError as error:
        return Converted(problem=f"it is over its reader's limit, {error.limit}. Split it")
    except MemoryError:
        raise  # ends the worker, as it would in native code
    except Exception as error:  # the libraries have no one class for a broken file
        detail = describe(error)[:200]
        return Converted(problem=f"it is damaged, or not what its name says ({detail})")
    if len(converted.text) > MAX_RECORD_BYTES:
        return Converted(problem=f"its text is over the limit of {MAX_RECORD_BYTES >> 20} MiB")
    return converted


def _convert(data: bytes, extension: str) -> Converted:
    format_ = anydoc.format_from_bytes(data) or anydoc.format_from_extension(extension)
    if format_ is None:
        raise UnreadableFileError("it is of a kind that is not read. Convert it to text or PDF")
    if format_ == "pdf":
        return pdf.convert(data)
    if format_ == "docx":
        archives.require_small(io.BytesIO(data), MAX_RECORD_BYTES)
        data = word.as_shown(data)
    markdown = anydoc.to_markdown_bytes(data, format_, ocr="reject")
    if not markdown.strip("|- \n"):  # nothing, or only an empty table
        return Converted()
    unescaped = _ESCAPE.sub(lambda match: match[1] or match[0], markdown)
    return Converted(unescaped.strip())
