"""Is the program that `srun` runs on each node. It holds one Ray node for as long as the driver.

It tells the driver of its start and of Slurm's signals, each with a line on standard output. The
driver ends it by closing its standard input.
"""

import os
import select
import signal
import sys

import psutil

from batchgen import signals
from batchgen.launch.private_ray import OBJECT_STORE_BYTES, ray_folder, temporary_home
from batchgen.launch.slurm.allocation import share_of_machine
from batchgen.pool.private_ray_patches import allow_nodes_on_loopback

READY = "batchgen: ready"
SIGNALLED = "batchgen: signalled"
_POLL_S = 1.0


def main(head_address: str) -> None:
    to_driver = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what Ray prints goes to the driver's log

    def tell(line: str) -> None:
        os.write(to_driver, f"{line}\n".encode())

    for number in signals.STOP_SIGNALS:
        signal.signal(number, lambda *_: tell(SIGNALLED))
    with ray_folder() as folder:
        with temporary_home(folder), signals.warning_hidden_from_children():
            _start_ray(head_address, folder)
        tell(READY)
        while _has_raylet():
            is_closed, _, _ = select.select([sys.stdin], [], [], _POLL_S)
            if is_closed:
                return


def _start_ray(head_address: str, folder: str) -> None:
    """Every port is one that the system picks, so that other jobs can share the node."""
    from ray.scripts import scripts

    share = share_of_machine()
    assert share
    allow_nodes_on_loopback()
    options = [
        f"--address={head_address}",
        f"--num-cpus={share.cpus}",
        f"--num-gpus={share.gpus}",
        f"--temp-dir={folder}",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
        "--disable-usage-stats",
    ]
    scripts.start.main(options, standalone_mode=False)


def _has_raylet() -> bool:
    """A raylet exits once it has lost its head."""
    for child in psutil.Process().children():
        try:
            if child.name() == "raylet" and child.status() != psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            continue
    return False


if __name__ == "__main__":
    main(sys.argv[1])
