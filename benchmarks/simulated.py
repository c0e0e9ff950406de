"""Engines that cost nothing, to measure everything else."""

import asyncio
import itertools
import os
import time
from pathlib import Path

from batchgen.engines import Engine

STAGGER_S = 4


def reply(text):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"prompt_tokens": 8, "completion_tokens": 8}}


class Instant(Engine):
    async def send(self, request):
        return reply(request.body["messages"][0]["content"])


class Sleeping(Engine):
    """A prompt ends in its own latency. Each replica starts later than the one before."""

    async def start(self):
        for number in itertools.count():
            note = Path(self.config.engine.args["starts"], str(number))
            try:
                os.close(os.open(note, os.O_CREAT | os.O_EXCL))
            except FileExistsError:
                continue
            self._slowness = 10 if number == self.config.engine.args.get("slow") else 1
            await asyncio.sleep(number * STAGGER_S)
            note.write_text(str(time.time()))
            return

    async def send(self, request):
        _, _, latency = request.body["messages"][0]["content"].partition(" takes ")
        await asyncio.sleep(float(latency or 0) * self._slowness)
        return reply("done")
