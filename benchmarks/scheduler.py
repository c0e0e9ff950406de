"""Measures the scheduler's actor and the driver's loop, both real, under simulated replicas.

A simulated replica is a coroutine that makes a real replica's calls through Ray. It has no engine,
no storage and no actor of its own, so Ray's cost of holding an actor is left out.
"""

import asyncio
import os
import random
import statistics
import threading
import time
from dataclasses import replace

import psutil

from batchgen.launch.session import Session
from batchgen.results.status import first_summary
from batchgen.results.summary import ReplicaStatus
from batchgen.run.account import Account
from batchgen.run.progress import Progress
from batchgen.run.runner import Work
from batchgen.scheduler.messages import Report
from batchgen.state.documents import InputFile, JobState, Manifest, Snapshot, TaskRef
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.tally import PartInfo, Tally
from tests.support.jobs import make_job

SIZES = (100, 1000)
TASK_S, TASK_RECORDS = 10, 1000
_RAY_DATA_SIZE = 100


def compare(folder, seconds, against_ray_data, runs):
    with Session(None) as session:
        session.connect()
        medians = {}
        for size in SIZES:
            found = _measure(folder / str(size), size, seconds, runs)
            rate, scheduler, driver = map(statistics.median, zip(*found, strict=True))
            medians[size] = scheduler + driver
            print(
                f"{size:,} SIMULATED replicas: {rate:.1f} tasks a second. Cores: {scheduler:.3f} "
                f"for the scheduler, {driver:.3f} for the driver",
                flush=True,
            )
        print(f"Ratio: {medians[SIZES[1]] / medians[SIZES[0]]:.1f}", flush=True)
        if against_ray_data:
            found = _measure_ray_data(_RAY_DATA_SIZE, seconds, runs)
            rate, driver = map(statistics.median, zip(*found, strict=True))
            print(
                f"Ray Data alone, {_RAY_DATA_SIZE} SIMULATED replicas: {rate:.1f} tasks a second. "
                f"Cores: {driver:.3f} for the driver, or {1000 * driver / rate:.0f} ms a task"
            )


def _measure(folder, size, seconds, runs):
    import ray

    from batchgen.pool.pipeline import open_run
    from batchgen.pool.pool import start_dispatcher

    folder.mkdir()
    job = make_job(folder)
    output = Output.open(job.output)
    output.add_snapshot(Snapshot(1, [[InputFile("in", 1, "")]], 1, "auto", {}))
    count = size * (seconds * runs // TASK_S + 40)
    tasks = [TaskRef(f"0001-{n:07}", "only", TASK_RECORDS) for n in range(count)]
    output.add_manifest(Manifest(1, 0, 0, tasks, {0: count * TASK_RECORDS}, None))
    ledger = Ledger(output)
    state = JobState(1, {"model.name": "m"}, None, "2000-01-01T00:00:00+00:00")
    progress = Progress(job, first_summary(output, state), Account(job, output, 1, ledger.tally, 0))
    scheduler = start_dispatcher()
    open_run(scheduler, "run", Work(job, None, 1, ledger.scope, tasks, False), size)
    process = psutil.Process(ray.get(scheduler.__ray_call__.remote(lambda _: os.getpid())))
    pool = ray.remote(_SimulatedPool).options(num_cpus=0).remote()
    ray.get(pool.start.remote(scheduler, size))

    def follow(span_s):
        deadline = time.monotonic() + span_s
        while time.monotonic() < deadline:
            update = ray.get(scheduler.call.remote("run", "next_update"))
            for name, part in update.parts.items():
                ledger.add_part(name, part)
            summary = progress.running(ledger, update)
        assert len(summary.replicas) == size

    follow(TASK_S + 3)
    counters = (lambda: len(ledger.parts), lambda: _cpu_s(process), time.process_time)
    found = [_rates(counters, lambda: follow(seconds)) for _ in range(runs)]
    ray.get(scheduler.call.remote("run", "stop", 0))
    ray.kill(pool)
    ray.kill(scheduler)
    return found


class _SimulatedPool:
    async def start(self, actor, size):
        from batchgen.pool.actor import remote_dispatcher
        from batchgen.replica.replica import scheduler_of

        scheduler = scheduler_of(remote_dispatcher(actor), "run")
        self._replicas = [asyncio.create_task(_simulate(scheduler, str(n))) for n in range(size)]


async def _simulate(scheduler, name):
    status, tally = ReplicaStatus(name, state="running", in_flight=64), Tally(ok=TASK_RECORDS)
    report = Report(status)

    async def keep_reporting():
        while True:
            await asyncio.sleep((await scheduler.report(report)).next_report_s)

    await asyncio.sleep(random.uniform(0, TASK_S))
    await scheduler.join(name, None, report)
    async with asyncio.TaskGroup() as group:
        group.create_task(keep_reporting())
        group.create_task(scheduler.until_dismissed(name))
        while assignment := await scheduler.take(name, 8):
            report = Report(status, {assignment.task.name: tally}, latency_s=1)
            await asyncio.sleep(TASK_S)
            status = replace(status, records=status.records + TASK_RECORDS)
            await scheduler.done(assignment.task.name, PartInfo(1, 0, tally), Report(status))


def _measure_ray_data(size, seconds, runs):
    """Gives Ray Data a task in each row and two calls for each replica, all on four actors."""
    import ray

    from batchgen.pool.execution import configure_ray_data

    def rows(batch):
        yield from ({"id": [n]} for n in range(size * (seconds * runs // TASK_S + 10)))

    class Sleeper:
        def __call__(self, batch):
            time.sleep(2 * TASK_S * random.uniform(0.5, 1.5))
            return batch

    configure_ray_data()
    ray.data.DataContext.get_current().memory_usage_poll_interval_s = None
    pool = ray.data.ActorPoolStrategy(
        size=4,
        max_tasks_in_flight_per_actor=size // 2,
        max_concurrent_calls_per_actor=size // 2,
        enable_true_multi_threading=True,
    )
    tasks = ray.data.range(1).map_batches(rows, batch_size=1, num_cpus=0.5)
    dataset = tasks.map_batches(Sleeper, batch_size=1, compute=pool, num_cpus=0)
    done = []

    def consume():
        for _ in dataset.iter_internal_ref_bundles():
            done.append(None)

    threading.Thread(target=consume, daemon=True).start()
    while len(done) < size:
        time.sleep(0.5)
    counters = (lambda: len(done), time.process_time)
    return [_rates(counters, lambda: time.sleep(seconds)) for _ in range(runs)]


def _rates(counters, wait):
    """Returns how fast each counter grows while `wait` runs."""
    began, before = time.monotonic(), [read() for read in counters]
    wait()
    span = time.monotonic() - began
    return [(read() - first) / span for read, first in zip(counters, before, strict=True)]


def _cpu_s(process):
    return sum(process.cpu_times()[:2])
