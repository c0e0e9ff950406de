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
    def __init__(self, worker_types=None):
        """With `worker_types`, Ray's autoscaler adds nodes of them."""
        self._folder = tempfile.mkdtemp(prefix="bgt", dir="/tmp")
        self._nodes = []
        programs = Path(sys.executable).parent
        self.environment = os.environ | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "PATH": f"{programs}:{os.environ['PATH']}",
            "RAY_worker_niceness": "0",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # as in `shared_engine.LIGHT`
            "OMP_WAIT_POLICY": "PASSIVE",
        }
        port, dashboard = free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        scaling = self._autoscaling(worker_types) if worker_types else []
        self._start(
            *scaling,
            "--head",
            f"--port={port}",
            f"--dashboard-port={dashboard}",
            f"--temp-dir={self._folder}",
            f"--ray-client-server-port={free_port()}",
            "--num-cpus=2",
        )

    def add_node(self, gpus, *, hiding=None, expecting=None):
        """With `hiding`, the node has its own empty folder there, as another machine would."""
        mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hiding)]
        options = (f"--address={self.address}", "--num-cpus=0", f"--num-gpus={gpus}")
        return self._start(*options, prefix=mount if hiding else [], expecting=expecting)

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
        leaving = self._nodes[nodes:]
        for node in leaving:  # Ray takes ten seconds to miss a node that does not say it is going
            with suppress(psutil.Error):
                for child in psutil.Process(node.pid).children():
                    if child.name() == "raylet":
                        child.terminate()
        try:
            wait_for(lambda: self.live_nodes() == nodes)
        finally:
            for node in leaving:
                self.remove_node(node)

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

    def nodes(self):
        with suppress(OSError):
            known = self.get("/api/v0/nodes?detail=1")["data"]["result"]["result"]
            return [node for node in known if node["state"] == "ALIVE"]
        return []

    def live_nodes(self):
        return len(self.nodes())

    def drain(self, gpus):
        """Gives the node with that many GPUs a spot warning."""
        (node,) = [one for one in self.nodes() if one["resources_total"].get("GPU") == gpus]
        options = ["--address", self.address, "--node-id", node["node_id"]]
        options += ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "spot"]
        options += ["--deadline-remaining-seconds", "120"]
        subprocess.run(["ray", "drain-node", *options], env=self.environment, check=True)

    def raylets(self):
        """Those that the autoscaler has started."""
        family = psutil.Process(self._nodes[0].pid).children(recursive=True)
        return [p for p in family if p.name() == "raylet" and p.ppid() != self._nodes[0].pid]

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

    def _autoscaling(self, worker_types):
        """Sets up what `ray.cluster_utils.AutoscalingCluster` does.

        That class cannot be used itself: it ends every Ray on the machine, and it reads a file
        that Ray's wheel lacks.
        """
        head = "f" * 51 + "0" * 5
        nodes = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
        provider = {"type": "external", "module": nodes, "gcs_address": self.address}
        provider |= dict.fromkeys(
            (
                "launch_multiple",
                "use_node_id_as_ip",
                "disable_node_updaters",
                "disable_launch_config_check",
            ),
            True,
        )
        own = {"resources": {"CPU": 2}, "node_config": {}, "max_workers": 0}
        config = {
            "cluster_name": "test",
            "max_workers": 8,
            "provider": provider,
            "available_node_types": worker_types | {"ray.head.default": own},
            "head_node_type": "ray.head.default",
            "idle_timeout_minutes": 0.1,
            "auth": {},
            "file_mounts": {},
        }
        steps = (
            "initialization",
            "setup",
            "head_setup",
            "worker_setup",
            "head_start_ray",
            "worker_start_ray",
        )
        config |= {f"{step}_commands": [] for step in steps} | {"cluster_synced_files": []}
        Path(self._folder, "scaling.yaml").write_text(json.dumps(config))
        self.environment |= {
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": head,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head,
        }
        return [f"--autoscaling-config={self._folder}/scaling.yaml"]

    def _start(self, *options, prefix=(), expecting=None):
        """Another process can take a port before Ray binds it, so a node gets three tries."""
        log = Path(self._folder, "start.log")
        for _ in range(3):
            with log.open("a") as output:
                self._nodes.append(node := self._spawn(options, prefix, output))
            deadline = time.monotonic() + 120
            while node.poll() is None and time.monotonic() < deadline:
                time.sleep(0.2)
                if self.live_nodes() == (expecting or len(self._nodes)):
                    return node
            self.remove_node(node)
        raise AssertionError(f"A node did not join:\n{log.read_text()[-4000:]}")

    def _spawn(self, options, prefix, output):
        self.metrics_port = free_port()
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
        return subprocess.Popen(command, env=self.environment, stdout=output, stderr=output)
