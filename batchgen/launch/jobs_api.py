"""Runs a command through the Ray Jobs API: one job for each output."""

import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from batchgen.engines.registry import find_module
from batchgen.errors import BatchgenError, OutputBusyError, UsageError, describe
from batchgen.launch import signals
from batchgen.launch.child import ENTRYPOINT
from batchgen.launch.commands import OUTCOME_MARK, PROGRESS_LINE, Command, Outcome
from batchgen.launch.handover import Package
from batchgen.launch.jobs_client import PATIENCE_S, JobsClient
from batchgen.pool import credentials
from batchgen.preflight import node
from batchgen.spec.fingerprint import digest_of, fingerprint
from batchgen.spec.job import Job, OutputSpec
from batchgen.storage.space import explaining_full_scratch

_FIRST_CONTACT_S = 10.0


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
        ended = _follow(cluster, name, say, command.detach) if follow else None
        if ended:
            cluster.withdraw_command()
        return ended or Outcome(result={"state": "running", "ray_job_id": name})
    except KeyboardInterrupt:
        if name := name or cluster.submitting:
            cluster.abandon(name)
            cluster.withdraw_command()
        raise


class _Cluster(JobsClient):
    """Also knows of the submission that is under way."""

    def __init__(self, address: str, say: Callable[[str], None]) -> None:
        super().__init__(address, _FIRST_CONTACT_S)
        self.patience_s, self.say = PATIENCE_S, say
        self.package = Package(self.ray)
        self.submitting: str | None = None

    def withdraw_command(self) -> None:
        """Blanks a command that no job will take. If that fails, Ray soon deletes it."""
        if self.submitting:
            with suppress(Exception):
                self.package.withdraw()

    def abandon(self, name: str) -> None:
        """Stops the job after a signal, which must not cut this short as well."""
        self.patience_s, self.sleep = _FIRST_CONTACT_S, time.sleep
        with suppress(BatchgenError):
            self.stop(name)


def _find_or_submit(cluster: _Cluster, command: Command, say: Callable[[str], None]) -> str:
    job = command.job
    writes = job is not None and command.name in ("submit", "retry")
    prefix = f"batchgen-{_short_digest(job.output.path if job and writes else uuid.uuid4().hex)}-"
    metadata: dict[str, str] = {"batchgen_command": command.name}
    if job:
        metadata["job_name"] = job.name
        metadata["batchgen_settings"] = settings_digest(command)
    refusal = ""
    for _ in range(5):
        known = [
            j
            for j in cluster.ask(cluster.ray.list_jobs)
            if (j.submission_id or "").startswith(prefix)
        ]
        # A submission whose reply was lost may have run to its end by now.
        for found in known:
            if found.submission_id == cluster.submitting or not found.status.is_terminal():
                if (found.metadata or {}).get("batchgen_settings") != metadata.get(
                    "batchgen_settings"
                ):
                    cluster.withdraw_command()
                    raise OutputBusyError(
                        f"The Ray job {found.submission_id} holds this output, with other settings."
                        "\nNothing was changed. Wait for it, or stop it with `batchgen cancel`."
                    )
                say(f"Attached to the Ray job {found.submission_id}.")
                return str(found.submission_id)
        number = max((int(j.submission_id.removeprefix(prefix)) for j in known), default=0) + 1
        signals.check()
        cluster.submitting = name = f"{prefix}{number}"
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


def settings_digest(command: Command) -> str:
    """A command attaches only to a running job that has the same digest, and so does its work."""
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
    modules = [Path(__file__).parents[1]]
    for job in (job for job in command.jobs if job.engine.is_custom):
        with suppress(UsageError):  # then it must be installed on the cluster
            if "-packages" not in str(module := find_module(job.engine.type)):
                modules.append(module)
    # A copy, because Ray leaves out whatever a .gitignore above the originals names.
    with explaining_full_scratch(), tempfile.TemporaryDirectory() as folder:
        for module in modules:
            if module.is_dir():
                ignored = shutil.ignore_patterns("__pycache__")
                shutil.copytree(
                    module, Path(folder, module.name), ignore=ignored, dirs_exist_ok=True
                )
            else:
                shutil.copy(module, folder)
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


def _shipped(command: Command) -> Command:
    """Returns the command as the cluster gets it, with only the secrets that it uses there."""
    needed = [credentials.for_driver(job, command.name) for job in command.jobs]
    if command.job and not credentials.uses_output(command.job, command.name):
        command = command.changed(job=_without_output_login(command.job))
    return command.changed(
        address="auto",
        detach=False,
        environment={name: value for some in needed for name, value in some.items()},
        import_paths=[],
        client_versions=node.versions(),
    )


def _without_output_login(job: Job) -> Job:
    return job.model_copy(update={"output": OutputSpec(path=job.output.path)})


def _follow(
    cluster: _Cluster, name: str, say: Callable[[str], None], detach: bool
) -> Outcome | None:
    """Returns None on detaching. The log is read whole each time, so a gap loses nothing."""
    shown, began, log = 0, time.monotonic(), ""
    while True:
        if ending := cluster.ending_of(name):
            log = ending[1]
        else:
            with suppress(Exception):
                log = cluster.ray.get_job_logs(name)
            signals.check()
            if detach and PROGRESS_LINE.search(log):
                return None
        lines = log.split("\n")[:-1]
        for line in lines[shown:]:
            if (
                not line.startswith((OUTCOME_MARK, "Running entrypoint"))
                and "job_manager.py" not in line
            ):
                say(line)
        shown = max(shown, len(lines))
        if ending:
            return ending[0]
        signals.sleep(min(10, 0.5 + (time.monotonic() - began) / 120))


def _short_digest(value: object) -> str:
    return digest_of(value)[:12]
