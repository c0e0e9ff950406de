"""A command does not wait for a warm owner that is frozen."""

import os
import signal
import socket
import subprocess

import pytest

from batchgen.launch import sockets
from tests.support.in_process import typed


@pytest.mark.parametrize("options", [[], ["--stop"]])
def test_engines_names_an_owner_that_is_frozen(monkeypatch, tmp_path_factory, options):
    folder = tmp_path_factory.mktemp("run")
    folder.chmod(0o700)
    monkeypatch.setenv("BATCHGEN_RUN_DIR", str(folder))
    monkeypatch.setattr(sockets, "_STOPPED_S", 0)
    with socket.socket(socket.AF_UNIX) as listener, subprocess.Popen(["sleep", "60"]) as owner:
        try:
            listener.bind(str(folder / "a.sock"))
            listener.listen()
            sockets.pid_file(folder / "a.sock").write_text(str(owner.pid))
            os.kill(owner.pid, signal.SIGSTOP)
            assert f"(process {owner.pid}) does not answer" in typed("engines", *options, code=1)
        finally:
            owner.kill()
