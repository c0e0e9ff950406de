"""Speaks to the Ray Jobs API, for the commands and for Airflow's triggerer."""

import json
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import tenacity

from batchgen.errors import BatchgenError, UsageError, describe
from batchgen.launch import signals
from batchgen.launch.child import parse_outcome
from batchgen.launch.commands import Outcome

Value = TypeVar("Value")

# How long the cluster may be out of reach. The job itself goes on meanwhile.
PATIENCE_S = 600.0
_REQUEST_TIMEOUT_S = 60
_STOP_WAIT_S = 15


class OutOfReach(BatchgenError):
    """The cluster did not answer. It may later."""


class _HttpError(RuntimeError):
    """Carries the status that Ray's own client gives only as text."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}")
        self.status = status


class JobsClient:
    """Each question is asked for up to `patience_s`; with 0, once."""

    def __init__(self, address: str, patience_s: float = 0) -> None:
        parts = urlsplit(address)
        self.address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self.patience_s = patience_s
        self.sleep: Callable[[float], None] = signals.sleep
        self.say: Callable[[str], None] = lambda line: None
        try:
            headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
        except ValueError:
            raise UsageError('RAY_JOB_HEADERS must be JSON, such as {"Name": "value"}.') from None
        kind = _rays_client(self.address)
        self.ray = self.ask(lambda: kind(address.rstrip("/"), headers=headers))

    def ask(self, question: Callable[[], Value]) -> Value:
        def announce(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 1:
                self.say(f"Lost touch with {self.address}; reconnecting.")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_delay(self.patience_s),
            wait=tenacity.wait_fixed(1),
            before_sleep=announce,
            sleep=self.sleep,
        )
        try:
            return retrying(question)
        except _HttpError:
            raise BatchgenError(
                f"{self.address} no longer knows the job. Submit it again to resume."
            ) from None
        except tenacity.RetryError as error:
            cause = describe(error.last_attempt.exception() or error)
            raise OutOfReach(
                f"Cannot reach the Ray Jobs API at {self.address}. {cause[:300]}\n"
                "A job that was running may still be. Submit again to attach to it."
            ) from None

    def ending_of(self, name: str) -> tuple[Outcome, str] | None:
        """Returns the job's outcome and its whole log, or None while it runs."""
        info = self.ask(lambda: self.ray.get_job_info(name))
        if not info.status.is_terminal():
            return None
        log = self.ask(lambda: self.ray.get_job_logs(name))
        if info.driver_exit_code is not None:
            return parse_outcome(log, info.driver_exit_code), log
        what = "was stopped" if info.status == "STOPPED" else f"failed: {info.message}"
        error = f"The Ray job {name} {what}\nSubmit again to resume."
        return Outcome(exit_code=1, error=error), log

    def stop(self, name: str) -> None:
        """Waits for the end, or the next submission would attach to a job on its way out."""
        self.ask(lambda: self.ray.stop_job(name))
        deadline = time.monotonic() + _STOP_WAIT_S
        while time.monotonic() < deadline:
            if self.ask(lambda: self.ray.get_job_status(name)).is_terminal():
                return
            time.sleep(0.2)


def _rays_client(shown: str) -> Any:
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

    return Client


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, _HttpError):
        return error.status != 404
    return isinstance(error, Exception) and not isinstance(error, BatchgenError)
