"""Puts an export's files in place, and replaces only what the same job exported there."""

import gzip
import hashlib
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, cast

from batchgen.errors import AccessDeniedError, StorageError, UsageError
from batchgen.results import places
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.spec.paths import is_local
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.base import Entry, in_parallel
from batchgen.storage.files import open_file
from batchgen.storage.opening import storage_for
from batchgen.storage.space import explaining_full_scratch

_PART = re.compile(r"part-\d{4}-[\dm-]+\.parquet")


class Destination:
    """Checks a file or a folder when it is made. Call `finish` after the last file.

    Each file that is written leaves an empty receipt in the job's `_state/exports/`, named for the
    destination and for the file's size and digest.
    """

    def __init__(
        self,
        spec: OutputSpec,
        ledger: Ledger,
        url: str,
        source: InputSpec | None,
        *,
        is_folder: bool = False,
        overwrite: bool = False,
    ) -> None:
        self._output = output = Output.open(spec)
        self._storage, self._overwrite = storage_for(url, spec.storage_options), overwrite
        self.parts = {name: f"{url}/part-{name}.parquet" for name in ledger.parts if is_folder}
        places.refuse_outputs(output, self._storage, url)
        earlier = self._parts_in(url) if is_folder else [url]
        files = [known.file for known in ledger.files()]
        places.refuse_input(output, self._storage, {*earlier, *self.parts.values()}, files, source)
        _check_kind(url, is_folder)
        folder, key = f"{output.url}/_state/exports", _key_of(url, is_folder)
        self._receipt_start = f"{folder}/{key}"
        self._old_receipts = {entry.url for entry in output.storage.files(folder, key)}
        self._new_receipts: set[str] = set()
        self._stale = set(earlier) - set(self.parts.values()) if is_folder else set()
        self._checked = set(in_parallel(self._replaceable, earlier))

    @contextmanager
    def file(self, url: str, size: int = 0) -> Iterator[IO[bytes]]:
        """The file appears whole, or not at all. `size` is that of its rows in memory, if known."""
        # Rows may be there twice: while they are sorted, and in the file.
        with (
            explaining_full_scratch(2 * size),
            tempfile.TemporaryDirectory(prefix="batchgen-") as folder,
        ):
            path = Path(folder) / "export"
            with gzip.open(path, "wb") if url.endswith(".gz") else path.open("wb") as file:
                yield cast(IO[bytes], file)
            self._replaceable(url, self._checked)  # it may have appeared or changed since
            with path.open("rb") as made:
                self._new_receipts.add(receipt := self._receipt(made, path.stat().st_size))
            # It comes first, so that a killed export can be run again. A mere reader leaves none.
            with suppress(StorageError):
                self._output.storage.put(receipt, b"")
            self._storage.upload(path, url)

    def finish(self) -> None:
        in_parallel(self._storage.delete, self._stale)
        with suppress(StorageError):
            in_parallel(self._output.storage.delete, self._old_receipts - self._new_receipts)

    def _parts_in(self, folder: str) -> list[str]:
        names = sorted(name for name in self._storage.children(folder) if not name.startswith("."))
        if other := next((name for name in names if not _PART.fullmatch(name)), None):
            raise UsageError(
                f"{folder} holds other files, such as {other}.\n"
                "Nothing was written. Choose an empty folder."
            )
        return [f"{folder}/{name}" for name in names]

    def _replaceable(self, url: str, checked: Collection[Entry | None] = ()) -> Entry | None:
        """Returns the file that is there, if any. Raises UsageError if it must stay."""
        if self._overwrite:
            return None
        try:
            entry = self._storage.stat(url)
            if entry is None or entry in checked or self._is_own(entry):
                return entry
            problem = f"{url} exists, and is not known as an unchanged export of this job."
        except AccessDeniedError:
            problem = f"{url} may exist: these credentials cannot look there."
        raise UsageError(
            f"{problem}\nIt was left as it is. Choose another place, or pass --overwrite."
        )

    def _is_own(self, entry: Entry) -> bool:
        start = f"{self._receipt_start}-{entry.size}-"
        if not any(receipt.startswith(start) for receipt in self._old_receipts):
            return False
        stored = open_file(self._storage, entry.url, entry.size, 4 << 20)
        return self._receipt(stored, entry.size) in self._old_receipts

    def _receipt(self, file: IO[bytes], size: int) -> str:
        digest = hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()
        return f"{self._receipt_start}-{size}-{digest[:32]}"


def _check_kind(url: str, is_folder: bool) -> None:
    is_right = os.path.isdir if is_folder else os.path.isfile
    if is_local(url) and os.path.exists(url) and not is_right(url):
        kind = "folder" if is_folder else "plain file"
        raise UsageError(f"{url} exists, and is not a {kind}. Choose another place.")


def _key_of(url: str, is_folder: bool) -> str:
    """A link to a folder is followed, and a link to a file is replaced."""
    if is_local(url):
        folder, name = (url, "") if is_folder else os.path.split(url)
        url = os.path.join(os.path.realpath(folder), name)
    return hashlib.sha256(os.fsencode(url)).hexdigest()[:16]
