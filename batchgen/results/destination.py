"""Puts an export's files in place, and replaces only what the same job exported there."""

import gzip
import hashlib
import os
import re
import tempfile
import uuid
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

_PART = re.compile(r"part-\d{4}-[\dm-]+(\.[\da-f]{12})?\.parquet")
_STAGED_PART = re.compile(r"\.part-.*\.[\da-f]{32}\.new")


class _Destination:
    """Checks a file or a folder when it is made.

    Each file that is written leaves an empty receipt in the job's `_state/exports/`, named for the
    destination and for the file's size and digest.
    """

    is_folder = False

    def __init__(
        self,
        spec: OutputSpec,
        ledger: Ledger,
        url: str,
        source: InputSpec | None,
        *,
        overwrite: bool = False,
    ) -> None:
        self._url = url
        self._output = output = Output.open(spec)
        self._storage = storage_for(url, spec.storage_options)
        self._overwrite = overwrite
        places.refuse_outputs(output, self._storage, url)
        self._earlier = self._earlier_files()
        files = [known.file for known in ledger.files()]
        targets = {*self._earlier, *self._planned_files(ledger)}
        places.refuse_input(output, self._storage, targets, files, source)
        _check_kind(url, self.is_folder)
        for earlier in self._earlier:
            _check_kind(earlier, is_folder=False)
        folder = f"{output.url}/_state/exports"
        key = _key_of(url, self.is_folder)
        self._receipt_start = f"{folder}/{key}"
        self._old_receipts = {entry.url for entry in output.storage.files(folder, key)}
        self._new_receipts: set[str] = set()
        self._checked = set(in_parallel(self._replaceable, self._earlier))

    def _earlier_files(self) -> list[str]:
        """Returns the files that the export would replace."""
        return [self._url]

    def _planned_files(self, ledger: Ledger) -> list[str]:
        return [self._url]

    def _check_again(self, urls: Collection[str]) -> None:
        """A file may have appeared or changed while the export was written."""
        in_parallel(lambda url: self._replaceable(url, self._checked), urls)

    def _leave_receipt(self, path: Path) -> str:
        """It comes before the file, so that a killed export can be run again."""
        with path.open("rb") as made:
            receipt = self._receipt(made, path.stat().st_size)
        self._new_receipts.add(receipt)
        with suppress(StorageError):  # a mere reader leaves none
            self._output.storage.put(receipt, b"")
        return receipt

    def _remove_old_receipts(self) -> None:
        with suppress(StorageError):
            in_parallel(self._output.storage.delete, self._old_receipts - self._new_receipts)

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


class FileDestination(_Destination):
    @contextmanager
    def file(self) -> Iterator[IO[bytes]]:
        """The file appears whole, or not at all."""
        with tempfile.TemporaryDirectory(prefix="batchgen-") as folder:
            path = Path(folder) / "export"
            with gzip.open(path, "wb") if self._url.endswith(".gz") else path.open("wb") as file:
                yield cast(IO[bytes], file)
            self._check_again([self._url])
            self._leave_receipt(path)
            self._storage.upload(path, self._url)
        self._remove_old_receipts()


class FolderDestination(_Destination):
    """Writes every new part before it touches an old one.

    On a disk, new parts wait in the folder under hidden names, and are then renamed. A bucket has
    no renaming, so there they are uploaded beside the old ones, with their digests in their names.
    """

    is_folder = True

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """Write each `part` within this. They replace the old parts only if it ends well."""
        self._staged: dict[str, str] = {}  # where each new part waits, by its final URL
        self._remove_leftovers()
        with tempfile.TemporaryDirectory(prefix="batchgen-") as self._scratch:
            try:
                yield
                self._check_again({*self._earlier, *self._staged})
                if is_local(self._url):
                    self._rename_staged()
                else:
                    self._upload_staged()
            finally:
                for staged in self._staged.values():
                    Path(staged).unlink(missing_ok=True)
        in_parallel(self._storage.delete, set(self._earlier) - self._staged.keys())
        self._remove_old_receipts()

    @contextmanager
    def part(self, name: str) -> Iterator[IO[bytes]]:
        path = Path(self._scratch) / name
        with path.open("wb") as file:
            yield file
        receipt = self._leave_receipt(path)
        if is_local(self._url):
            hidden = f"{self._url}/.part-{name}.{uuid.uuid4().hex}.new"
            self._staged[f"{self._url}/part-{name}.parquet"] = hidden
            self._storage.upload(path, hidden)
        else:
            self._staged[f"{self._url}/part-{name}.{receipt[-12:]}.parquet"] = str(path)

    def _rename_staged(self) -> None:
        for url, hidden in self._staged.items():
            try:
                os.replace(hidden, url)
            except OSError as error:
                raise StorageError(
                    f"Cannot replace {url}: {error.strerror}.\n"
                    "The folder may hold parts of two exports. Mend that, and export again."
                ) from None

    def _upload_staged(self) -> None:
        """If one fails, those before it are taken back."""
        begun: set[str] = set()
        try:
            for url, path in self._staged.items():
                begun.add(url)
                self._storage.upload(Path(path), url)
        except BaseException:
            try:
                in_parallel(self._storage.delete, begun - set(self._earlier))
            except StorageError as error:
                raise StorageError(
                    f"{error}\nThe export failed. The old parts are whole, but some new ones "
                    "may lie beside them. Export again before the folder is read."
                ) from None
            raise

    def _remove_leftovers(self) -> None:
        """A killed export leaves its hidden parts behind."""
        for name in filter(_STAGED_PART.fullmatch, self._storage.children(self._url)):
            self._storage.delete(f"{self._url}/{name}")

    def _earlier_files(self) -> list[str]:
        names = sorted(self._storage.children(self._url))
        names = [name for name in names if not name.startswith(".")]
        if other := next((name for name in names if not _PART.fullmatch(name)), None):
            raise UsageError(
                f"{self._url} holds other files, such as {other}.\n"
                "Nothing was written. Choose an empty folder."
            )
        return [f"{self._url}/{name}" for name in names]

    def _planned_files(self, ledger: Ledger) -> list[str]:
        return [f"{self._url}/part-{name}.parquet" for name in ledger.parts]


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
