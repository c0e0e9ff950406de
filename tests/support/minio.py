"""A real MinIO on loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.support.jobs import ROOT, free_port, is_listening, wait_for

PROGRAM = shutil.which("minio", path=f"{ROOT}/.tools/minio/bin:{os.environ['PATH']}")


@contextmanager
def running_minio(folder):
    """Yields its storage_options."""
    port, key, secret = free_port(), "test-user", "hush-hush-1"
    settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "MINIO_BROWSER": "off"}
    with subprocess.Popen(
        [PROGRAM, "server", folder, "--address", f"127.0.0.1:{port}"],
        env=os.environ | settings,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            wait_for(lambda: is_listening(port))
            yield {"endpoint_url": f"http://127.0.0.1:{port}", "key": key, "secret": secret}
        finally:
            process.kill()
