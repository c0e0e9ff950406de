"""Sends everything that Ray and vLLM print to a file, and keeps the terminal for batchgen."""

import io
import os
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from batchgen.engines.models import cache_folder
from batchgen.secrets import redact

_KEEP_S = 14 * 24 * 3600


class _Redacting(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


def divert(name: str) -> tuple[TextIO, TextIO, Path]:
    """Returns the real standard output and standard error, and the log's path."""
    path = new_log(name)
    sys.stdout.flush()
    sys.stderr.flush()
    out, err = (os.fdopen(os.dup(number), "w", 1, "utf-8", "replace") for number in (1, 2))
    log = path.open("ab")
    for number in (1, 2):
        os.dup2(log.fileno(), number)
    sys.stdout = sys.stderr = _Redacting(log, "utf-8", "replace", line_buffering=True)
    return out, err, path


def new_log(name: str) -> Path:
    folder = Path(os.environ.get("BATCHGEN_LOG_DIR") or cache_folder() / "logs")
    prefix = f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:60]}-{time.strftime('%Y%m%d-%H%M%S')}-"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(".log", prefix, folder)
    except OSError:  # no home to write in
        descriptor, path = tempfile.mkstemp(".log", f"batchgen-{prefix}")
    os.close(descriptor)
    for old in (cache_folder() / "logs").glob("*.log"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > _KEEP_S:
                old.unlink()
    return Path(path)
