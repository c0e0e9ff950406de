"""Speaks to the Ray Jobs API, for the commands and for Airflow's triggerer."""

import json
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import tenacity

from batchgen import signals
from batchgen.errors import BatchgenError, UsageError, describe
from batchgen.launch.child import parse_outcome
from batchgen.launch.commands import Outcome

Value = TypeVar("Value")

# How long the cluster may be out of reach. The job itself goes on meanwhile.
PATIENCE_S = 600.0
_REQUEST_TIMEOUT_S = 60
_STOP_WAIT_S = 15
_STOP_POLL_S = 0.2
_MAX_CAUSE_CHARS = 300


class ClusterUnreachable(BatchgenError):
    """The cluster did not answer. It may later."""


class _HttpError(RuntimeError):
    """Carries the status that Ray's own client gives only as text."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}")
        self.status = status


class EndedJob(NamedTuple):
    outcome: Outcome
    log: str


class JobsClient:
    """A call that fails is tried again for up to `patience_s`. With 0, it is tried once."""

    def __init__(self, address: str, patience_s: float = 0) -> None:
        parts = urlsplit(address)
        _login, _, host = parts.netloc.rpartition("@")
        self.address = parts._replace(netloc=host).geturl()  # with no password, so safe to show
        self.patience_s = patience_s
        self.sleep: Callable[[float], None] = signals.sleep
        self.say: Callable[[str], None] = lambda line: None
        try:
            headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
        except ValueError:
            raise UsageError('RAY_JOB_HEADERS must be JSON, such as {"Name": "value"}.') from None
        client_class = _ray_client_class(self.address)
        self.ray = self.ask(lambda: client_class(address.rstrip("/"), headers=headers))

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
        except _HttpError:  # a 404, since any other is tried again
            raise BatchgenError(
                f"{self.address} no longer knows the job. Submit it again to resume."
            ) from None
        except tenacity.RetryError as error:
            cause = describe(error.last_attempt.exception() or error)
            raise ClusterUnreachable(
                f"Cannot reach the Ray Jobs API at {self.address}. {cause[:_MAX_CAUSE_CHARS]}\n"
                "A job that was running may still be. Submit again to attach to it."
            ) from None

    def ended_job(self, name: str) -> EndedJob | None:
        """Returns None while the job runs."""
        info = self.ask(lambda: self.ray.get_job_info(name))
        if not info.status.is_terminal():
            return None
        log = self.ask(lambda: self.ray.get_job_logs(name))
        if info.driver_exit_code is not None:
            return EndedJob(parse_outcome(log, info.driver_exit_code), log)
        what = "was stopped" if info.status == "STOPPED" else f"failed: {info.message}"
        error = f"The Ray job {name} {what}\nSubmit again to resume."
        return EndedJob(Outcome(exit_code=1, error=error), log)

    def stop(self, name: str) -> None:
        """Waits for the end, or the next submission would attach to a job on its way out."""
        self.ask(lambda: self.ray.stop_job(name))
        deadline = time.monotonic() + _STOP_WAIT_S
        while time.monotonic() < deadline:
            if self.ask(lambda: self.ray.get_job_status(name)).is_terminal():
                return
            time.sleep(_STOP_POLL_S)


def _ray_client_class(address: str) -> Any:
    """Returns Ray's client, with a timeout and with errors that can be told apart."""
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    # Ray prefers these to the address that it is given.
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.pop("RAY_API_SERVER_ADDRESS", None)
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):  # type: ignore[misc]
        def _do_request(self, *args: Any, **kwargs: Any) -> Any:
            kwargs.setdefault("timeout", _REQUEST_TIMEOUT_S)
            try:
                return super()._do_request(*args, **kwargs)
            except AuthenticationError:  # Ray raises this for both 401 and 403
                raise BatchgenError(
                    f"{address} refused the request. Set RAY_AUTH_MODE=token and "
                    "RAY_AUTH_TOKEN, or RAY_JOB_HEADERS for a proxy."
                ) from None

        def _raise_error(self, reply: Any) -> None:
            raise _HttpError(reply.status_code, reply.text)

    return Client


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, _HttpError):
        return error.status != 404
    return isinstance(error, Exception) and not isinstance(error, BatchgenError)
