"""`batchgen serve` as a real process."""

import os
import re
import subprocess
import sys

from tests.service.support import ADMIN_KEY, KEYS_TEXT
from tests.support.jobs import ROOT, started


def start_service(*arguments, **variables):
    """Returns the process and its port, once it is ready."""
    command = [sys.executable, "-m", "batchgen", "serve", *map(str, arguments), "--port", "0"]
    keys = {"BATCHGEN_API_KEYS": KEYS_TEXT, "BATCHGEN_ADMIN_KEY": ADMIN_KEY}
    environment = os.environ | keys | variables
    process = subprocess.Popen(
        command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True
    )
    started.append(process)
    found = re.search(r"Serving at http://127.0.0.1:(\d+)/v1", process.stdout.readline())
    assert found, f"exit code {process.wait()}"
    return process, int(found[1])
