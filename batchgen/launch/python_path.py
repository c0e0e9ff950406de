"""Lets another process import this batchgen, wherever it was imported from."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def python_path() -> str:
    """Returns a PYTHONPATH under which another process finds what this one does."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [os.path.abspath(entry) for entry in entries if entry]
    if not is_installed(PACKAGE):
        paths.append(str(PACKAGE.parent))
    return os.pathsep.join(dict.fromkeys(paths))


def is_installed(module: Path) -> bool:
    """Tells whether it is under site-packages or dist-packages."""
    return "-packages" in str(module)
