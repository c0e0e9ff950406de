"""Reads any one input file from any cursor."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from batchgen.errors import AccessDeniedError, UnreadableFileError
from batchgen.sources.base import OpenFile, RawRecord, Source
from batchgen.sources.job_results import JobResults
from batchgen.sources.registry import source_named
from batchgen.state.documents import Cursor

_DAMAGE_ERRORS = (OSError, EOFError, pa.ArrowException, csv.Error)


def read_records(file: OpenFile, start: Cursor) -> Iterator[RawRecord]:
    """Yields a file's records. Raises UnreadableFileError if it cannot be read to its end."""
    with explaining_damage():
        yield from source_for(file).read(file, start)


def source_for(file: OpenFile) -> Source:
    if file.file.origin:
        return JobResults()
    return source_named(file.spec.format).for_file(file)


@contextmanager
def explaining_damage() -> Iterator[None]:
    """Turns a library's error, or a denied access, into an UnreadableFileError."""
    try:
        yield
    except AccessDeniedError:
        raise UnreadableFileError("access to it was denied") from None
    except _DAMAGE_ERRORS as error:
        raise UnreadableFileError(f"it is cut off or damaged ({error})") from None
