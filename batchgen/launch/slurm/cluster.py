"""Starts a Ray on a Slurm allocation: a head beside the driver, and a step on each node.

The head holds no CPU or GPU. So the driver's own node is like any other, and under `salloc` the
driver may be on a login node.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from batchgen import signals
from batchgen.errors import BatchgenError
from batchgen.launch.private_ray import private_ray
from batchgen.launch.python_path import python_path
from batchgen.launch.slurm import allocation, node

# Once one node has joined, the others get this long. The pool still grows to a later one.
_LATECOMERS_S = 60
_START_TIMEOUT_S = 600
_EXIT_TIMEOUT_S = 10
_POLL_S = 0.1
# `srun` would take these from the batch script, and give the step a task's share of its node.
_TASK_VARIABLES = (
    "SLURM_CPU_BIND",
    "SLURM_CPUS_PER_",
    "SLURM_DISTRIBUTION",
    "SLURM_GPU",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_TASKS_PER_NODE",
    "SLURM_TRES_",
    "SRUN_CPUS_PER_TASK",
)


@contextmanager
def slurm_ray() -> Iterator[list[str]]:
    """Yields a warning for each node that has not joined."""
    gpus_by_node = allocation.gpus_by_node()
    with private_ray(head_address=allocation.address_seen_by(list(gpus_by_node))):
        import ray

        steps = _Steps(ray.get_runtime_context().gcs_address)
        try:
            for name, gpus in gpus_by_node.items():
                steps.start(name, gpus)
            yield steps.wait_for_nodes()
        finally:
            steps.close()


def srun_command(name: str, gpus: int, head_address: str) -> list[str]:
    """A step for each node keeps one node's loss from the others.

    Only `--gpus` gives a step all of its node's GPUs, however the allocation asked for them.
    """
    command = ["srun", f"--nodelist={name}", "--nodes=1", "--ntasks=1", "--job-name=batchgen"]
    command += ["--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
    if gpus:
        command.append(f"--gpus={gpus}")
    return [*command, sys.executable, "-P", "-m", node.__name__, head_address]


class _Step:
    def __init__(self, name: str, command: list[str], on_news: Callable[[], None]) -> None:
        self.name = name
        self.is_ready = False
        self.is_signalled = False
        self.has_ended = False
        self._on_news = on_news
        variables = os.environ.items()
        environment = {
            key: value for key, value in variables if not key.startswith(_TASK_VARIABLES)
        }
        self.process = subprocess.Popen(
            command,
            env=environment | {"PYTHONPATH": python_path()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the driver, which has the replicas save first
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            self.is_ready |= node.READY in line
            self.is_signalled |= node.SIGNALLED in line
            self._on_news()
        self.has_ended = True
        self._on_news()


class _Steps:
    def __init__(self, head_address: str) -> None:
        self._head_address = head_address
        self._steps: list[_Step] = []
        self._is_watching = False

    def start(self, name: str, gpus: int) -> None:
        command = srun_command(name, gpus, self._head_address)
        self._steps.append(_Step(name, command, self._stop_if_no_node_is_left))

    def wait_for_nodes(self) -> list[str]:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline:
            if all(step.is_ready or step.has_ended for step in self._steps):
                break
            if any(step.is_ready for step in self._steps):
                deadline = min(deadline, time.monotonic() + _LATECOMERS_S)
            signals.sleep(_POLL_S)
        missing = [step.name for step in self._steps if not step.is_ready]
        if len(missing) == len(self._steps):
            raise BatchgenError(
                "Ray has started on no node of the allocation. The log has what `srun` said.\n"
                f"Each node must see {sys.executable}, and reach {self._head_address}."
            )
        self._is_watching = True
        self._stop_if_no_node_is_left()
        return [f"Ray did not start in time on the node {name}. See the log." for name in missing]

    def close(self) -> None:
        """Waits for the nodes to end their processes, so that the next step finds the GPUs free."""
        self._is_watching = False
        for step in self._steps:
            assert step.process.stdin
            step.process.stdin.close()
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        for step in self._steps:
            with suppress(subprocess.TimeoutExpired):
                step.process.wait(max(0, deadline - time.monotonic()))
            step.process.terminate()  # `srun` then has Slurm kill its step

    def _stop_if_no_node_is_left(self) -> None:
        """Slurm may warn only a job's steps, and not its script. One node's signal is its own."""
        if not self._is_watching:
            return
        if not all(step.is_signalled or step.has_ended for step in self._steps):
            return
        if any(step.is_signalled and not step.has_ended for step in self._steps):
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            signals.stop_because("Ray has ended on every node of the allocation. See the log.")
