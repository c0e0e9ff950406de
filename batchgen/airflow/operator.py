"""Runs a job or a chain as an Airflow task. Airflow's retries resume it."""

import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from batchgen.airflow.trigger import RayJobTrigger
from batchgen.api import command_for
from batchgen.errors import BatchgenError, Stopped, UsageError
from batchgen.launch.child import run_in_child
from batchgen.launch.commands import Command, Outcome
from batchgen.launch.jobs_api import run_as_ray_job
from batchgen.run.run import RunOptions
from batchgen.state.documents import Selection

_TOO_MANY_FAILED_EXIT_CODE = 3


class BatchgenOperator(BaseOperator):  # type: ignore[misc]
    """Does what `batchgen submit` does, and returns the summary.

    :param job: The job file's path, or a list of them for a chain (templated).
    :param overrides: Values for keys of the job file, as `{"output.path": ...}` (templated).
    :param address: As `--address` (templated). Default: a private Ray on the Airflow worker.
    :param retry_failed: Also run failed records again.
    :param sync_input: Drop the rows of input files that changed or are gone.
    :param deferrable: Wait in the triggerer. Needs an `http(s)://` address.
    :param poll_interval: How often the triggerer asks after the job, in seconds.
    """

    template_fields: Sequence[str] = ("job", "overrides", "address")

    def __init__(
        self,
        *,
        job: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        overrides: Mapping[str, Any] | None = None,
        address: str | None = None,
        retry_failed: bool = False,
        sync_input: bool = False,
        deferrable: bool = False,
        poll_interval: float = 30,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job = _as_text(job)
        self.overrides = overrides
        self.address = address
        self.retry_failed = retry_failed
        self.sync_input = sync_input
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self._is_waiting = False

    def execute(self, context: Context) -> dict[str, Any] | None:
        self._is_waiting = True
        try:
            command = self._command()
            if self.deferrable:
                self.defer(trigger=self._submit_ray_job(command), method_name="execute_complete")
            outcome = run_in_child(command)
        except (BatchgenError, Stopped) as error:
            outcome = Outcome.of_error(error)
        finally:
            self._is_waiting = False
        return self._conclude(context, outcome)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any] | None:
        return self._conclude(context, Outcome.model_validate(event))

    def on_kill(self) -> None:
        """Airflow's signal handler calls this. Unwinding `execute` is what stops the job."""
        if self._is_waiting:
            self._is_waiting = False
            raise Stopped(signal.SIGTERM)

    def _command(self) -> Command:
        options = RunOptions(
            sync_input=self.sync_input, retry=Selection() if self.retry_failed else None
        )
        return command_for(
            "submit", self.job, self.address or None, self.overrides or {}, options=options
        )

    def _submit_ray_job(self, command: Command) -> RayJobTrigger:
        if not command.address or not command.uses_jobs_api:
            raise UsageError("deferrable=True needs the address of a Ray Jobs API: http(s)://...")
        limit = self.execution_timeout
        deadline = time.time() + limit.total_seconds() if limit else None
        sys.path.extend(path for path in command.import_paths if path not in sys.path)
        result = run_as_ray_job(command, self.log.info, follow=False).result
        assert result
        return RayJobTrigger(command.address, result["ray_job_id"], self.poll_interval, deadline)

    def _conclude(self, context: Context, outcome: Outcome) -> dict[str, Any] | None:
        if outcome.result and self.do_xcom_push:  # a task that fails has no return value
            context["ti"].xcom_push(key="summary", value=outcome.result)
        if outcome.exit_code == 0:
            return outcome.result
        message = _failure_message(outcome)
        if self._would_fail_again(outcome.exit_code):
            raise AirflowFailException(message)  # which Airflow does not retry
        raise AirflowException(message)

    def _would_fail_again(self, exit_code: int) -> bool:
        if exit_code == _TOO_MANY_FAILED_EXIT_CODE:
            return not self.retry_failed
        return exit_code == UsageError.exit_code


def _failure_message(outcome: Outcome) -> str:
    reason = outcome.error
    if not reason:
        summary = outcome.result or {}
        warnings = [*summary.get("warnings", []), outcome.warning]
        reason = "\n".join(warning for warning in warnings if warning)
    message = f"batchgen ended with exit code {outcome.exit_code}. {reason}"
    if outcome.log:
        message += f"\nLog: {outcome.log}"
    return message


def _as_text(job: Any) -> Any:
    """Airflow renders templates in text, but not in a Path."""
    if isinstance(job, list | tuple):
        return [_as_text(path) for path in job]
    return os.fspath(job) if isinstance(job, os.PathLike) else job
