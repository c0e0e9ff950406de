"""Runs one engine for all the jobs on a replica, in one loop: pick, submit, settle."""

import asyncio
import logging

from batchgen.engines.base import Engine, EngineDied
from batchgen.replica.active_job import ActiveJob
from batchgen.replica.host import EngineHost
from batchgen.replica.isolation import Isolation
from batchgen.replica.senders import Senders
from batchgen.replica.shares import whole_shares
from batchgen.replica.watchdog import Watchdog

log = logging.getLogger(__name__)


class EngineLoop:
    def __init__(self, host: EngineHost) -> None:
        self.host = host
        self.jobs: list[ActiveJob] = []
        self.isolation = Isolation()
        self._has_news = asyncio.Event()

    def add(self, job: ActiveJob) -> None:
        self.jobs.append(job)
        self.wake()

    def remove(self, job: ActiveJob) -> None:
        if job in self.jobs:
            self.jobs.remove(job)
            self.isolation.forget_job(job)
            job.close()
            self.wake()

    def wake(self) -> None:
        """Has the loop go round again, once for all that happens until then."""
        self._has_news.set()

    async def run(self) -> None:
        """Runs until it is cancelled. It starts an engine whenever a job needs one."""
        while True:
            while not self.jobs:
                await self._until_news()
            try:
                await self._run_engine()
            except EngineDied as death:
                log.warning("Restarting the engine: %s", death)
                self._after_death(death)
            except Exception as error:
                for job in self.jobs:
                    job.fail_with_engine(error)
            finally:
                self._remove_failed()
                await self.host.stop()

    async def _run_engine(self) -> None:
        engine = await self.host.start(self._next_seed)
        with Senders(engine, self.wake) as senders, Watchdog(engine, self.wake) as watchdog:
            while True:
                for job, share in self._pick(engine):
                    job.submit(senders, share)
                await self._until_news()
                for job in self.jobs:
                    job.settle()
                self._remove_failed()
                watchdog.check(self.jobs)

    def _pick(self, engine: Engine) -> list[tuple[ActiveJob, int]]:
        """Returns each job with the number of requests that it may have in flight now."""
        capacity = self.isolation.ceiling.within(engine.capacity())
        admitted = self.isolation.admit(self.jobs, capacity)
        for job in self.jobs:
            job.is_held = job not in admitted
        shares = whole_shares(capacity, [job.demand() for job in self.jobs])
        # A trial gets the whole engine, so that it meets the load at which the engine died.
        return [
            (job, capacity if job.queue.trial else share)
            for job, share in zip(self.jobs, shares, strict=True)
        ]

    def _after_death(self, death: EngineDied) -> None:
        were_warm = [job for job in self.jobs if job.is_warm]
        in_flight = {}
        for job in self.jobs:
            if requests := job.leave_engine():
                in_flight[job] = requests
        # It counts for the jobs that had requests in flight, or for all if none had.
        if in_flight:
            for job in in_flight:
                job.count_death(death, while_starting=False)
        else:
            for job in self.jobs:
                job.count_death(death, while_starting=job not in were_warm)
        self.isolation.after_death(self.jobs, in_flight, str(death), self.host.start_took_s)

    def _remove_failed(self) -> None:
        failed = [job for job in self.jobs if job.failure.done()]
        for job in failed:
            self.remove(job)

    async def _next_seed(self) -> int | None:
        """The jobs on one engine have the same `engine.args`, so any of them can say."""
        for job in list(self.jobs):
            try:
                return await job.next_seed()
            except Exception as error:
                job.fail(error)
        return None

    async def _until_news(self) -> None:
        if self._has_news.is_set():
            await asyncio.sleep(0)  # the senders and the journal must get to run
        await self._has_news.wait()
        self._has_news.clear()
