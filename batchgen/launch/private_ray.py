"""Starts a Ray for this process alone. It stays on loopback, and ends with the process."""

import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from batchgen import processes
from batchgen.pool.lone_ray import without_cluster_services
from batchgen.storage.space import no_space

# Ray reads these when it is imported.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address, on Linux too
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # the engine is the work, and should not yield to the driver
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_OBJECT_STORE_BYTES = 200 << 20
_MIN_FREE_BYTES = 4 << 20
# A socket's whole path must fit in 107 bytes.
_LONGEST_TEMP_FOLDER = 20


@contextmanager
def private_ray() -> Iterator[None]:
    """Its workers start with another HOME, and must be given the user's."""
    os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.pop("RAY_ADDRESS", None)
    # A worker reads these as it starts, before it is given the user's real home back.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    import ray

    without_cluster_services()
    base = tempfile.gettempdir()
    base = base if len(base) <= _LONGEST_TEMP_FOLDER else "/tmp"
    if shutil.disk_usage(base).free < _MIN_FREE_BYTES:  # Ray would hang, or fail with no cause
        raise no_space(base, "Nothing was changed. Make room there, or set TMPDIR to a short path.")
    folder = tempfile.mkdtemp(prefix="bg", dir=base)
    home = str(Path.home())
    # Ray asks the cloud metadata addresses which provider it is on, unless it finds this at home.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    watcher = processes.guard_descendants(folder)
    try:
        os.environ["HOME"] = folder
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=folder,
            )
        finally:
            os.environ["HOME"] = home
        yield
    finally:
        # Quicker than ray.shutdown, and it reaches engines too. All state is in storage by now.
        family = psutil.Process().children(recursive=True)
        processes.kill_all(family)
        watcher.wait()
        processes.wait_until_dead(family, 10)  # so that the next job finds the GPUs free
        shutil.rmtree(folder, ignore_errors=True)
