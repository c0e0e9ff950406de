"""Writing jobs, running the real command, and reading what comes out."""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

import batchgen

ROOT = Path(__file__).parents[2]
# A replica that reserves anything runs on Ray, however small its job.
ON_RAY = {"resources": {"CPU": 0.01}}
started = []  # so that a test which fails leaves no run behind


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def prompts(count, tag="p"):
    return [{"id": f"{tag}{n}", "prompt": f"{tag}{n}"} for n in range(count)]


def job_file(folder, records=None, **sections):
    """A job that reads `folder/in` and writes `folder/out`, unless `sections` say otherwise."""
    if records is not None:
        write_jsonl(folder / "in" / "a.jsonl", records)
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump({"input": "in", "model": "m", "output": "out"} | sections))
    return path


def make_job(folder, records=None, **sections):
    return batchgen.load_job(job_file(folder, records, **sections))


def rows_of(where):
    """In input order."""
    rows = batchgen.read_results(where).to_table().to_pylist()
    return sorted(rows, key=lambda row: (row["source"], row["row"]))


def assert_each_once(where, records):
    found = sorted((row["id"], row["status"], row["text"]) for row in rows_of(where))
    assert found == sorted((r["id"], "ok", f"re: {r['prompt']}") for r in records)


def on_small_disk(folder, size):
    """Returns a prefix under which a command finds a disk of that size at `folder`."""
    folder.mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    return ["unshare", "-rm", "sh", "-c", script, str(folder)]


def start_cli(*arguments, prefix=(), **options):
    command = [*prefix, sys.executable, "-m", "batchgen", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started.append(subprocess.Popen(command, **pipes | options))
    return started[-1]


def finish(process, code=0, timeout=900):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == code, f"exit code {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, code, out, err)


def cli(*arguments, code=0, **options):
    return finish(start_cli(*arguments, **options), code)


def wait_for(condition, timeout=400, pause_s=0.05):
    """The timeout only ends a hang: on two busy cores, a job can take minutes to start."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause_s)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def family_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    wait_for(lambda: not any(map(is_alive, processes)), 120)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
