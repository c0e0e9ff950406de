"""One running engine for many jobs, and the example jobs pointed at a test's folder."""

import asyncio
import os
import shutil
import sys
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import yaml

import batchgen
from batchgen.engines import Engine, EngineConfig
from batchgen.engines.registry import build_engine
from batchgen.pool.need import engine_key
from tests.support.in_process import submit
from tests.support.jobs import ROOT, make_job, rows_of

# float32 gives the same answers whatever else is in the batch.
SMALL = {"dtype": "float32", "max_model_len": 256, "kv_cache_memory_bytes": 256 << 20}
# vLLM's CPU build then starts no worker beside its core, which would import all of vLLM again.
# With two threads, it would spin whenever another test has one of the cores.
LIGHT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}


def vllm_server(model, args):
    """Returns the `engine` section that starts vLLM's own server."""
    command = [sys.executable, "-P", str(ROOT / "tests/support/vllm_server.py"), "--model", model]
    command += ["--host", "127.0.0.1", "--port", "{port}", "--enforce-eager"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in args.items()]
    return {"type": "openai", "command": command}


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


@contextmanager
def latest_kept():
    """Yields a builder of engines that keeps the latest one running, as a pool would."""
    with ExitStack() as stack:
        kept = {}

        def build(config):
            if (key := engine_key(config.job)) not in kept:
                stack.close()
                kept.clear()
                kept[key] = stack.enter_context(running(config.job))
            return kept[key]

        yield build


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
