"""Measures the CPU time that a reader and a replica spend on each record, without Ray."""

import gc
import shutil
import statistics
import time

from batchgen.engines import EngineConfig
from batchgen.pool.in_process import InProcessPipeline, InProcessPool
from batchgen.prepare.snapshots import next_update
from batchgen.prepare.work_items import run_work_item
from batchgen.run.runner import Work
from batchgen.sources.files import list_input
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from benchmarks import workloads
from benchmarks.simulated import Instant
from tests.support.jobs import make_job

_CASES = {"": {}, ", under limits": {"limits": {"max_tokens": 10**12}}}


def measure(folder, records, runs):
    workloads.short_records(folder / "in", records)
    gc.set_threshold(50_000)  # as on Ray
    costs = {"A reader": [], **{f"A replica{case}": [] for case in _CASES}}
    for _ in range(runs):
        for case, sections in _CASES.items():
            job = make_job(folder, **sections)
            output = Output.open(job.output)
            costs["A reader"].append(_cpu_seconds(_read, job, output))
            costs[f"A replica{case}"].append(_cpu_seconds(_answer, job, output))
            assert Ledger(output).tally.ok == records
            shutil.rmtree(output.url)
    for name, seconds in costs.items():
        print(f"{name}: {statistics.median(seconds) / records * 1e6:.1f} µs for each record")


def _cpu_seconds(function, *arguments):
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def _read(job, output):
    files = list_input(job.input, job.output)
    output.add_snapshot(next_update(Ledger(output), files, job, sync=False).snapshot)
    ledger = Ledger(output)
    for item in ledger.preparation.ready_items():
        for _ in run_work_item(job, output, ledger.scope, item):
            pass


def _answer(job, output):
    """The scheduler's share counts too, since it runs in this process."""
    ledger = Ledger(output)
    work = Work(job, None, 0, ledger.scope, list(ledger.pending.values()), expects_tasks=False)
    with (
        InProcessPool(EngineConfig(job), Instant) as pool,
        InProcessPipeline(pool, work, output) as pipeline,
    ):
        pipeline.start_replicas()
        for update in pipeline.updates():
            assert not update.failure, update.failure
            if update.is_finished:
                break
        pipeline.stop()
