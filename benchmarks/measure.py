"""Runs a whole process, and notes its time and its memory."""

import json
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

import psutil

from tests.support.jobs import ROOT

_TITLES = {
    "scheduler": "ray::Dispatcher",
    "reader": "MapBatches(prepare_step)",
    "replica": "MapBatches(ReplicaActor)",
    "program": "batchgen.programs.process",
}


@dataclass
class Run:
    began: float
    seconds: float = 0
    output: str = ""
    log: list = field(default_factory=list)  # (time, line)
    peaks: Counter = field(default_factory=Counter)  # bytes, by the kind of process

    @property
    def summary(self):
        return json.loads(self.output)

    def time_of(self, timing):
        return datetime.fromisoformat(self.summary["timings"][timing]).timestamp()


def python(*arguments, watch_memory=False):
    run = Run(time.time())
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT
    )

    def follow(stream, lines):
        lines.extend((time.time(), line) for line in stream)

    printed = []
    streams = ((process.stdout, printed), (process.stderr, run.log))
    readers = [threading.Thread(target=follow, args=pair, daemon=True) for pair in streams]
    for reader in readers:
        reader.start()
    while watch_memory and process.poll() is None:
        _note_peaks(process.pid, run)
        time.sleep(0.5)
    code = process.wait()
    run.seconds = time.time() - run.began
    for reader in readers:
        reader.join(2)
    run.output, run.log = "".join(line for _, line in printed), sorted(run.log + printed)
    if code:
        sys.exit(f"{' '.join(command)} failed:\n" + "".join(line for _, line in run.log[-40:]))
    return run


def submit(job, **options):
    return python("-m", "batchgen", "submit", job, "--json", **options)


def vllm_flags(settings):
    def value(setting):
        return json.dumps(setting) if isinstance(setting, dict) else setting

    return [
        f"--{key.replace('_', '-')}" + ("" if setting is True else f"={value(setting)}")
        for key, setting in settings.items()
    ]


def _note_peaks(pid, run):
    def size(process, name):
        with open(f"/proc/{process.pid}/status") as status:
            return sum(int(line.split()[1]) << 10 for line in status if line.startswith(name))

    with suppress(psutil.Error):
        driver = psutil.Process(pid)
        for process in [driver, *driver.children(recursive=True)]:
            with suppress(psutil.Error, OSError):
                title = " ".join(process.cmdline())
                kinds = [kind for kind, mark in _TITLES.items() if mark in title]
                kinds += ["any", "driver"] if process is driver else ["any"]
                run.peaks |= dict.fromkeys(kinds, size(process, "VmHWM"))
                # The object store is shared memory, of which a process counts what it has touched.
                run.peaks |= {"object store": size(process, "RssShmem")}
