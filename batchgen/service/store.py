"""Holds the files and the batches under `--state`. A change is stored before its call returns."""

import bisect
import hashlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from batchgen.errors import NoSpaceError
from batchgen.service.document_store import DocumentStore
from batchgen.service.documents import BATCH_ID, FILE_ID, Batch, File, Refusal
from batchgen.service.file_sizes import FileSizes
from batchgen.service.reserve import Reserve
from batchgen.spec.job import OutputSpec
from batchgen.spec.paths import is_local
from batchgen.state.output import Output
from batchgen.storage.space import explaining_full_scratch


class Store:
    """Make one only while holding the state's lease."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec = spec
        self._state = Output.open(spec)
        self.storage = self._state.storage
        self.url = self._state.url
        self.files = DocumentStore(self._state, "files", File, FILE_ID)
        self.ended = DocumentStore(self._state, "ended", Batch, BATCH_ID)
        # These include ended ones that have yet to be announced and tidied up.
        self.open: dict[str, Batch] = {}
        for batch in self._state.read_all(f"{self.url}/open", Batch):
            self.open[batch.id] = self.ended.get(batch.team, batch.id) or batch
        self.lock = threading.RLock()  # is held to change a batch, or which files are in use
        # The names in `expiries/`, once they have been listed. Each is TIME~TEAM~FILE_ID.
        self._expiries: list[str] | None = None
        self._scratch = self._fresh_scratch()
        self.reserve = Reserve(self._state)
        self.file_sizes = self._list_file_sizes()

    def content_url(self, file_id: str) -> str:
        return f"{self.url}/contents/{file_id}.jsonl"

    def job_output(self, batch_id: str) -> Output:
        spec = self._spec.model_copy(update={"path": f"{self.url}/batches/{batch_id}"})
        return Output.open(spec)

    @contextmanager
    def scratch_file(self) -> Iterator[Path]:
        with explaining_full_scratch(), tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder, "file")

    def add_file(self, team: str, file: File, content: Path) -> None:
        if file.expires_at:
            name = f"{file.expires_at:012}~{team}~{file.id}"
            self.storage.put(f"{self.url}/expiries/{name}", b"")
            with self.lock:
                if self._expiries is not None:
                    bisect.insort(self._expiries, name)
        self.storage.upload(content, self.content_url(file.id))
        try:
            self.files.put(team, file.id, file)
        except NoSpaceError:
            if not self.files.get(team, file.id):  # then nobody could delete these bytes
                self.storage.delete(self.content_url(file.id))
            raise
        self.file_sizes.put(team, file.id, file.bytes)

    def file(self, team: str, id_: str) -> File | None:
        file = self.files.get(team, id_)
        if file is None or file.has_expired:
            return None
        return file

    def delete_file(self, team: str, file: File) -> None:
        """An input's bytes stay while a batch needs them.

        A batch's job is removed with the last of its two result files.
        """
        with self.lock:
            if not self._is_in_use(file.id):
                self.storage.delete(self.content_url(file.id))
            batch = self.batch(team, file.batch) if file.batch else None
            if batch and batch.has_ended:
                others = set(batch.result_ids) - {file.id}
                if not any(self.files.get(team, other) for other in others):
                    self._remove_job(batch.id)
            self.files.delete(team, file.id)
            self.file_sizes.delete(team, file.id)

    def remove_expired_files(self) -> None:
        folder = f"{self.url}/expiries"
        with self.lock:
            if self._expiries is None:
                names = self.storage.children(folder)
                self._expiries = sorted(name for name in names if "~" in name)
            next_second = f"{int(time.time()) + 1:012}"
            due = self._expiries[: bisect.bisect_left(self._expiries, next_second)]
        for name in due:
            with self.lock:
                _, team, id_ = name.split("~")
                file = self.files.get(team, id_)
                if file is None:  # it was deleted, or its upload was killed and has left its bytes
                    file = File(id=id_, bytes=0, created_at=0, filename="", purpose="")
                batch = self.open.get(file.batch or "")
                if batch and not batch.has_ended:
                    continue  # its job is still needed, and its files may be written again
                # A result file that was written again has a later expiry, with a name of its own.
                if file.has_expired or not file.expires_at:
                    self.delete_file(team, file)
                self.storage.delete(f"{folder}/{name}")
                self._expiries.remove(name)

    def batch(self, team: str, id_: str) -> Batch | None:
        batch = self.open.get(id_)
        if batch and batch.team == team:
            return batch
        return self.ended.get(team, id_)

    def batch_ids(self, team: str) -> list[str]:
        """Returns them oldest first."""
        open_ids = [batch.id for batch in list(self.open.values()) if batch.team == team]
        ended_ids = self.ended.ids(team)
        if not open_ids:
            return ended_ids
        return sorted({*open_ids, *ended_ids})

    def id_for(self, team: str, key: str, parameters: bytes, new_id: str) -> str:
        """Returns the id of the batch that has this idempotency key. A new key gets `new_id`."""
        name = hashlib.sha256(f"{team}/{key}".encode()).hexdigest()
        url = f"{self.url}/idempotency/{name}.json"
        digest = hashlib.sha256(parameters).hexdigest()
        id_, stored_digest = self._state.create_once(url, [new_id, digest])
        if stored_digest != digest:
            message = "This idempotency key was used with other parameters."
            raise Refusal(409, message, "idempotency_key", "idempotency_key_in_use")
        return id_

    def save(self, batch: Batch) -> None:
        """Others see a batch only once it is stored."""
        if batch.has_ended:
            self.ended.put(batch.team, batch.id, batch)
        else:
            self.storage.put(f"{self.url}/open/{batch.id}.json", msgspec.json.encode(batch))
        self.open[batch.id] = batch

    def tidy(self, batch: Batch) -> None:
        """Removes an ended batch's copies of its requests, and its input if that was deleted."""
        if batch.total:
            output = self.job_output(batch.id)
            for folder in (output.tasks, output.segments, output.journal):
                output.clear(folder)
        if batch.input_bytes is None:  # the team had no such file, and the id may be another team's
            return
        id_ = batch.input_file_id
        with self.lock:
            if not self._is_in_use(id_) and not self.files.get(batch.team, id_):
                self.storage.delete(self.content_url(id_))

    def close(self, batch: Batch) -> None:
        self.storage.delete(f"{self.url}/open/{batch.id}.json")
        self.open.pop(batch.id, None)

    def _list_file_sizes(self) -> FileSizes:
        """Listings are enough, so a long history costs no read for each file."""
        contents = {entry.url: entry.size for entry in self.storage.files(f"{self.url}/contents")}
        sizes = FileSizes()
        for team in self.files.teams():
            for id_ in self.files.ids(team):
                sizes.put(team, id_, contents.get(self.content_url(id_), 0))
        return sizes

    def _is_in_use(self, file_id: str) -> bool:
        return any(
            batch.input_file_id == file_id and batch.input_bytes is not None and not batch.has_ended
            for batch in list(self.open.values())
        )

    def _remove_job(self, batch_id: str) -> None:
        output = self.job_output(batch_id)
        output.clear(output.url)
        if is_local(output.url):
            shutil.rmtree(output.url, ignore_errors=True)

    def _fresh_scratch(self) -> str:
        """Returns an empty folder. Its name is fixed, so what a killed service left is removed."""
        if is_local(self.url):
            folder = f"{self._state.scratch}/files"
        else:
            folder = f"{tempfile.gettempdir()}/batchgen-{os.getuid()}-{self._bucket_digest()}"
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
        os.makedirs(folder, 0o700)
        return folder

    def _bucket_digest(self) -> str:
        """Takes in the endpoint, since two stores may each have a bucket of this name."""
        options = self._spec.storage_options
        parts = [
            self.url,
            options.get("endpoint_url"),
            options.get("client_kwargs", {}).get("endpoint_url"),
            os.environ.get("AWS_ENDPOINT_URL"),
        ]
        place = " ".join(part for part in parts if part)
        return hashlib.sha256(place.encode()).hexdigest()[:16]
