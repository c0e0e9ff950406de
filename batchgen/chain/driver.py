"""Runs a chain's steps in order, under one lease that lasts through the gaps between them."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from batchgen.chain.checks import check_chain, naming, takes_up_failures
from batchgen.chain.stored import Ending, StoredChain, Submission
from batchgen.errors import BatchgenError, Failure, OutputBusyError
from batchgen.results.summary import Summary
from batchgen.run.heartbeat import Heartbeat
from batchgen.run.runner import Runner
from batchgen.spec.job import Job
from batchgen.state.lease import Lease
from batchgen.state.output import Output

# Takes a job, the jobs after it, and a function that must see each summary before anyone else.
RunStep = Callable[[Job, list[Job], Callable[[Summary], None]], Ending]


def run_chain(
    jobs: list[Job],
    runner: Runner,
    run_step: RunStep,
    explain: Callable[[BaseException], Failure] = Failure.of,
) -> Ending:
    """`explain` words an error that comes before the first step or between two."""
    with _Presence(jobs) as presence:
        try:
            check_chain(jobs, runner)
            presence.begin()
            ending = _run_steps(jobs, run_step, presence)
        except (Exception, KeyboardInterrupt) as error:
            failure = explain(error)
            ending = Ending(failure.exit_code, failure.message, failure.error_type)
        presence.end(ending)
        return ending


def _run_steps(jobs: list[Job], run_step: RunStep, presence: "_Presence") -> Ending:
    for number, job in enumerate(jobs, 1):
        presence.ask_if_ended()
        ending = run_step(job, later := jobs[number:], presence.see)
        if ending.exit_code == 3 and later:
            with naming(job):
                if not takes_up_failures(job, later):
                    return stopped_by_failures(job.name)
        elif ending.exit_code:
            return replace(ending, error=ending.error and f"{job.name}: {ending.error}")
    return ending


def stopped_by_failures(name: str) -> Ending:
    warning = (
        f"The jobs after {name} were not run. Retry its records, or raise its "
        "output.max_failed_fraction, and submit the chain again."
    )
    return Ending(3, warning=warning)


class _Presence(ExitStack):
    """Lets `status`, `wait` and `cancel` find the chain."""

    def __init__(self, jobs: list[Job]) -> None:
        super().__init__()
        self._jobs = jobs
        self._heartbeat: Heartbeat | None = None
        self._running: str | None = None

    def begin(self) -> None:
        self._stored = StoredChain([Output.open(job.output) for job in self._jobs])
        self._leases_before = self._stored.lease_numbers()
        # A new first job may yet be refused, and must then leave no folder behind.
        if self._stored.home.read_job():
            self._hold()

    def see(self, summary: Summary) -> None:
        heartbeat = self._heartbeat or self._hold()
        if summary.state == "running":
            if summary.output != self._running:  # a cancel during its checks starts no engine
                self._running = summary.output
                heartbeat.ask()
            heartbeat.raise_if_ended()

    def ask_if_ended(self) -> None:
        if self._heartbeat:
            self._heartbeat.ask()
            self._heartbeat.raise_if_ended()

    def end(self, ending: Ending) -> None:
        if self._heartbeat:
            with suppress(BatchgenError):  # then the steps' own summaries answer for the chain
                whole = Submission(self._leases_before, self._stored.lease_numbers(), ending)
                self._stored.write(self._number, whole)

    def _hold(self) -> Heartbeat:
        home = self._stored.home
        try:
            held = Lease.acquire(home)
        except OutputBusyError as error:
            raise OutputBusyError(f"{error} Name the same jobs.") from None
        self._number = held.number
        self._heartbeat = self.enter_context(Heartbeat(home, held, "chain"))
        self._stored.write(held.number, Submission(self._leases_before))
        return self._heartbeat
