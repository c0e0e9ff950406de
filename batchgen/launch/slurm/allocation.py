"""Finds out what Slurm has given this process."""

import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from batchgen.errors import BatchgenError, UsageError, describe

# Slurm numbers the steps that `srun` starts from 0. A shell that `salloc` starts has a huge number.
_MAX_STEP_ID = 0xFFFFFFF0
_TIMEOUT_S = 120
_PREEMPTION_POLL_S = 5
_NODES_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", re.M)
_GPU_COUNT = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=[(,]|$)")
_ANY_PORT = 9
_OUTSIDE = "To run on this machine alone, unset SLURM_JOB_ID."


class Share(NamedTuple):
    """Holds what this process may use of its own machine."""

    cpus: int
    gpus: int


def spans_machines(environment: Mapping[str, str] = os.environ) -> bool:
    """Tells whether this process has an allocation with any node but the one that it runs on.

    Under `srun`, it has only what its step was given, on its own node.
    """
    if "SLURM_JOB_ID" not in environment or _is_in_step(environment):
        return False
    is_on_node = "SLURMD_NODENAME" in environment  # `salloc` may leave its shell on a login node
    return not is_on_node or int(environment.get("SLURM_JOB_NUM_NODES", 1)) > 1


def refuse_several_tasks(environment: Mapping[str, str] = os.environ) -> None:
    if "SLURM_JOB_ID" not in environment or not _is_in_step(environment):
        return
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    is_typed_in_shell = "SLURM_PTY_PORT" in environment  # as after `srun -n8 --pty bash`
    if tasks > 1 and not is_typed_in_shell:
        raise UsageError(
            f"srun has started batchgen {tasks} times. It must run once, and then uses every node "
            "by itself.\nNothing was changed. In the batch script, write `batchgen submit JOB` "
            "with no `srun`. If each task is meant to run a job of its own, write "
            "`env -u SLURM_STEP_NUM_TASKS batchgen`."
        )


def share_of_machine(environment: Mapping[str, str] = os.environ) -> Share | None:
    """Returns None unless this process runs on a node of an allocation."""
    if "SLURM_JOB_ID" not in environment or "SLURM_CPUS_ON_NODE" not in environment:
        return None
    # Slurm sets this too. Where it does not manage the GPUs, the user may have.
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        gpus = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    elif visible in ("", "NoDevFiles", "-1"):
        gpus = 0
    else:
        gpus = len(visible.split(","))
    return Share(int(environment["SLURM_CPUS_ON_NODE"]), gpus)


def gpus_by_node() -> dict[str, int]:
    """Returns the allocation's nodes, each with the number of GPUs that it has there."""
    job_id = os.environ["SLURM_JOB_ID"]
    nodes: dict[str, int] = {}
    for node_list, gpus in gpus_by_node_list(_scontrol("--details", "show", "job", job_id), job_id):
        nodes |= dict.fromkeys(_scontrol("show", "hostnames", node_list).split(), gpus)
    if not nodes:
        raise BatchgenError(f"The Slurm job {job_id} has no nodes. {_OUTSIDE}")
    return nodes


def gpus_by_node_list(details: str, job_id: str) -> list[tuple[str, int]]:
    """Reads what `scontrol --details show job` has printed."""
    found = []
    for node_list, resources in _NODES_LINE.findall(_record_of(details, job_id)):
        found.append((node_list, sum(map(int, _GPU_COUNT.findall(resources)))))
    return found


def wait_for_preemption() -> None:
    """Slurm requeues a preempted job only if it ends the job itself. One that exits has failed."""
    if "SLURM_JOB_ID" not in os.environ:
        return
    with suppress(BatchgenError):
        while _is_in_grace_time():
            time.sleep(_PREEMPTION_POLL_S)


def _is_in_grace_time() -> bool:
    """Tells whether Slurm has chosen the job for preemption, and has yet to end it."""
    job_id = os.environ["SLURM_JOB_ID"]
    record = _record_of(_scontrol("show", "job", job_id), job_id)
    return "JobState=RUNNING" in record and bool(re.search(r"\bPreemptTime=\d", record))


def address_seen_by(nodes: list[str]) -> str:
    """Returns this machine's address on the network that leads to the nodes.

    Its own name will not do, which many systems resolve to a loopback address.
    """
    others = [node for node in nodes if node != os.environ.get("SLURMD_NODENAME")]
    node = (others or nodes)[0]
    stated = re.search(r"\bNodeAddr=(\S+)", _scontrol("show", "node", node))
    host = stated[1] if stated else node
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, _ANY_PORT))  # this picks a route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise BatchgenError(f"There is no route to the node {node}. {describe(error)}") from None


def _record_of(printed: str, job_id: str) -> str:
    """Asked about one job of an array, `scontrol` may print the others too."""
    records = re.split(r"^JobId=", printed, flags=re.M)
    return next((record for record in records if record.startswith(f"{job_id} ")), "")


def _is_in_step(environment: Mapping[str, str]) -> bool:
    step = environment.get("SLURM_STEP_ID", "")
    if not step.isdigit() or int(step) > _MAX_STEP_ID:
        return False
    return step_exists(f"{environment['SLURM_JOB_ID']}.{step}")


@cache
def step_exists(name: str) -> bool:
    """A job that was submitted from inside a step has that step's variables, but not the step."""
    if not shutil.which("scontrol"):  # as in a container
        return True
    with suppress(BatchgenError):
        return "StepId=" in _scontrol("show", "step", name)
    return False


def _scontrol(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["scontrol", *arguments], capture_output=True, text=True, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = describe(error)
    else:
        if done.returncode == 0:
            return done.stdout
        cause = done.stderr.strip()
    raise BatchgenError(f"Cannot ask Slurm about this allocation. {cause}\n{_OUTSIDE}")
