"""Stops a job at a known point, so that a test can count what a signal or a kill repeats."""

import asyncio
import math

from batchgen.api import output_of
from batchgen.state import journal
from batchgen.state.output import Output
from tests.support.jobs import rows_of, wait_for
from tests.support.server import WARM_UP, prompt_of

IN_FLIGHT = 4


def client_of(server, **settings):
    """Returns a job's `engine` section."""
    return {"type": "openai", "base_url": server.url, "max_concurrency": IN_FLIGHT} | settings


def while_running(process, condition, pause_s=0.05):
    """Waits for the condition, and fails at once if the process ends first."""
    wait_for(lambda: process.poll() is not None or condition(), pause_s=pause_s)
    assert process.poll() is None, process.communicate()


def replayed_journals(output):
    """Yields each task's journal with its results."""
    for task in journal.tasks_in(output):
        of_task = journal.Journal(output, task, 0)
        results, _ = of_task.replay()
        yield of_task, results


def until_saved(process, where, count):
    """Waits until storage has that many answers, which must all differ. A kill loses none then."""
    output = Output.open(output_of(where))

    def has_enough():
        texts = {one.text for _, results in replayed_journals(output) for one in results.values()}
        return len(texts | {row["text"] for row in rows_of(where)}) >= count

    while_running(process, has_enough, pause_s=0.5)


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
