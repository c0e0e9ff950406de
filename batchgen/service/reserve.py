"""Keeps room on the service's disk, so that it can always start, answer and delete."""

import os
import shutil
import tempfile

from batchgen.errors import NoSpaceError
from batchgen.spec.paths import is_local
from batchgen.state.output import Output
from batchgen.storage.space import size_text

MAX_RESERVE_BYTES = 1 << 30
_SHARE_OF_DISK = 0.1
# Uploads leave the whole reserve free. Running batches may use it down to this share.
_SHARE_LEFT_BY_RUNS = 0.25
_MAX_SPARE_BYTES = 8 << 20


class Reserve:
    """With the state in a bucket, only uploads use a disk: that of the temporary folder.

    Other programs may fill the disk too. A spare file holds a little room, and is deleted then.
    """

    def __init__(self, state: Output) -> None:
        self._storage = state.storage
        self._is_local = is_local(state.url)
        self._folder = state.url if self._is_local else tempfile.gettempdir()
        self._spare = f"{state.url}/_state/spare"

    def require_room_for_upload(self, size: int, written: int) -> None:
        """Of its `size` bytes, `written` are on the disk already."""
        copy_in_job = size if self._is_local else 0
        self._require(size - written + copy_in_job + self._reserve_bytes())

    def require_room_to_start(self, job: Output, input_bytes: int) -> None:
        """A job copies its requests, unless an earlier run has."""
        if self._is_local:
            stored = sum(entry.size for entry in job.storage.files(job.url))
            self._require(max(0, input_bytes - stored) + self._min_free_bytes())

    def require_room_to_run(self) -> None:
        if self._is_local:
            self._require(self._min_free_bytes())

    def release_spare(self) -> None:
        if self._is_local:
            self._storage.delete(self._spare)

    def update_spare(self, *, has_runs: bool) -> None:
        """Deletes the spare file if the disk is nearly full, and makes it again once there is room.

        It stays while a batch runs, since the batch would take its room at once.
        """
        if not self._is_local:
            return
        free = self._free_bytes()
        if free < self._min_free_bytes():
            if not has_runs:
                self.release_spare()
        elif free > 2 * self._min_free_bytes() and not self._storage.stat(self._spare):
            size = min(_MAX_SPARE_BYTES, self._min_free_bytes() // 2)
            self._storage.put(self._spare, os.urandom(size))  # a disk may compress zeros away

    def _require(self, needed: int) -> None:
        free = self._free_bytes()
        if free < needed:
            raise NoSpaceError(
                f"The disk of {self._folder} has {size_text(free)} free, and {size_text(needed)} "
                "is needed. Nothing was lost. Delete files, or make room there."
            )

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def _reserve_bytes(self) -> int:
        disk_bytes = shutil.disk_usage(self._folder).total
        return min(MAX_RESERVE_BYTES, int(disk_bytes * _SHARE_OF_DISK))

    def _min_free_bytes(self) -> int:
        return int(self._reserve_bytes() * _SHARE_LEFT_BY_RUNS)
