"""Engines that misbehave inside a real actor."""

import asyncio
import os
import threading

from batchgen.engines import Engine
from tests.support.server import answer, prompt_of


class Segfaulting(Engine):
    async def send(self, request):
        if prompt_of(request.body) == "KILL":
            os._exit(139)
        return answer(request.body)


class Unpicklable(Segfaulting):
    async def start(self):
        raise RuntimeError("the real cause", threading.Lock())


class Reporting(Engine):
    """Answers with the nodes of its placement group's bundles."""

    async def send(self, request):
        import ray

        table = ray.util.placement_group_table(ray.util.get_current_placement_group())
        await asyncio.sleep(0.01)
        return answer(request.body, " ".join(table["bundles_to_node_id"].values()))
