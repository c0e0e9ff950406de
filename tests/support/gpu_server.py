"""A server for `engine.command` that answers with the GPUs that it was given.

Run it with a port and a folder. It is slow until the folder has a file `hurry`, and it holds the
prompt `p0` until there is a file `finish`.
"""

import asyncio
import os
import sys
import threading
from pathlib import Path

from tests.support.server import Server, answer, prompt_of


async def reply(body, tries):
    folder = Path(sys.argv[2])
    if not (folder / "hurry").exists():
        await asyncio.sleep(1)
    while prompt_of(body) == "p0" and not (folder / "finish").exists():
        await asyncio.sleep(0.1)
    return answer(body, os.environ["CUDA_VISIBLE_DEVICES"])


if __name__ == "__main__":
    server = Server(int(sys.argv[1]))
    server.script = reply
    threading.Event().wait()
