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
_MAX_NAME_CHARS = 60
_STDOUT = 1
_STDERR = 2


class _Redacting(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


def divert(name: str) -> tuple[TextIO, TextIO, Path]:
    """Returns the real standard output and standard error, and the log's path."""
    path = new_log(name)
    sys.stdout.flush()
    sys.stderr.flush()
    out = _duplicate(_STDOUT)
    err = _duplicate(_STDERR)
    log = path.open("ab")
    os.dup2(log.fileno(), _STDOUT)
    os.dup2(log.fileno(), _STDERR)
    sys.stdout = sys.stderr = _Redacting(log, "utf-8", "replace", line_buffering=True)
    return out, err, path


def _duplicate(descriptor: int) -> TextIO:
    """Returns a line-buffered stream that writes where the descriptor does now."""
    return os.fdopen(os.dup(descriptor), "w", buffering=1, encoding="utf-8", errors="replace")


def new_log(name: str) -> Path:
    """Creates an empty log, and removes the old ones in the default folder."""
    folder = Path(os.environ.get("BATCHGEN_LOG_DIR") or cache_folder() / "logs")
    safe_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_NAME_CHARS]
    prefix = f"{safe_name}-{time.strftime('%Y%m%d-%H%M%S')}-"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(suffix=".log", prefix=prefix, dir=folder)
    except OSError:  # no home to write in
        descriptor, path = tempfile.mkstemp(suffix=".log", prefix=f"batchgen-{prefix}")
    os.close(descriptor)
    _remove_old_logs()
    return Path(path)


def _remove_old_logs() -> None:
    for log in (cache_folder() / "logs").glob("*.log"):
        with suppress(OSError):
            if time.time() - log.stat().st_mtime > _KEEP_S:
                log.unlink()
