"""Has vLLM's cores, workers and servers forked from one process, which has imported vLLM."""

import asyncio
import importlib
import operator
import os
import urllib.request
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, get_context
from unittest import mock

from batchgen.processes import end_processes, guard_group, members_of
from tests.support.jobs import ROOT, free_port, wait_for

# vLLM's CPU build then starts no worker beside its core, which would import all of vLLM again.
# With two threads, it would spin whenever another test has one of the cores.
LIGHT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}


def start_fork_server():
    """Starts it before batchgen would, with more imported. It lasts as long as this process."""
    with mock.patch.dict(os.environ, LIGHT, PYTHONPATH=str(ROOT)):
        forkserver.set_forkserver_preload(["tests.support.vllm_server"])
        forkserver.ensure_running()
        # It spares the import, and every later test, the collector's sweeps over vLLM's objects.
        importlib.import_module("batchgen.engines.vllm.preload")
        skip_needless_work()


def skip_needless_work():
    # Where its cache lacks a model's class, vLLM would start a Python to look at it.
    registry = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = operator.call
    # It would process the largest image that the model takes, to make the first request quicker.
    renderer = importlib.import_module("vllm.renderers.base").BaseRenderer
    renderer.warmup_mm = lambda self: None


def server_arguments(model, args, port):
    words = ["--model", model, "--host", "127.0.0.1", "--port", str(port), "--enforce-eager"]
    return words + [f"--{name.replace('_', '-')}={value}" for name, value in args.items()]


@contextmanager
def forked_server(model, args):
    """Runs vLLM's own server, and yields its `base_url`."""

    def is_ready():
        assert process.is_alive(), f"vLLM's server exited with code {process.exitcode}"
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True
        return False

    start_fork_server()
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = server_arguments(model, args, port)
    process = get_context("forkserver").Process(target=_serve, args=[arguments])
    process.start()
    guard = guard_group(process.pid)
    try:
        wait_for(is_ready)
        yield f"{url}/v1"
    finally:
        os.close(guard)
        asyncio.run(end_processes(members_of(process.pid)))
        process.join()


def _serve(arguments):
    os.setsid()
    importlib.import_module("tests.support.vllm_server").serve(arguments)
