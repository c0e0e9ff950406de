"""vLLM's own server, made to fork what it starts. Run it, or import it into a fork server.

The CPU build would spawn its core and its workers, and each would import all of vLLM again.
"""

import importlib
import multiprocessing
import os
import sys
from functools import partial

from tests.support import vllm_forks

os.environ["TORCH_COMPILE_DISABLE"] = "1"  # else the first sampled request compiles C++
importlib.import_module("batchgen.engines.vllm.preload")
importlib.import_module("vllm.v1.worker.cpu_worker")
entry = importlib.import_module("vllm.entrypoints.launchers.api_server.entry")

vllm_forks.skip_needless_work()
for name in ("vllm.v1.engine.utils", "vllm.v1.executor.multiproc_executor"):
    importlib.import_module(name).get_mp_context = partial(multiprocessing.get_context, "fork")


def serve(arguments):
    sys.argv[1:] = arguments
    entry.main()


if __name__ == "__main__":
    serve(sys.argv[1:])
