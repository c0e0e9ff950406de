"""Engines that misbehave inside a real actor."""

import asyncio
import itertools
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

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


class Unreliable(Engine):
    """Each start takes the next of `args.starts`: fail, hang, block or work. The last repeats."""

    async def start(self):
        args = self.config.engine.args
        for number in itertools.count():
            with suppress(FileExistsError):
                Path(args["folder"], f"start-{number}").touch(exist_ok=False)
                break
        what = args["starts"][min(number, len(args["starts"]) - 1)]
        if what == "fail":
            raise RuntimeError("CUDA error: uncorrectable ECC error")
        if what == "hang":
            await asyncio.sleep(3600)
        if what == "block":
            time.sleep(3600)

    async def send(self, request):
        await asyncio.sleep(self.config.engine.args.get("delay", 0))
        return answer(request.body)


class SlowAtFirst(Unreliable):
    """Hurries once `args.folder` has a file `hurry`."""

    async def send(self, request):
        if not Path(self.config.engine.args["folder"], "hurry").exists():
            await asyncio.sleep(0.5)
        return answer(request.body)


class Placed(SlowAtFirst):
    """Answers with its Slurm node, its GPUs, and how often its job has been requeued."""

    async def start(self):
        pass

    async def send(self, request):
        await super().send(request)
        names = ("SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "SLURM_RESTART_COUNT")
        return answer(request.body, " ".join(os.environ.get(name, "0") for name in names))


class Repeating(Engine):
    async def send(self, request):
        return answer(request.body, prompt_of(request.body))
