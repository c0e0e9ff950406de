"""Runs the server that a replica starts for itself, from `engine.command`."""

import asyncio
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress

import aiohttp

from batchgen.engines.base import EngineDied
from batchgen.engines.output_tail import OutputTail
from batchgen.errors import BatchgenError, UsageError
from batchgen.processes import end_processes, guard_group, members_of

_POLL_S = 0.1
_HEALTH_TIMEOUT_S = 5
_LAST_LINES_S = 0.1  # how long a dead server's last lines may take to be read
_GRACE_S = 2  # for the server to exit after SIGTERM


class Server:
    def __init__(self, command: list[str]) -> None:
        if not any("{port}" in word for word in command):
            raise UsageError('engine.command must tell the server its port, as in --port "{port}".')
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._output = OutputTail()
        try:
            self._process = subprocess.Popen(
                [word.replace("{port}", str(port)) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=self._output.descriptor,
                stderr=self._output.descriptor,
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"engine.command cannot run {command[0]}: {error.strerror}.") from None
        finally:
            self._output.release()
        self._guard = guard_group(self._process.pid)

    async def wait_until_ready(
        self, session: aiohttp.ClientSession, headers: dict[str, str], timeout_s: float
    ) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            await self.check_alive()
            if await self._is_ready(session, headers):
                return
            await asyncio.sleep(_POLL_S)
        raise BatchgenError(
            f"The server was not ready after {timeout_s:g} s (engine.start_timeout_s)."
            + self._output.cause()
        )

    async def check_alive(self) -> None:
        code = self._process.poll()
        if code is not None:
            await asyncio.sleep(_LAST_LINES_S)
            raise EngineDied(f"The server exited with code {code}.{self._output.cause()}")

    async def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        try:
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, _GRACE_S)
        finally:
            os.close(self._guard)
        await end_processes(members_of(self._process.pid))
        await asyncio.to_thread(self._process.wait)

    async def _is_ready(self, session: aiohttp.ClientSession, headers: dict[str, str]) -> bool:
        for path in ("/health", "/v1/models"):
            with suppress(aiohttp.ClientError, TimeoutError):
                async with (
                    asyncio.timeout(_HEALTH_TIMEOUT_S),
                    session.get(self.url + path, headers=headers) as reply,
                ):
                    if reply.status != 404:  # the server has this page, so its answer counts
                        return reply.status == 200
        return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
