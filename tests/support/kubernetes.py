"""A real Kubernetes API server on loopback. It has no nodes, so it stores pods and runs none."""

import json
import secrets
import subprocess
from contextlib import ExitStack

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.jobs import ROOT, free_port, wait_for

PROGRAMS = ROOT / ".tools/kubernetes/bin"


class ApiServer(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._processes = []
        self.port = free_port()
        self.token = secrets.token_hex(16)
        self.certificate = folder / "apiserver.crt"  # which the server makes for itself

    def start(self):
        self._start_server(self._start_etcd())
        wait_for(self._is_ready, pause_s=0.5)

    def kubectl(self, *arguments, text=None):
        command = [
            PROGRAMS / "kubectl",
            "--kubeconfig=/dev/null",
            f"--cache-dir={self._folder}/cache",
            f"--server=https://127.0.0.1:{self.port}",
            f"--certificate-authority={self.certificate}",
            f"--token={self.token}",
            *arguments,
        ]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    def apply(self, *objects, namespace="default"):
        """Returns the server's refusals and warnings, and so "" if it has none."""
        text = yaml.safe_dump_all(objects)
        result = self.kubectl("apply", "-n", namespace, "--validate=strict", "-f", "-", text=text)
        assert result.stderr or result.returncode == 0
        return result.stderr

    def get(self, name, namespace):
        result = self.kubectl("get", name, "-n", namespace, "-o", "json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def mark_running(self, pod, container, namespace):
        """Reports what a kubelet would."""
        containers = [{"name": container, "state": {"running": {}}}]
        status = {"phase": "Running", "podIP": "127.0.0.1", "containerStatuses": containers}
        options = ["-n", namespace, "--subresource=status", "-p", json.dumps({"status": status})]
        result = self.kubectl("patch", "pod", pod, *options)
        assert result.returncode == 0, result.stderr

    def add_restricted_namespace(self):
        """`enforce` judges only pods. `warn` judges the templates of workloads too."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        namespace = core_object("Namespace", name, labels)
        account = core_object("ServiceAccount", "default")  # in a cluster, a controller adds it
        assert self.apply(namespace, account, namespace=name) == ""
        return name

    def _start_etcd(self):
        url = f"http://127.0.0.1:{free_port()}"
        self._run(
            "etcd",
            f"--data-dir={self._folder}/etcd",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        )
        return url

    def _start_server(self, etcd_url):
        key = self._folder / "service-accounts.key"
        key.write_bytes(_new_private_key())
        tokens = self._folder / "tokens.csv"
        tokens.write_text(f"{self.token},tester,1,system:masters\n")
        self._run(
            "kube-apiserver",
            f"--etcd-servers={etcd_url}",
            f"--cert-dir={self._folder}",
            f"--secure-port={self.port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # any other refuses a loopback address
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--service-account-issuer=https://127.0.0.1:{self.port}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--token-auth-file={tokens}",
        )

    def _run(self, program, *options):
        with (self._folder / "log").open("a") as log:
            process = subprocess.Popen([PROGRAMS / program, *options], stdout=log, stderr=log)
        self.enter_context(process)
        self.callback(process.kill)
        self._processes.append(process)

    def _is_ready(self):
        for process in self._processes:
            assert process.poll() is None, (self._folder / "log").read_text()[-4000:]
        return self.kubectl("get", "--raw", "/readyz").returncode == 0


def core_object(kind, name, labels=None):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": labels or {}}}


def pod_object(name, spec, labels=None):
    return core_object("Pod", name, labels) | {"spec": spec}


def _new_private_key():
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
