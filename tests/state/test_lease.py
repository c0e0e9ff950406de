"""Who may run."""

import threading
from dataclasses import replace

import pytest

from batchgen.errors import OutputBusyError
from batchgen.spec.job import OutputSpec
from batchgen.state import lease
from batchgen.state.lease import Lease, Standing
from batchgen.state.output import Output


def test_a_live_run_keeps_the_lease_and_a_silent_one_loses_it(stored, monkeypatch):
    output = stored
    monkeypatch.setattr(lease, "SILENCE_S", 1)
    first = Lease.acquire(output)
    assert first.store_honours_conditions()
    threading.Timer(0.3, first.beat).start()
    with pytest.raises(OutputBusyError):
        Lease.acquire(output)
    second = Lease.acquire(output)
    assert lease.standing(output, first.number) is Standing.SUPERSEDED
    lease.request_cancel(output, first.number)
    assert lease.standing(output, second.number) is Standing.HELD


def test_a_missing_process_proves_a_death_only_on_its_own_machine(tmp_path):
    output = Output.open(OutputSpec(path=str(tmp_path)))
    Lease.acquire(output)
    gone = replace(lease.latest_holder(output), pid=2**22 + 1)
    assert gone.is_over
    assert not replace(gone, pid_space="elsewhere").is_over
