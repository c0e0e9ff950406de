"""Lets another process import this batchgen, wherever it was imported from."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def python_path() -> str:
    """Returns a PYTHONPATH under which another process finds what this one does."""
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    home = [] if "-packages" in str(PACKAGE) else [str(PACKAGE.parent)]
    return os.pathsep.join(dict.fromkeys([*map(os.path.abspath, given), *home]))
