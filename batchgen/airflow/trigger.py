"""Waits for a Ray job in Airflow's triggerer.

It asks the Jobs API and not the output folder, since a job that never starts writes nothing there.
The client blocks, so each question takes a thread, and the pauses between them take none.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import tenacity
from airflow.triggers.base import BaseTrigger, TriggerEvent

from batchgen.errors import BatchgenError
from batchgen.launch.commands import Outcome
from batchgen.launch.jobs_client import PATIENCE_S, ClusterUnreachable, JobsClient

Value = TypeVar("Value")

_MAX_RECONNECT_PAUSE_S = 5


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
        await self._ask(JobsClient.stop)

    async def _outcome(self) -> Outcome:
        while not (ended := await self._ask(JobsClient.ended_job)):
            if self.deadline and time.time() > self.deadline:
                await self._ask(JobsClient.stop)
                raise BatchgenError(f"The Ray job {self.ray_job_id} ran past execution_timeout.")
            await asyncio.sleep(self.poll_interval)
        return ended.outcome

    async def _ask(self, question: Callable[[JobsClient, str], Value]) -> Value:
        def connect_and_ask() -> Value:
            return question(JobsClient(self.address), self.ray_job_id)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(ClusterUnreachable),
            stop=tenacity.stop_after_delay(PATIENCE_S),
            wait=tenacity.wait_fixed(min(self.poll_interval, _MAX_RECONNECT_PAUSE_S)),
            reraise=True,
        )
        return await retrying(asyncio.to_thread, connect_and_ask)
