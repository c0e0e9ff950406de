"""python -m tests.support.wheel_check UV PYTHON [SOURCE]

Installs a built wheel, or SOURCE (such as a git URL), outside the checkout, and runs a job with it.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import ROOT, assert_each_once, job_file, prompts
from tests.support.offline import go_offline
from tests.support.server import Server


def check(folder, uv, python, source=None):
    def run(*command, cwd=ROOT):
        subprocess.run(command, check=True, cwd=cwd)

    if source is None:
        run(uv, "build", "-q", "--wheel", "--python", python, "-o", folder)
        (source,) = folder.glob("*.whl")
    run(uv, "venv", "-q", "--python", python, folder / "venv")
    pins = ROOT / "requirements/constraints.txt"
    run(uv, "pip", "install", "-q", "--python", folder / "venv", "-c", pins, source)
    go_offline()
    job = job_file(folder, prompts(20), engine={"type": "openai", "base_url": Server().url})
    for command in ("submit", "report"):
        run(folder / "venv/bin/batchgen", command, job, cwd=folder)
    assert_each_once(job, prompts(20))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch), *sys.argv[1:])
