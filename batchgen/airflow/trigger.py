"""Waits for a Ray job in Airflow's triggerer.

It asks the Jobs API and not the output folder, since a job that never starts writes nothing there.
Ray's own client blocks, so this speaks the REST API.
"""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
import tenacity
from airflow.triggers.base import BaseTrigger, TriggerEvent

from batchgen.errors import BatchgenError, describe
from batchgen.launch.child import parse_outcome
from batchgen.launch.commands import Outcome
from batchgen.launch.jobs_api import PATIENCE_S

_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=60)
_STOP_WAIT_S = 15
_PASSING_TROUBLE = (aiohttp.ClientError, TimeoutError)


class RayJobTrigger(BaseTrigger):  # type: ignore[misc]
    """Its event is the job's Outcome. At `deadline`, a Unix time, it stops the job."""

    def __init__(
        self, address: str, ray_job_id: str, poll_interval: float, deadline: float | None = None
    ) -> None:
        super().__init__()
        self.address = address
        self.ray_job_id = ray_job_id
        self.poll_interval = poll_interval
        self.deadline = deadline

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("address", "ray_job_id", "poll_interval", "deadline")
        return f"{__name__}.RayJobTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            outcome = await self._outcome()
        except BatchgenError as error:
            outcome = Outcome.of_error(error)
        yield TriggerEvent(outcome.model_dump(mode="json"))

    async def on_kill(self) -> None:
        """Airflow calls this when a user clears or marks the task, never on its own restart."""
        await self._stop()

    async def _outcome(self) -> Outcome:
        while (info := await self._ask("GET"))["status"] not in _ENDED:
            if self.deadline and time.time() > self.deadline:
                await self._stop()
                raise BatchgenError(f"The Ray job {self.ray_job_id} ran past execution_timeout.")
            await asyncio.sleep(self.poll_interval)
        if info.get("driver_exit_code") is None:
            what = "was stopped." if info["status"] == "STOPPED" else f"failed: {info['message']}"
            raise BatchgenError(f"The Ray job {self.ray_job_id} {what}")
        return parse_outcome((await self._ask("GET", "/logs"))["logs"], info["driver_exit_code"])

    async def _stop(self) -> None:
        """Waits for the end, or the next try would attach to a job that is on its way out."""
        await self._ask("POST", "/stop")
        limit = time.monotonic() + _STOP_WAIT_S
        while (await self._ask("GET"))["status"] not in _ENDED and time.monotonic() < limit:
            await asyncio.sleep(0.5)

    async def _ask(self, method: str, suffix: str = "") -> Any:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_PASSING_TROUBLE),
            stop=tenacity.stop_after_delay(PATIENCE_S),
            wait=tenacity.wait_fixed(min(self.poll_interval, 5)),
            reraise=True,
        )
        try:
            return await retrying(self._ask_once, method, suffix)
        except _PASSING_TROUBLE as error:
            raise BatchgenError(
                f"Cannot reach the Ray Jobs API at {self.address}. {describe(error)}\n"
                "The job may still be running. The next try attaches to it."
            ) from None

    async def _ask_once(self, method: str, suffix: str) -> Any:
        url = f"{self.address.rstrip('/')}/api/jobs/{self.ray_job_id}{suffix}"
        async with aiohttp.request(
            method, url, headers=_headers(), timeout=_REQUEST_TIMEOUT
        ) as response:
            if response.status in (401, 403):
                raise BatchgenError(
                    f"{self.address} refused the triggerer. Give it the same "
                    "RAY_AUTH_MODE, RAY_AUTH_TOKEN and RAY_JOB_HEADERS as the workers."
                )
            if response.status == 404:
                raise BatchgenError(f"{self.address} no longer knows {self.ray_job_id}.")
            response.raise_for_status()
            return await response.json()


def _headers() -> dict[str, str]:
    """Takes the headers from the same places as Ray's own client does."""
    headers: dict[str, str] = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
    if os.environ.get("RAY_AUTH_MODE", "").lower() != "token":
        return headers
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    token = os.environ.get("RAY_AUTH_TOKEN") or (file.read_text() if file.is_file() else "")
    if token and "authorization" not in map(str.lower, headers):
        headers["Authorization"] = f"Bearer {token.strip()}"
    return headers
