"""One running engine for many jobs, and the example jobs pointed at a test's folder."""

import asyncio
import os
import shutil
import threading
from contextlib import contextmanager
from unittest import mock

import yaml

import batchgen
from batchgen.engines import Engine, EngineConfig
from batchgen.engines.registry import build_engine
from tests.support.in_process import submit
from tests.support.jobs import ROOT, make_job, rows_of
from tests.support.vllm_forks import LIGHT, start_fork_server

# float32 gives the same answers whatever else is in the batch.
SMALL = {"dtype": "float32", "max_model_len": 256, "kv_cache_memory_bytes": 256 << 20}


class Shared(Engine):
    """Stands for an engine that runs on another thread's loop and outlives the job."""

    def __init__(self, engine, loop):
        super().__init__(engine.config)
        self.engine, self._loop = engine, loop

    async def send(self, request):
        sending = asyncio.run_coroutine_threadsafe(self.engine.send(request), self._loop)
        return await asyncio.wrap_future(sending)

    def capacity(self):
        return self.engine.capacity()

    def progress(self):
        return self.engine.progress()

    def call(self, coroutine):
        """Runs it on the engine's own loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def run(self, job):
        submit(job, lambda config: self)
        return rows_of(job)

    def answer(self, folder, records, **request):
        model = self.config.model.model_dump()
        return self.run(make_job(folder, records, model=model, request=request))


@contextmanager
def running(job):
    if job.engine.type == "vllm":
        start_fork_server()
    engine, loop = build_engine(EngineConfig(job)), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        # vLLM sets variables too, which later tests must not see.
        with mock.patch.dict(os.environ, LIGHT):
            asyncio.run_coroutine_threadsafe(engine.start(), loop).result()
        yield Shared(engine, loop)
    finally:
        asyncio.run_coroutine_threadsafe(engine.stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def example(name, folder, **sections):
    """`jobs/<name>.yaml`, writing under `folder`, with `sections` in place of its own."""
    (folder / "data").symlink_to(ROOT / "jobs" / "data")
    job = yaml.safe_load((ROOT / "jobs" / f"{name}.yaml").read_text())
    if program := job.get("request", {}).get("program"):
        shutil.copy(ROOT / "jobs" / f"{program.partition(':')[0]}.py", folder)
    assert job["output"] == f"../out/{name}"
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(job | {"output": "out"} | sections, sort_keys=False))
    return batchgen.load_job(path)
