"""Gets a command to the process that carries it out.

A command holds secrets and may be megabytes long, so it is never an argument or a variable. A child
reads it from its standard input. For a Ray job it waits in the cluster's store of packages, which
the Jobs API can write but neither list nor read, and the job takes it out as it starts.
"""

import os
import sys
import uuid
from typing import Any

from batchgen.errors import BatchgenError, describe
from batchgen.launch.commands import Command
from batchgen.launch.session import RAY_ENVIRONMENT

_PACKAGE_VARIABLE = "BATCHGEN_COMMAND_PACKAGE"


class Package:
    """A command's place on a cluster. `client` is Ray's client of the Jobs API."""

    def __init__(self, client: Any) -> None:
        self._client = client
        name = f"batchgen-command-{uuid.uuid4().hex}.zip"  # Ray takes only an archive's name
        self._uri = f"gcs://{name}"
        self._route = f"/api/packages/gcs/{name}"

    @property
    def variables(self) -> dict[str, str]:
        """Returns the environment variable that tells a Ray job where its command is."""
        return {_PACKAGE_VARIABLE: self._uri}

    def put(self, command: Command) -> None:
        # Asking for a package is what makes Ray delete it in ten minutes, if no job has by then.
        self._client._package_exists(self._uri)
        self._write(command.pack().encode())

    def withdraw(self) -> None:
        if self._client._package_exists(self._uri):
            self._write(b"")  # there is no route that deletes

    def _write(self, data: bytes) -> None:
        reply = self._client._do_request("PUT", self._route, data=data)
        if reply.status_code != 200:
            self._client._raise_error(reply)


def receive() -> Command:
    """Returns the command that this process was started for."""
    uri = os.environ.pop(_PACKAGE_VARIABLE, None)
    packed = _take_package(uri.encode()) if uri else sys.stdin.buffer.readline()
    if not packed.endswith(b"\n"):
        raise BatchgenError(
            "The command did not reach its process. A cluster keeps one for only ten minutes.\n"
            "Nothing was changed. Submit the job again."
        )
    return Command.unpack(packed)


def _take_package(key: bytes) -> bytes:
    os.environ.update(RAY_ENVIRONMENT)
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    try:
        store = GcsClient(address=os.environ["RAY_ADDRESS"])
        packed: bytes | None = store.internal_kv_get(key, None)
        store.internal_kv_del(key, False, None)
    except Exception as error:
        raise BatchgenError(f"Cannot read the command from Ray. {describe(error)}") from None
    return packed or b""
