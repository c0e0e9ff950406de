"""Runs a command through the Ray Jobs API: one job for each output."""

import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchgen import signals
from batchgen.engines.registry import find_module
from batchgen.errors import BatchgenError, OutputBusyError, UsageError, describe
from batchgen.launch.child import ENTRYPOINT
from batchgen.launch.commands import OUTCOME_MARK, STARTED_MARK, Command, Outcome
from batchgen.launch.handover import Package
from batchgen.launch.jobs_client import PATIENCE_S, JobsClient
from batchgen.launch.python_path import PACKAGE, is_installed
from batchgen.pool import credentials
from batchgen.preflight import node
from batchgen.spec.fingerprint import digest_of, fingerprint
from batchgen.spec.job import Job, OutputSpec
from batchgen.storage.space import explaining_full_scratch

_FIRST_CONTACT_S = 10.0
_MAX_SUBMIT_TRIES = 5
# The whole log is read each time, so it is read less often as the job goes on.
_MIN_POLL_S = 0.5
_MAX_POLL_S = 10
_POLL_SLOWDOWN_S = 120  # the pause grows by a second in this long
_SETTINGS_KEY = "batchgen_settings"  # in a Ray job's metadata


def run_as_ray_job(command: Command, say: Callable[[str], None], *, follow: bool = True) -> Outcome:
    """`say` gets the job's log, line by line. An interrupt here stops the job.

    A detached command returns once its run holds the output. Without `follow`, it returns once the
    cluster has taken the job.
    """
    cluster = _Cluster(command.address or "", say)
    name = None
    try:
        name = _find_or_submit(cluster, command, say)
        signals.check()
        outcome = _follow(cluster, name, say, command.detach) if follow else None
        if outcome is None:
            return Outcome(result={"state": "running", "ray_job_id": name})
        cluster.withdraw_command()
        return outcome
    except KeyboardInterrupt:
        name = name or cluster.submitted_name
        if name:
            cluster.abandon(name)
            cluster.withdraw_command()
        raise


class _Cluster(JobsClient):
    """Adds to the client what this process has submitted, so that it can be taken back."""

    def __init__(self, address: str, say: Callable[[str], None]) -> None:
        super().__init__(address, _FIRST_CONTACT_S)
        self.patience_s = PATIENCE_S
        self.say = say
        self.package = Package(self.ray)
        self.submitted_name: str | None = None  # of the latest try, which may have failed

    def withdraw_command(self) -> None:
        """Blanks a command that no job will take. If that fails, Ray soon deletes it."""
        if self.submitted_name:
            with suppress(Exception):
                self.package.withdraw()

    def abandon(self, name: str) -> None:
        """Stops the job after a signal, which must not cut this short as well."""
        self.patience_s = _FIRST_CONTACT_S
        self.sleep = time.sleep
        with suppress(BatchgenError):
            self.stop(name)

    def jobs_named(self, prefix: str) -> list[Any]:
        """Returns Ray's details of the jobs whose names start so."""
        ray_jobs = self.ask(self.ray.list_jobs)
        return [ray_job for ray_job in ray_jobs if (ray_job.submission_id or "").startswith(prefix)]


def _find_or_submit(cluster: _Cluster, command: Command, say: Callable[[str], None]) -> str:
    """Returns the name of the Ray job that is doing the command's work."""
    prefix = _name_prefix(command)
    metadata = _metadata(command)
    refusal = ""
    for _ in range(_MAX_SUBMIT_TRIES):
        ray_jobs = cluster.jobs_named(prefix)
        for ray_job in ray_jobs:
            # A submission whose reply was lost may have run to its end by now.
            if ray_job.submission_id == cluster.submitted_name or not ray_job.status.is_terminal():
                _require_same_settings(cluster, ray_job, metadata)
                say(f"Attached to the Ray job {ray_job.submission_id}.")
                return str(ray_job.submission_id)
        numbers = [int(ray_job.submission_id.removeprefix(prefix)) for ray_job in ray_jobs]
        name = f"{prefix}{max(numbers, default=0) + 1}"
        signals.check()
        cluster.submitted_name = name
        try:
            _submit(cluster, command, name, metadata)
        except (RuntimeError, OSError) as error:  # another submitter may have taken the name
            refusal = describe(error)
            signals.sleep(1)
        else:
            say(f"Submitted the Ray job {name}.")
            return name
    cluster.withdraw_command()
    raise BatchgenError(f"The cluster did not take the job. {refusal}")


def _name_prefix(command: Command) -> str:
    """The Ray jobs that write one output share a prefix, which is followed by their number."""
    job = command.job
    subject = job.output.path if job and command.writes_output else uuid.uuid4().hex
    return f"batchgen-{_short_digest(subject)}-"


def _metadata(command: Command) -> dict[str, str]:
    metadata: dict[str, str] = {"batchgen_command": command.name}
    if command.job:
        metadata["job_name"] = command.job.name
        metadata[_SETTINGS_KEY] = settings_digest(command)
    return metadata


def _require_same_settings(cluster: _Cluster, ray_job: Any, metadata: dict[str, str]) -> None:
    its_metadata = ray_job.metadata or {}
    if its_metadata.get(_SETTINGS_KEY) != metadata.get(_SETTINGS_KEY):
        cluster.withdraw_command()
        raise OutputBusyError(
            f"The Ray job {ray_job.submission_id} holds this output, with other settings."
            "\nNothing was changed. Wait for it, or stop it with `batchgen cancel`."
        )


def settings_digest(command: Command) -> str:
    """A command attaches only to a Ray job with the same digest, which is doing the same work."""
    steps = [
        [
            fingerprint(job),
            job.input.model_dump(mode="json", exclude={"storage_options"}),
            job.output.path,
        ]
        for job in command.jobs
    ]
    return _short_digest([repr(command.options), steps])


def _submit(cluster: _Cluster, command: Command, name: str, metadata: dict[str, str]) -> None:
    modules = _modules_to_ship(command)
    # A copy, because Ray leaves out whatever a .gitignore above the originals names.
    with explaining_full_scratch(), tempfile.TemporaryDirectory() as folder:
        for module in modules:
            _copy_module(module, folder)
        # Not a working_dir, which each node unpacks anew, even over one that is in use.
        copies = [str(path) for path in Path(folder).iterdir()]
        cluster.package.put(_shipped(command))
        variables = {"BATCHGEN_RAY_JOB_ID": name, "BATCHGEN_RAY_ADDRESS": cluster.address}
        cluster.ray.submit_job(
            entrypoint=f"exec python -P {' '.join(ENTRYPOINT)}",
            submission_id=name,
            runtime_env={"py_modules": copies, "env_vars": variables | cluster.package.variables},
            metadata=metadata,
        )


def _modules_to_ship(command: Command) -> list[Path]:
    """Returns batchgen, and the user's own engines that are not installed packages."""
    modules = [PACKAGE]
    for job in command.engine_jobs:
        if not job.engine.is_custom:
            continue
        with suppress(UsageError):  # the module is not here, so it must be installed on the cluster
            module = find_module(job.engine.type)
            if not is_installed(module):
                modules.append(module)
    return modules


def _copy_module(module: Path, folder: str) -> None:
    if module.is_dir():
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(module, Path(folder, module.name), ignore=ignored, dirs_exist_ok=True)
    else:
        shutil.copy(module, folder)


def _shipped(command: Command) -> Command:
    """Returns the command as the cluster gets it, with only the secrets that it uses there."""
    environment: dict[str, str] = {}
    for job in command.engine_jobs:
        environment |= credentials.for_driver(job, command.name)
    if command.job and not credentials.uses_output(command.job, command.name):
        command = command.with_fields(job=_without_output_login(command.job))
    return command.with_fields(
        address="auto",
        detach=False,
        environment=environment,
        import_paths=[],
        client_versions=node.versions(),
    )


def _without_output_login(job: Job) -> Job:
    return job.model_copy(update={"output": OutputSpec(path=job.output.path)})


def _follow(
    cluster: _Cluster, name: str, say: Callable[[str], None], detach: bool
) -> Outcome | None:
    """Passes the job's log to `say` until the job ends, and returns its outcome.

    With `detach`, it returns None once the job shows progress. The log is read whole each time, so
    a lost connection loses none of it.
    """
    began = time.monotonic()
    log = ""
    lines_seen = 0
    while True:
        ended = cluster.ended_job(name)
        if ended:
            log = ended.log
        else:
            with suppress(Exception):
                log = cluster.ray.get_job_logs(name)
            signals.check()
            if detach and STARTED_MARK in log:
                return None
        *whole_lines, _unfinished = log.split("\n")
        for line in whole_lines[lines_seen:]:
            if _is_for_user(line):
                say(line)
        lines_seen = max(lines_seen, len(whole_lines))
        if ended:
            return ended.outcome
        elapsed_s = time.monotonic() - began
        signals.sleep(min(_MAX_POLL_S, _MIN_POLL_S + elapsed_s / _POLL_SLOWDOWN_S))


def _is_for_user(line: str) -> bool:
    is_from_ray = line.startswith("Running entrypoint") or "job_manager.py" in line
    return not is_from_ray and not line.startswith((OUTCOME_MARK, STARTED_MARK))


def _short_digest(value: object) -> str:
    return digest_of(value)[:12]
