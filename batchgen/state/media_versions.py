"""Remembers which version of each image or recording an answer was about."""

import msgspec

from batchgen.state.output import Output


class FileVersion(msgspec.Struct, frozen=True, array_like=True):
    # The store's tag for the content, so that an untouched file need not be read. Empty for HTTP.
    content_tag: str
    digest: str


Files = dict[str, FileVersion]  # by address
TaskFiles = dict[int, Files]  # by a record's position in its task


def store(output: Output, task: str, round_: int, files: TaskFiles) -> None:
    """Call this before the part is published, since the journal, which has them, is then swept."""
    output.storage.put(_url(output, task, round_), msgspec.json.encode(files))


def load(output: Output, task: str, round_: int) -> TaskFiles:
    return output.read(_url(output, task, round_), TaskFiles) or {}


def _url(output: Output, task: str, round_: int) -> str:
    return f"{output.media}/{task}.r{round_}.json"
