"""A warm owner that tests share, so that their commands start no Ray."""

import os
import tempfile
from contextlib import suppress
from unittest import mock

import psutil

from batchgen.launch import warm
from tests.support.jobs import is_alive


class WarmRay:
    """An owner stays for as long as a command is connected, and this counts as one."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.folder, before = self._folder.name, set(psutil.Process().children())
        with mock.patch.dict(os.environ, BATCHGEN_RUN_DIR=self.folder):
            self._owner = warm.connect(may_start=True)
        (self._process,) = set(psutil.Process().children()) - before

    @property
    def is_alive(self):
        return is_alive(self._process)

    def kill_with_replicas(self, command):
        """Nothing of the run gets to save its work, as when its machine is lost."""
        for process in self._process.children(recursive=True):
            with suppress(psutil.Error):
                if "ReplicaActor" in " ".join(process.cmdline()):
                    process.kill()
        command.kill()
        command.communicate()

    def close(self):
        self._owner.call.close()
        with suppress(psutil.TimeoutExpired):
            self._process.wait(60)
        self._folder.cleanup()
