"""Runs a command through the Ray Jobs API: one job for each output."""

import hashlib
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import tenacity

from batchgen.engines.registry import find_module
from batchgen.errors import BatchgenError, OutputBusyError, UsageError, describe
from batchgen.launch import signals
from batchgen.launch.child import ENTRYPOINT, parse_outcome
from batchgen.launch.commands import OUTCOME_MARK, PROGRESS_LINE, Command, Outcome
from batchgen.launch.handover import Package
from batchgen.pool import credentials
from batchgen.preflight import node
from batchgen.spec.fingerprint import fingerprint
from batchgen.spec.job import Job, OutputSpec
from batchgen.storage.space import explaining_full_scratch

Value = TypeVar("Value")

# How long the cluster may be out of reach. The job itself goes on meanwhile.
PATIENCE_S = 600.0
_FIRST_CONTACT_S = 10.0
_REQUEST_TIMEOUT_S = 60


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
            cluster.stop(name)
            cluster.withdraw_command()
        raise


class _HttpError(RuntimeError):
    """Carries the status that Ray's own client gives only as text."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}")
        self.status = status


class _Cluster:
    def __init__(self, address: str, say: Callable[[str], None]) -> None:
        parts = urlsplit(address)
        self.address = shown = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
        # Ray prefers these to the address that it is given.
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.pop("RAY_API_SERVER_ADDRESS", None)
        from ray.exceptions import AuthenticationError
        from ray.job_submission import JobSubmissionClient

        class Client(JobSubmissionClient):  # type: ignore[misc]
            def _do_request(self, *args: Any, **kwargs: Any) -> Any:
                try:
                    return super()._do_request(*args, **{"timeout": _REQUEST_TIMEOUT_S} | kwargs)
                except AuthenticationError:  # its word for both 401 and 403
                    raise BatchgenError(
                        f"{shown} refused the request. Set RAY_AUTH_MODE=token and "
                        "RAY_AUTH_TOKEN, or RAY_JOB_HEADERS for a proxy."
                    ) from None

            def _raise_error(self, reply: Any) -> None:
                raise _HttpError(reply.status_code, reply.text)

        try:
            headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
        except ValueError:
            raise UsageError('RAY_JOB_HEADERS must be JSON, such as {"Name": "value"}.') from None
        self._say, self._patience = say, _FIRST_CONTACT_S
        self._sleep: Callable[[float], None] = signals.sleep
        self.submitting: str | None = None
        self.client = self.ask(lambda: Client(address.rstrip("/"), headers=headers))
        self.package = Package(self.client)
        self._patience = PATIENCE_S

    def ask(self, question: Callable[[], Value]) -> Value:
        """Asks until the cluster answers, or until it has been out of reach for too long."""

        def announce(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 1 and self._patience == PATIENCE_S:
                self._say(f"Lost touch with {self.address}; reconnecting.")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_delay(self._patience),
            wait=tenacity.wait_fixed(1),
            before_sleep=announce,
            sleep=self._sleep,
        )
        try:
            return retrying(question)
        except _HttpError:
            raise BatchgenError(
                f"{self.address} no longer knows the job. Submit it again to resume."
            ) from None
        except tenacity.RetryError as error:
            cause = describe(error.last_attempt.exception() or error)
            raise BatchgenError(
                f"Cannot reach the Ray Jobs API at {self.address}. {cause[:300]}\n"
                "A job that was running may still be. Submit again to attach to it."
            ) from None

    def withdraw_command(self) -> None:
        """Blanks a command that no job will take. If that fails, Ray soon deletes it."""
        if self.submitting:
            with suppress(Exception):
                self.package.withdraw()

    def stop(self, name: str) -> None:
        self._patience, self._sleep = _FIRST_CONTACT_S, time.sleep
        with suppress(BatchgenError):
            self.ask(lambda: self.client.stop_job(name))
            deadline = time.monotonic() + 15
            while time.monotonic() < deadline:
                if self.ask(lambda: self.client.get_job_status(name)).is_terminal():
                    return
                time.sleep(0.2)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, _HttpError):
        return error.status != 404
    return isinstance(error, Exception) and not isinstance(error, BatchgenError)


def _find_or_submit(cluster: _Cluster, command: Command, say: Callable[[str], None]) -> str:
    job = command.job
    writes = job is not None and command.name in ("submit", "retry")
    prefix = f"batchgen-{_digest(job.output.path if job and writes else uuid.uuid4().hex)}-"
    metadata: dict[str, str] = {"batchgen_command": command.name}
    if job:
        metadata["job_name"] = job.name
        later = [[one.output.path, fingerprint(one)] for one in command.later]
        metadata["batchgen_settings"] = _digest([fingerprint(job), repr(command.options), *later])
    refusal = ""
    for _ in range(5):
        known = [
            j
            for j in cluster.ask(cluster.client.list_jobs)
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
        cluster.client.submit_job(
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
        info = cluster.ask(lambda: cluster.client.get_job_info(name))
        if info.status.is_terminal():
            log = cluster.ask(lambda: cluster.client.get_job_logs(name))
        else:
            with suppress(Exception):
                log = cluster.client.get_job_logs(name)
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
        if info.status.is_terminal():
            break
        signals.sleep(min(10, 0.5 + (time.monotonic() - began) / 120))
    if info.driver_exit_code is None:
        what = "was stopped" if info.status == "STOPPED" else f"failed: {info.message}"
        return Outcome(exit_code=1, error=f"The Ray job {name} {what}\nSubmit again to resume.")
    return parse_outcome(log, info.driver_exit_code)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
