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
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.jobs import ROOT, free_port, started, wait_for

# No option keeps a head from starting Ray Client's server, which no test uses.
RAY_ON_LOOPBACK = """
from ray.scripts import scripts
from batchgen.pool.private_ray_patches import allow_nodes_on_loopback
allow_nodes_on_loopback()
scripts.get_ray_client_dependency_error = lambda: ImportError()
scripts.main()
"""
# Ray's defaults spend CPU on workers that no test uses, and on reports that none reads.
THRIFTY = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "250",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "5",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "60",
}
_POLL_S = 0.5


@dataclass(frozen=True)
class Node:
    process: subprocess.Popen
    metrics_port: int
    cache: Path  # its own XDG_CACHE_HOME, as another machine would have

    @property
    def pid(self):
        return self.process.pid


class Cluster:
    def __init__(self, worker_types=None):
        """The head starts as in a pod: with an empty home folder, and KubeRay's two variables.

        With `worker_types`, Ray's autoscaler adds nodes of them.
        """
        self._folder = tempfile.mkdtemp(prefix="bgt", dir="/tmp")
        self._nodes = []
        self.home = Path(self._folder, "home")
        self.home.mkdir()
        # Without this file, Ray would ask the cloud metadata addresses for its provider.
        shutil.copy(Path.home() / "ray_bootstrap_config.yaml", self.home)
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")
        }
        programs = Path(sys.executable).parent
        self.environment = {
            **inherited,
            **THRIFTY,
            "HOME": str(self.home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "PATH": f"{programs}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),  # for the test doubles
            "RAY_worker_niceness": "0",
            "RAY_health_check_period_ms": "1000",  # a lost node is missed in 5 s, not 15
            "VLLM_CACHE_ROOT": f"{os.environ['XDG_CACHE_HOME']}/vllm",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # vLLM's core then starts no worker beside it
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
            "--num-cpus=2",
        )

    @property
    def workers(self):
        """The nodes that were added, oldest first."""
        return self._nodes[1:]

    def add_node(self, gpus, *, hiding=None):
        """With `hiding`, the node has its own empty folder there, as another machine would."""
        mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hiding)]
        options = [f"--address={self.address}", "--num-cpus=0", f"--num-gpus={gpus}"]
        options.append("--include-log-monitor=false")  # the head's reads the logs of all nodes
        return self._start(*options, prefix=mount if hiding else [])

    def remove_node(self, node):
        """Kills it, as when its machine is lost."""
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(node.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        node.process.wait()
        self._nodes.remove(node)

    def retire_node(self, node):
        """Has it say that it is going, so that Ray knows at once."""
        with suppress(psutil.Error):
            for child in psutil.Process(node.pid).children():
                if child.name() == "raylet":
                    child.terminate()
        try:
            self.wait_for_nodes(len(self._nodes) - 1)
        finally:
            self.remove_node(node)

    def wait_for_nodes(self, count):
        wait_for(lambda: time.sleep(_POLL_S) or self.live_nodes() == count)

    def get(self, path):
        return json.loads(self._read(self.url + path))

    def metrics(self, node):
        time.sleep(_POLL_S)
        with suppress(OSError):
            return self._read(f"http://127.0.0.1:{node.metrics_port}/metrics")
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

    def head_processes(self, name):
        family = psutil.Process(self._nodes[0].pid).children(recursive=True)
        return [process for process in family if process.name() == name]

    def raylets(self):
        """Those that the autoscaler has started."""
        return [p for p in self.head_processes("raylet") if p.ppid() != self._nodes[0].pid]

    def load(self):
        """What the autoscaler sees."""
        return self.get("/api/cluster_status")["data"]["clusterStatus"]["loadMetricsReport"]

    def gpus_in_use(self):
        time.sleep(_POLL_S)
        return self.load()["usage"]["GPU"][0]

    def submit(self, job, *options, program=("-m", "batchgen")):
        """Starts the command, as a driver on this cluster."""
        command = [sys.executable, *program, "submit", job, "--address", self.address, *options]
        return self.run(*command)

    def run(self, *command):
        """Starts any program with this cluster's token."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, env=self.environment, cwd=ROOT, **pipes)
        started.append(process)
        return process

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

    def _start(self, *options, prefix=()):
        """Another process can take a port before Ray binds it, so a node gets three tries."""
        log = Path(self._folder, "start.log")
        for _ in range(3):
            with log.open("a") as output:
                node = self._spawn(options, prefix, output)
            self._nodes.append(node)
            deadline = time.monotonic() + 120
            while node.process.poll() is None and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                if self.live_nodes() == len(self._nodes):
                    return node
            self.remove_node(node)
        raise AssertionError(f"A node did not join:\n{log.read_text()[-4000:]}")

    def _spawn(self, options, prefix, output):
        metrics_port = free_port()
        cache = Path(tempfile.mkdtemp(prefix="cache", dir=self._folder))
        command = [
            *prefix,
            *(sys.executable, "-c", RAY_ON_LOOPBACK, "start", "--block", "--disable-usage-stats"),
            "--object-store-memory=100000000",
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={free_port()}",
            f"--metrics-export-port={metrics_port}",
            *options,
        ]
        environment = self.environment | {"XDG_CACHE_HOME": str(cache)}
        # Linux shares the cores out by session, and a node must be up within 15 s.
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        return Node(process, metrics_port, cache)
