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
from batchgen.results import protected_paths
from batchgen.spec.job import InputSpec, OutputSpec
from batchgen.spec.paths import is_local
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.storage.base import Entry, in_parallel
from batchgen.storage.files import open_file
from batchgen.storage.opening import storage_for

_PART = re.compile(r"part-\d{4}-[\dm-]+(\.[\da-f]{12})?\.parquet")
_STAGED_PART = re.compile(r"\.part-.*\.[\da-f]{32}\.new")
_DIGEST_CHARS_IN_NAME = 12  # of a part in a bucket
_READ_BUFFER_BYTES = 4 << 20


class _Destination:
    """Stands for the file or folder of an export. Making one checks that it may be written.

    Each file that is written leaves an empty receipt in the job's `_state/exports/`, named for the
    destination and for the file's size and digest. That is how a later export knows the file as
    this job's own, and unchanged.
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
        self._output = Output.open(spec)
        self._storage = storage_for(url, spec.storage_options)
        self._overwrite = overwrite

        protected_paths.refuse_outputs(self._output, self._storage, url)
        self._old_files = self._files_to_replace()
        input_files = [state.file for state in ledger.files()]
        targets = {*self._old_files, *self._files_to_write(ledger)}
        protected_paths.refuse_input(self._output, self._storage, targets, input_files, source)
        _refuse_other_file_type(url, self.is_folder)
        for old_file in self._old_files:
            _refuse_other_file_type(old_file, is_folder=False)

        receipts_folder = f"{self._output.url}/_state/exports"
        key = _key_of(url, self.is_folder)
        self._receipt_prefix = f"{receipts_folder}/{key}"
        receipts = self._output.storage.files(receipts_folder, key)
        self._old_receipts = {entry.url for entry in receipts}
        self._new_receipts: set[str] = set()
        self._checked = set(in_parallel(self._require_replaceable, self._old_files))

    def _files_to_replace(self) -> list[str]:
        return [self._url]

    def _files_to_write(self, ledger: Ledger) -> list[str]:
        return [self._url]

    def _check_again(self, urls: Collection[str]) -> None:
        """A file may have appeared or changed while the export was written."""
        in_parallel(lambda url: self._require_replaceable(url, self._checked), urls)

    def _leave_receipt(self, path: Path) -> str:
        """Call this before the file is put in place, so that a killed export can be run again."""
        with path.open("rb") as file:
            receipt = self._receipt_url(file, path.stat().st_size)
        self._new_receipts.add(receipt)
        with suppress(StorageError):  # a user who may only read the job's output can still export
            self._output.storage.put(receipt, b"")
        return receipt

    def _remove_old_receipts(self) -> None:
        with suppress(StorageError):
            in_parallel(self._output.storage.delete, self._old_receipts - self._new_receipts)

    def _require_replaceable(
        self, url: str, checked: Collection[Entry | None] = ()
    ) -> Entry | None:
        """Raises UsageError if there is a file at the URL that must stay.

        Returns the file that it looked at, if any. One that is among `checked` is not read again.
        """
        if self._overwrite:
            return None
        try:
            entry = self._storage.stat(url)
            if entry is None or entry in checked or self._has_receipt(entry):
                return entry
            problem = f"{url} exists, and is not known as an unchanged export of this job."
        except AccessDeniedError:
            problem = f"{url} may exist: these credentials cannot look there."
        raise UsageError(
            f"{problem}\nIt was left as it is. Choose another place, or pass --overwrite."
        )

    def _has_receipt(self, entry: Entry) -> bool:
        """The file is read only if some receipt is for its size."""
        prefix = f"{self._receipt_prefix}-{entry.size}-"
        if not any(receipt.startswith(prefix) for receipt in self._old_receipts):
            return False
        file = open_file(self._storage, entry.url, entry.size, _READ_BUFFER_BYTES)
        return self._receipt_url(file, entry.size) in self._old_receipts

    def _receipt_url(self, file: IO[bytes], size: int) -> str:
        digest = hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()
        return f"{self._receipt_prefix}-{size}-{digest[:32]}"


class FileDestination(_Destination):
    @contextmanager
    def file(self) -> Iterator[IO[bytes]]:
        """Yields a file to write to. It appears at the destination whole, or not at all."""
        with tempfile.TemporaryDirectory(prefix="batchgen-") as folder:
            path = Path(folder) / "export"
            is_gzip = self._url.endswith(".gz")
            with gzip.open(path, "wb") if is_gzip else path.open("wb") as file:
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
        """Write each `part` inside this block. They replace the old parts unless it raises."""
        self._staged: dict[str, str] = {}  # where each new part waits, by its final URL
        self._remove_leftovers()
        with tempfile.TemporaryDirectory(prefix="batchgen-") as self._scratch:
            try:
                yield
                self._check_again({*self._old_files, *self._staged})
                if is_local(self._url):
                    self._rename_staged()
                else:
                    self._upload_staged()
            finally:
                for staged in self._staged.values():
                    Path(staged).unlink(missing_ok=True)
        in_parallel(self._storage.delete, set(self._old_files) - self._staged.keys())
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
            digest = receipt[-_DIGEST_CHARS_IN_NAME:]
            self._staged[f"{self._url}/part-{name}.{digest}.parquet"] = str(path)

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
        """If an upload fails, the new parts that were uploaded before it are deleted."""
        begun: set[str] = set()
        try:
            for url, path in self._staged.items():
                begun.add(url)
                self._storage.upload(Path(path), url)
        except BaseException:
            try:
                in_parallel(self._storage.delete, begun - set(self._old_files))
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

    def _files_to_replace(self) -> list[str]:
        """Returns the folder's parts. Raises UsageError if it holds anything else."""
        children = self._storage.children(self._url)
        names = sorted(name for name in children if not name.startswith("."))
        for name in names:
            if not _PART.fullmatch(name):
                raise UsageError(
                    f"{self._url} holds other files, such as {name}.\n"
                    "Nothing was written. Choose an empty folder."
                )
        return [f"{self._url}/{name}" for name in names]

    def _files_to_write(self, ledger: Ledger) -> list[str]:
        return [f"{self._url}/part-{name}.parquet" for name in ledger.parts]


def _refuse_other_file_type(url: str, is_folder: bool) -> None:
    if not (is_local(url) and os.path.exists(url)):
        return
    has_right_type = os.path.isdir(url) if is_folder else os.path.isfile(url)
    if not has_right_type:
        file_type = "folder" if is_folder else "plain file"
        raise UsageError(f"{url} exists, and is not a {file_type}. Choose another place.")


def _key_of(url: str, is_folder: bool) -> str:
    """Names a destination in its receipts, however its path is spelt.

    An export follows a link to a folder, but replaces a link to a file, and so does the key.
    """
    if is_local(url):
        if is_folder:
            url = os.path.join(os.path.realpath(url), "")  # which ends it with a slash
        else:
            folder, name = os.path.split(url)
            url = os.path.join(os.path.realpath(folder), name)
    return hashlib.sha256(os.fsencode(url)).hexdigest()[:16]
