"""What a running job writes and reads besides its work: the lease and the summary."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from batchgen.errors import StorageError
from batchgen.run import log_copy, periodic, summary_writer
from batchgen.state import lease
from batchgen.state.output import Output
from batchgen.storage.disk import Disk
from tests.support.in_process import Echo, submit
from tests.support.jobs import assert_each_once, make_job, prompts
from tests.support.server import WARM_UP, prompt_of

pytestmark = pytest.mark.usefixtures("virtual_clock")

DAY_S = 86_400


class Slow(Echo):
    async def send(self, request):
        await asyncio.sleep(6)
        return await super().send(request)


def test_a_summary_that_cannot_be_written_is_reported_and_the_job_goes_on(tmp_path):
    class Refusing(Disk):
        def put(self, url, data):
            if url.endswith("summary.json") and b'"in_flight"' in data:
                raise StorageError("The quota is used up.")
            super().put(url, data)

    job = make_job(tmp_path, prompts(2))
    (warning,) = submit(job, Slow, Output(job.output.path, Refusing())).warnings
    assert "The summary could not be written" in warning and "quota" in warning
    assert_each_once(job, prompts(2))


def test_a_replica_leaves_the_lease_to_a_driver_that_is_alive(tmp_path, monkeypatch):
    askers, standing = set(), lease.standing
    monkeypatch.setattr(
        lease, "standing", lambda *_: askers.add(threading.current_thread().name) or standing(*_)
    )
    submit(make_job(tmp_path, prompts(2)), Slow)
    assert askers and not any(name.startswith("storage") for name in askers)


def test_a_long_job_writes_under_thirty_thousand_versions_a_day(tmp_path, monkeypatch):
    """Each of the driver's updates takes 4 s here. Those after the first 20 minutes are counted."""
    counted, now, writes = range(1200, 1800), 0, []
    for module in (summary_writer, periodic):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now))

    class Counting(Disk):
        def put(self, url, data):
            if now in counted and "/leases/" not in url:
                writes.append(url)
            super().put(url, data)

    class Endless(Echo):
        async def send(self, request):
            while now <= counted.stop and prompt_of(request.body) != WARM_UP:
                await asyncio.sleep(1)
            return await super().send(request)

    def tick(summary):
        nonlocal now
        now += 4 * any(replica.in_flight for replica in summary.replicas)

    job = make_job(tmp_path, prompts(1))
    submit(job, Endless, output := Output(job.output.path, Counting()), tick)
    assert output.summary in writes
    # These two keep time by themselves, on threads.
    by_threads = DAY_S / lease.HEARTBEAT_S + DAY_S / log_copy.MAX_INTERVAL_S
    assert len(writes) * DAY_S / len(counted) + by_threads < 30_000
    assert lease.SILENCE_S > 2 * lease.HEARTBEAT_S  # one late beat must not lose the lease
