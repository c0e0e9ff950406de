"""Engines that cost nothing, to measure everything else."""

import asyncio
import itertools
import os
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np

from batchgen.engines import Engine

STAGGER_S = 4


def reply(text):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"prompt_tokens": 8, "completion_tokens": 8}}


class Instant(Engine):
    async def send(self, request):
        return reply(request.body["messages"][0]["content"])


class Caching(Engine):
    """Keeps the latest few documents. A prompt is one token, which is cached if its document is."""

    async def start(self):
        self._held = OrderedDict()

    async def send(self, request):
        document = request.body["messages"][0]["content"][:40].partition("\n")[0]
        cached = self._held.pop(document, 0)
        self._held[document] = 1
        if len(self._held) > self.config.engine.args["documents"]:
            self._held.popitem(last=False)
        usage = {"prompt_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached}}
        return reply("done") | {"usage": usage}


class Counting(Engine):
    """Answers with the number of requests that it has had."""

    async def start(self):
        self._numbers = itertools.count(1)

    async def send(self, request):
        return reply(str(next(self._numbers)))


class Wordy(Engine):
    """Gives 20 KB of text or 4,096 numbers, which hardly compress."""

    async def start(self):
        self._dice = np.random.default_rng(0)

    async def send(self, request):
        if request.kind == "embedding":
            return {"data": [{"embedding": self._dice.random(4096, np.float32)}]}
        return reply(self._dice.bytes(10_000).hex())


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
