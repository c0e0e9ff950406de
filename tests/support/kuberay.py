"""Stands in for KubeRay's operator: runs a RayJob's containers as processes on loopback.

Their commands and variables follow the source of KubeRay 1.7. Ray's head, its workers, its
autoscaler and the API server that the autoscaler talks to are real.
"""

import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.cluster import RAY_ON_LOOPBACK, THRIFTY
from tests.support.jobs import ROOT, free_port, is_listening, wait_for
from tests.support.kubernetes import pod_object
from tests.support.manifests import image_environment, image_home_files, pods_created_for

_NAME = "cluster"
# It lets the API server store a RayCluster, and checks nothing.
_RAY_CLUSTER_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "rayclusters.ray.io"},
    "spec": {
        "group": "ray.io",
        "scope": "Namespaced",
        "names": {"kind": "RayCluster", "plural": "rayclusters"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}
# A pod has its token under /var/run, and no setting names another place.
_AUTOSCALER = """
import os
from ray.autoscaler._private.kuberay import node_provider
from ray.scripts import scripts
node_provider.IN_CLUSTER_TOKEN_PATH = os.environ["TOKEN_PATH"]
scripts.main()
"""
# The containers get these from `go_offline`, and nothing else of the test's environment.
_OFFLINE = (
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
    "RAY_USAGE_STATS_REPORT_URL",
    "HF_HUB_OFFLINE",
    "AWS_EC2_METADATA_DISABLED",
    "NO_GCE_CHECK",
    "GCE_METADATA_HOST",
    "GCE_METADATA_IP",
)


class KubeRay(ExitStack):
    def __init__(self, api, namespace, objects):
        super().__init__()
        self._api = api
        self._namespace = namespace
        self._spec = objects["RayJob"]["spec"]["rayClusterSpec"]
        self._head, self._worker, self._submitter = pods_created_for(objects)
        self._token = secrets.token_hex(16)
        self._port = free_port()
        self._dashboard_port = free_port()
        self._processes = []
        # The paths of Ray's sockets must be short.
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.callback(self._print_logs)

    def start_head(self):
        """Returns once the head is ready, and its autoscaler is running."""
        self._store_cluster()
        params = {
            "head": "true",
            "no-monitor": "true",
            "port": self._port,
            "dashboard-port": self._dashboard_port,
            "dashboard-host": "127.0.0.1",  # where KubeRay has 0.0.0.0
            "temp-dir": self._folder / "ray",
        }
        group = self._spec["headGroupSpec"]
        self._start_node("head", "headgroup", self._head, params | group["rayStartParams"])
        self._wait_for(lambda: _passes_probe(self._dashboard_port, "api/gcs_healthz"))
        self._start_autoscaler()

    def start_worker(self):
        (group,) = self._spec["workerGroupSpecs"]
        params = {"address": f"127.0.0.1:{self._port}"} | group["rayStartParams"]
        self._start_node("worker", group["groupName"], self._worker, params)

    def submit(self, entrypoint):
        """Starts what the submitter's pod runs. The process ends when the job does."""
        url = f"http://127.0.0.1:{self._dashboard_port}"
        script = f"ray job submit --address {url} -- {entrypoint}"
        return self._run(self._submitter["containers"][0], ["bash", "-ce", script], {})

    def workers_asked_for(self):
        cluster = self._api.get(f"raycluster/{_NAME}", self._namespace)
        return cluster["spec"]["workerGroupSpecs"][0]["replicas"]

    def _print_logs(self):
        """pytest shows them if the test fails."""
        for path in sorted(self._folder.glob("*.log")):
            print(f"{path.stem}:\n{path.read_text()[-4000:]}")

    def _store_cluster(self):
        assert self._api.apply(_RAY_CLUSTER_CRD) == ""
        wait_for(lambda: self._api.kubectl("get", "rayclusters").returncode == 0)
        cluster = {
            "apiVersion": "ray.io/v1",
            "kind": "RayCluster",
            "metadata": {"name": _NAME},
            "spec": self._spec,
        }
        assert self._api.apply(cluster, namespace=self._namespace) == ""

    def _start_node(self, node_type, group_name, pod, given_params):
        labels = {
            "ray.io/cluster": _NAME,
            "ray.io/node-type": node_type,
            "ray.io/group": group_name,
        }
        assert self._api.apply(pod_object(node_type, pod, labels), namespace=self._namespace) == ""
        self._api.mark_running(node_type, pod["containers"][0]["name"], self._namespace)

        container = pod["containers"][0]
        limits = container["resources"]["limits"]
        agent_port = free_port()
        params = {
            "block": "true",
            "num-cpus": limits["cpu"],
            "num-gpus": limits.get("nvidia.com/gpu", 0),
            "memory": int(limits["memory"].removesuffix("Gi")) << 30,
            # The nodes share this machine's ports and memory.
            "dashboard-agent-listen-port": agent_port,
            "metrics-export-port": free_port(),
            "min-worker-port": 0,
            "max-worker-port": 0,
            "object-store-memory": 100_000_000,
        }
        variables = {
            "RAY_ADDRESS": f"127.0.0.1:{self._port}",
            "RAY_CLUSTER_NAME": _NAME,
            "RAY_CLUSTER_NAMESPACE": self._namespace,
            "RAY_CLOUD_INSTANCE_ID": node_type,
            "RAY_NODE_TYPE_NAME": group_name,
        }
        command = [sys.executable, "-c", RAY_ON_LOOPBACK, "start", *_flags(params | given_params)]
        self._processes.append(self._run(container, command, variables))
        # KubeRay 1.5 probes the first, and later ones the second.
        for path in ("api/local_raylet_healthz", "api/healthz"):
            self._wait_for(lambda path=path: _passes_probe(agent_port, path))

    def _start_autoscaler(self):
        (self._folder / "token").write_text(self._api.token)
        metrics_port = free_port()
        variables = {
            "RAY_HEAD_POD_NAME": "head",
            "KUBERAY_CRD_VER": "v1",
            "TOKEN_PATH": str(self._folder / "token"),
            "RAY_KUBERAY_CA_CERT_PATH": str(self._api.certificate),
            "AUTOSCALER_METRIC_PORT": str(metrics_port),
        }
        command = [
            *(sys.executable, "-c", _AUTOSCALER, "kuberay-autoscaler"),
            f"--cluster-name={_NAME}",
            f"--cluster-namespace={self._namespace}",
            f"--gcs-address=127.0.0.1:{self._port}",
        ]
        self._processes.append(self._run(self._head["containers"][1], command, variables))
        self._wait_for(lambda: is_listening(metrics_port))

    def _run(self, container, command, variables):
        home = self._new_home(container["name"])
        environment = {
            **THRIFTY,
            **{name: os.environ[name] for name in _OFFLINE},
            **image_environment(),
            **{entry["name"]: entry.get("value", "secret") for entry in container.get("env", [])},
            **variables,
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "PYTHONPATH": str(ROOT),  # for the test's engine
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT_HTTPS": str(self._api.port),
        }
        if self._spec.get("authOptions") == {"mode": "token"}:
            environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._token}
        assert environment.get("RAY_USAGE_STATS_ENABLED") == "0", "Ray would report its usage."
        with (self._folder / f"{container['name']}.log").open("w") as log:
            # Linux shares the cores out by session, and a node must be up within 15 s.
            process = subprocess.Popen(
                command, env=environment, cwd=home, stdout=log, stderr=log, start_new_session=True
            )
        self.callback(_kill_family, process)
        return process

    def _new_home(self, name):
        """It has only what the Dockerfile puts there."""
        files = image_home_files()
        assert "ray_bootstrap_config.yaml" in files, "Ray would call the cloud metadata addresses."
        home = self._folder / name
        home.mkdir()
        for file_name, text in files.items():
            (home / file_name).write_text(text)
        return home

    def _wait_for(self, condition):
        def is_met():
            assert all(process.poll() is None for process in self._processes)
            return condition()

        wait_for(is_met, pause_s=0.5)


def _flags(params):
    """KubeRay writes them into a line for bash, which removes one level of quotes."""
    words = [
        f"--{name}" if value == "true" else f"--{name}={value}" for name, value in params.items()
    ]
    return shlex.split(" ".join(words))


def _passes_probe(port, path):
    """A probe carries no token."""
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", timeout=10):
        return True
    return False


def _kill_family(process):
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
