"""Starts a Ray for this process alone, which ends with it. On one machine it stays on loopback."""

import ipaddress
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from batchgen import processes, signals
from batchgen.launch.slurm.allocation import Share, share_of_machine
from batchgen.pool.private_ray_patches import without_cluster_services
from batchgen.storage.space import no_space

# Ray reads these when it is imported.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # the engine is the work, and should not yield to the driver
}
_ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address, on Linux too
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_ON_NETWORK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
OBJECT_STORE_BYTES = 200 << 20
_MIN_FREE_BYTES = 4 << 20
# A socket's whole path must fit in 107 bytes.
_MAX_TEMP_FOLDER_CHARS = 20
_EXIT_TIMEOUT_S = 10


@contextmanager
def private_ray(head_address: str | None = None) -> Iterator[None]:
    """With a `head_address`, it is only the head for nodes that join it there.

    Ray's workers start with a temporary HOME. `Session.context` gives them the user's back.
    """
    is_on_network = head_address and not ipaddress.ip_address(head_address).is_loopback
    os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(_ON_NETWORK if is_on_network else _ON_LOOPBACK)
    os.environ.pop("RAY_ADDRESS", None)
    # A worker reads these as it starts, before it is given the user's real home back.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    import ray

    without_cluster_services()
    share = Share(cpus=0, gpus=0) if head_address else share_of_machine()
    with ray_folder() as folder:
        with temporary_home(folder), signals.warning_hidden_from_children():
            ray.init(
                address="local",
                num_cpus=share.cpus if share else None,
                num_gpus=share.gpus if share else None,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                _node_ip_address=head_address if is_on_network else None,
                _temp_dir=folder,
            )
        yield


@contextmanager
def ray_folder() -> Iterator[str]:
    """Yields a folder for a Ray node. It and all child processes go, even if this one is killed."""
    folder = _make_temp_folder()
    watcher = processes.guard_descendants(folder)
    try:
        yield folder
    finally:
        # Quicker than ray.shutdown, and it reaches engines too. All state is in storage by now.
        descendants = psutil.Process().children(recursive=True)
        processes.kill_all(descendants)
        watcher.wait()
        # The next job must find the GPUs free.
        processes.wait_until_dead(descendants, _EXIT_TIMEOUT_S)
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def temporary_home(folder: str) -> Iterator[None]:
    """Ray asks the cloud metadata addresses which provider it is on, unless its home says."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    home = str(Path.home())
    os.environ["HOME"] = folder
    try:
        yield
    finally:
        os.environ["HOME"] = home


def _make_temp_folder() -> str:
    base = tempfile.gettempdir()
    if len(base) > _MAX_TEMP_FOLDER_CHARS:
        base = "/tmp"
    if shutil.disk_usage(base).free < _MIN_FREE_BYTES:  # Ray would hang, or fail with no cause
        raise no_space(base, "Nothing was changed. Make room there, or set TMPDIR to a short path.")
    return tempfile.mkdtemp(prefix="bg", dir=base)
