"""A real Ray cluster on loopback, from `ray start`, with made-up GPUs."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.jobs import ROOT, free_port, start_cli, wait_for

# The setting that keeps Ray on loopback also makes its command line refuse a second node.
_RAY_ON_LOOPBACK = """
import types
from ray.scripts import scripts
settings = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = types.SimpleNamespace(**settings)
scripts.main()
"""


class Cluster:
    def __init__(self):
        self._folder = tempfile.mkdtemp(prefix="bgt", dir="/tmp")
        self._nodes = []
        programs = Path(sys.executable).parent
        self.environment = os.environ | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "PATH": f"{programs}:{os.environ['PATH']}",
            "RAY_worker_niceness": "0",
        }
        port, dashboard, self.metrics_port = free_port(), free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        self._start(
            "--head",
            f"--port={port}",
            f"--dashboard-port={dashboard}",
            f"--temp-dir={self._folder}",
            f"--ray-client-server-port={free_port()}",
            "--num-cpus=2",
        )

    def add_node(self, gpus, *, hiding=None):
        """With `hiding`, the node has its own empty folder there, as another machine would."""
        mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hiding)]
        self.metrics_port = free_port()
        options = (f"--address={self.address}", "--num-cpus=0", f"--num-gpus={gpus}")
        return self._start(*options, prefix=mount if hiding else [])

    def remove_node(self, node):
        with suppress(psutil.NoSuchProcess):
            for process in [
                psutil.Process(node.pid),
                *psutil.Process(node.pid).children(recursive=True),
            ]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        node.wait()
        self._nodes.remove(node)

    def shrink_to(self, nodes):
        for node in self._nodes[nodes:]:
            self.remove_node(node)
        wait_for(lambda: self.live_nodes() == nodes)

    def get(self, path):
        return json.loads(self._read(self.url + path))

    def metrics(self):
        """Of the newest node."""
        with suppress(OSError):
            return self._read(f"http://127.0.0.1:{self.metrics_port}/metrics")
        return ""

    def _read(self, url):
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as reply:
            return reply.read().decode()

    def live_nodes(self):
        with suppress(OSError):
            return sum(
                n["state"] == "ALIVE" for n in self.get("/api/v0/nodes")["data"]["result"]["result"]
            )
        return 0

    def load(self):
        """What the autoscaler sees."""
        return self.get("/api/cluster_status")["data"]["clusterStatus"]["loadMetricsReport"]

    def gpus_in_use(self):
        time.sleep(0.2)
        return self.load()["usage"]["GPU"][0]

    def submit(self, job, *options, command="submit"):
        """Starts the command, as a driver on this cluster."""
        return start_cli(
            command, job, "--address", self.address, *options, env=self.environment, cwd=ROOT
        )

    def close(self):
        for node in reversed(self._nodes):
            self.remove_node(node)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, *options, prefix=()):
        command = [
            *prefix,
            *(sys.executable, "-c", _RAY_ON_LOOPBACK, "start", "--block", "--disable-usage-stats"),
            "--object-store-memory=100000000",
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={free_port()}",
            f"--metrics-export-port={self.metrics_port}",
            *options,
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._nodes.append(node := subprocess.Popen(command, env=self.environment, **quiet))
        wait_for(lambda: time.sleep(0.2) or self.live_nodes() == len(self._nodes))
        return node
