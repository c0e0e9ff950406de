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
from batchgen.pool.private_ray_patches import without_cluster_services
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
_MAX_TEMP_FOLDER_CHARS = 20
_EXIT_TIMEOUT_S = 10


@contextmanager
def private_ray() -> Iterator[None]:
    """Ray's workers start with a temporary HOME. `Session.context` gives them the user's back."""
    os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.pop("RAY_ADDRESS", None)
    # A worker reads these as it starts, before it is given the user's real home back.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    import ray

    without_cluster_services()
    folder = _make_temp_folder()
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
        descendants = psutil.Process().children(recursive=True)
        processes.kill_all(descendants)
        watcher.wait()
        # The next job must find the GPUs free.
        processes.wait_until_dead(descendants, _EXIT_TIMEOUT_S)
        shutil.rmtree(folder, ignore_errors=True)


def _make_temp_folder() -> str:
    base = tempfile.gettempdir()
    if len(base) > _MAX_TEMP_FOLDER_CHARS:
        base = "/tmp"
    if shutil.disk_usage(base).free < _MIN_FREE_BYTES:  # Ray would hang, or fail with no cause
        raise no_space(base, "Nothing was changed. Make room there, or set TMPDIR to a short path.")
    return tempfile.mkdtemp(prefix="bg", dir=base)
