"""Runs a chain's steps in order, under one lease that lasts through the gaps between them."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from batchgen import signals
from batchgen.chain.checks import check_chain, naming, takes_up_failures
from batchgen.chain.stored import Ending, StoredChain, Submission
from batchgen.errors import BatchgenError, Failure, OutputBusyError
from batchgen.results.summary import TOO_MANY_NOT_OK, Summary
from batchgen.run.heartbeat import Heartbeat
from batchgen.run.runner import Runner
from batchgen.spec.job import Job
from batchgen.state.lease import Lease
from batchgen.state.output import Output

# Takes a job, the jobs after it, and a function that must see each summary before anyone else.
RunStep = Callable[[Job, list[Job], Callable[[Summary], None]], Ending]


def run_chain(jobs: list[Job], runner: Runner, run_step: RunStep) -> Ending:
    with _ChainLease(jobs) as chain_lease:
        try:
            check_chain(jobs, runner)
            chain_lease.begin()
            ending = _run_steps(jobs, run_step, chain_lease)
        except (Exception, KeyboardInterrupt) as error:
            failure = Failure.of(signals.cause_of(error))
            ending = Ending(failure.exit_code, failure.message, failure.error_type)
        chain_lease.end(ending)
        return ending


def _run_steps(jobs: list[Job], run_step: RunStep, chain_lease: "_ChainLease") -> Ending:
    for position, job in enumerate(jobs):
        later = jobs[position + 1 :]
        chain_lease.raise_if_ended()
        ending = run_step(job, later, chain_lease.on_summary)
        if ending.exit_code == TOO_MANY_NOT_OK and later:
            with naming(job):
                if not takes_up_failures(job, later):
                    return stopped_by_failures(job.name)
        elif ending.exit_code:
            if ending.error:
                return replace(ending, error=f"{job.name}: {ending.error}")
            return ending
    return ending


def stopped_by_failures(name: str) -> Ending:
    warning = (
        f"The jobs after {name} were not run. Retry its records, or raise its "
        "output.max_failed_fraction, and submit the chain again."
    )
    return Ending(TOO_MANY_NOT_OK, warning=warning)


class _ChainLease(ExitStack):
    """Holds the chain's own lease, by which `status`, `wait` and `cancel` find the chain."""

    def __init__(self, jobs: list[Job]) -> None:
        super().__init__()
        self._jobs = jobs
        self._heartbeat: Heartbeat | None = None
        self._running_output: str | None = None

    def begin(self) -> None:
        self._stored = StoredChain([Output.open(job.output) for job in self._jobs])
        self._leases_before = self._stored.lease_numbers()
        # A new first job may yet be refused, and must then leave no folder behind. For such a job
        # the lease is taken at its first summary.
        if self._stored.home.read_job():
            self._acquire()

    def on_summary(self, summary: Summary) -> None:
        heartbeat = self._heartbeat or self._acquire()
        if summary.state != "running":
            return
        if summary.output != self._running_output:
            self._running_output = summary.output
            heartbeat.refresh()  # so that a cancel during the step's checks starts no engine
        heartbeat.raise_if_ended()

    def raise_if_ended(self) -> None:
        if self._heartbeat:
            self._heartbeat.refresh()
            self._heartbeat.raise_if_ended()

    def end(self, ending: Ending) -> None:
        if self._heartbeat:
            with suppress(BatchgenError):  # then `status` goes by the steps' own summaries
                submission = Submission(self._leases_before, self._stored.lease_numbers(), ending)
                self._stored.write(self._number, submission)

    def _acquire(self) -> Heartbeat:
        home = self._stored.home
        try:
            held = Lease.acquire(home)
        except OutputBusyError as error:
            raise OutputBusyError(f"{error} Name the same jobs.") from None
        self._number = held.number
        self._heartbeat = self.enter_context(Heartbeat(home, held, "chain"))
        self._stored.write(held.number, Submission(self._leases_before))
        return self._heartbeat
