"""Stops a job at a known point, so that a test can count what a signal or a kill repeats."""

import asyncio
import math

from tests.support.jobs import wait_for
from tests.support.server import WARM_UP, prompt_of

IN_FLIGHT = 4


def client_of(server, **settings):
    """Returns a job's `engine` section."""
    return {"type": "openai", "base_url": server.url, "max_concurrency": IN_FLIGHT} | settings


def while_running(process, condition):
    """Waits for the condition, and fails at once if the process ends first."""
    wait_for(lambda: process.poll() is not None or condition())
    assert process.poll() is None, process.communicate()


def journalled(output):
    """Returns the bytes of the journal, in which each saved answer can be seen."""
    entries = output.storage.files(output.journal)
    return b"".join(output.storage.read(entry.url) or b"" for entry in entries)


class Allowance:
    """A script for a server that answers so many requests, and holds those that come later."""

    def __init__(self, server):
        self.held = 0
        self._left = 0
        self._is_released = False
        self._script = server.script
        server.script = self._answer

    def grant(self, count=math.inf):
        """The requests that are held stay so."""
        self.held = 0
        self._left = count

    def release(self):
        """Answers every request, the held ones too."""
        self._is_released = True

    def until_spent(self, process, in_flight=IN_FLIGHT):
        """Returns once the run has had all its answers, and can send nothing more."""
        while_running(process, lambda: self.held >= in_flight)

    async def _answer(self, body, tries):
        if prompt_of(body) != WARM_UP:
            await self._take_one()
        reply = self._script(body, tries)
        return await reply if asyncio.iscoroutine(reply) else reply

    async def _take_one(self):
        if self._left:
            self._left -= 1
            return
        self.held += 1
        while not self._is_released:
            await asyncio.sleep(0.1)
