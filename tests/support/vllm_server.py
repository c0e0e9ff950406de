"""vLLM's own server. It forks its core, where the CPU build would import all of vLLM again."""

import multiprocessing

from vllm.entrypoints.launchers.api_server import entry
from vllm.v1.engine import utils

if __name__ == "__main__":
    utils.get_mp_context = lambda: multiprocessing.get_context("fork")
    entry.main()
