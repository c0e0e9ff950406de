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


class Server:
    def __init__(self, command: list[str]) -> None:
        if not any("{port}" in word for word in command):
            raise UsageError('engine.command must tell the server its port, as in --port "{port}".')
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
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
            for path in ("/health", "/v1/models"):
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with (
                        asyncio.timeout(5),
                        session.get(self.url + path, headers=headers) as reply,
                    ):
                        if reply.status == 200:
                            return
                        if reply.status != 404:  # it has this page, and says not yet
                            break
            await asyncio.sleep(0.1)
        raise BatchgenError(
            f"The server was not ready after {timeout_s:g} s (engine.start_timeout_s)."
            + self._output.cause()
        )

    async def check_alive(self) -> None:
        if (code := self._process.poll()) is not None:
            await asyncio.sleep(0.1)  # for its last lines to be read
            raise EngineDied(f"The server exited with code {code}.{self._output.cause()}")

    async def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        try:
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, 2)
        finally:
            os.close(self._guard)
        await end_processes(members_of(self._process.pid))
        await asyncio.to_thread(self._process.wait)
