"""Finds the source for a value of `input.format`, or for a file's name."""

import pkgutil
import re
from functools import cache

from batchgen.sources.base import Source
from batchgen.spec.job import SOURCES

_EXTENSION = re.compile(r"\.(\w+?)(\.(gz|gzip|zst|zstd|bz2|xz))?$", re.I)


@cache
def source_named(format_: str) -> Source:
    source_class: type[Source] = pkgutil.resolve_name(SOURCES[format_])
    return source_class()


def named_format(url: str) -> str | None:
    """Returns the format that a file's extension stands for, if any."""
    match = _EXTENSION.search(url)
    extension = match[1].lower() if match else None
    for name in SOURCES:
        if extension in source_named(name).extensions:
            return name
    return None
