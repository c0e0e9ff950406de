"""Shows, waits for and cancels a chain, from storage alone. A single step is a plain job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from batchgen.chain.driver import stopped_by_failures
from batchgen.chain.stored import Ending, StoredChain, Submission
from batchgen.results.status import is_alive, read_status, stored_summary
from batchgen.results.summary import TOO_MANY_NOT_OK, Summary, state_after
from batchgen.run.cancel import cancel_run
from batchgen.run.claim import stored_takes_failed
from batchgen.run.waiting import wait_for_holders
from batchgen.sources.job_results import output_named_by
from batchgen.state import lease
from batchgen.state.input_paths import stored_input
from batchgen.state.output import Output


@dataclass(frozen=True)
class Step:
    name: str
    output: Output


class NotBegun(BaseModel):
    """Stands for a step whose output holds no job yet."""

    name: str
    state: Literal["not_begun"] = "not_begun"
    exit_code: None = None
    output: str


class ChainSummary(Summary):
    """Holds the current step's summary, with the chain's own state, exit code and error."""

    steps: list[Summary | NotBegun]
    error_type: str = Field("BatchgenError", exclude=True, repr=False)
    is_chain: bool = Field(True, exclude=True, repr=False)  # or else they are unrelated jobs


def status_of(steps: Sequence[Step], *, is_known_over: bool = False) -> Summary:
    if len(steps) == 1:
        return read_status(steps[0].output, is_known_over=is_known_over)
    stored = StoredChain([step.output for step in steps])
    # The driver's lease is read first: once the driver is over, its steps no longer change.
    holder = lease.latest_holder(stored.home)
    is_driver_alive = not is_known_over and is_alive(holder)
    submission = stored.read(holder.number) if holder else None
    leases = stored.lease_numbers()
    summaries = [_summary_of(step, is_known_over) for step in steps]
    begun = [summary for summary in summaries if isinstance(summary, Summary)]
    if not begun:
        steps[0].output.require_job()  # raises, unless the job has begun just now
        return status_of(steps)
    are_linked = is_chain(steps)

    def of_chain(summary: Summary, **changes: object) -> ChainSummary:
        fields = dict(summary) | changes | {"steps": summaries, "is_chain": are_linked}
        return ChainSummary.model_validate(fields)

    for summary in begun:
        if summary.state == "running":
            return of_chain(summary)
    reached = _reached_steps(summaries, leases, submission)
    current = next((summary for summary in reversed(reached) if summary), begun[0])
    if is_driver_alive:
        return of_chain(
            current, state="running", exit_code=None, error=None, activity="between steps"
        )
    if submission and submission.ending and submission.leases_after == leases:
        ending = submission.ending
    else:  # the driver died, or steps have been run without one
        position, ending = _ending_of(steps, reached, are_linked)
        current = reached[position] or current
    warnings = list(current.warnings)
    if ending.warning:
        warnings.append(ending.warning)
    return of_chain(
        current,
        state=state_after(ending.exit_code),
        exit_code=ending.exit_code,
        error=ending.error,
        error_type=ending.error_type,
        warnings=warnings,
    )


def is_chain(steps: Sequence[Step]) -> bool:
    """Tells whether the jobs were submitted together, or one has read another's results."""
    outputs = [step.output for step in steps]
    if len(outputs) == 1:
        return False
    if lease.latest_holder(StoredChain(outputs).home):
        return True
    urls = {output.url for output in outputs}
    for output in outputs:
        source = stored_input(output)
        if source and not urls.isdisjoint([*source.paths, *map(output_named_by, source.paths)]):
            return True
    return False


def wait_for(steps: Sequence[Step], show: Callable[[Summary], None]) -> Summary:
    """`show` sees the summary of the step that is running."""
    outputs = [step.output for step in steps]

    def show_running(held: list[Output]) -> None:
        for output in outputs:
            if output not in held:
                continue
            if summary := stored_summary(output):
                show(summary)

    watched = list(outputs)
    if len(steps) > 1:
        # The driver comes last: it holds its lease by the time that its first step releases one.
        watched.append(StoredChain(outputs).home)
    wait_for_holders(watched, show_running)
    return status_of(steps, is_known_over=True)


def stop(steps: Sequence[Step]) -> bool:
    """Returns once nothing runs: True if it has stopped anything."""
    outputs = [step.output for step in steps]
    stopped = _cancel_chain(outputs) if len(outputs) > 1 else cancel_run(outputs[0])
    if not stopped and not any(output.read_job() for output in outputs):
        outputs[0].require_job()  # raises
    return stopped


def _cancel_chain(outputs: list[Output]) -> bool:
    driver = StoredChain(outputs).home
    driver_stopped = cancel_run(driver)
    steps_stopped = [cancel_run(output) for output in outputs]
    if not driver_stopped:  # a new first job holds its lease a moment before the driver does
        driver_stopped = cancel_run(driver)
    return driver_stopped or any(steps_stopped)


def _summary_of(step: Step, is_known_over: bool) -> Summary | NotBegun:
    if step.output.read_job() is None:
        return NotBegun(name=step.name, output=step.output.url)
    return read_status(step.output, is_known_over=is_known_over)


def _reached_steps(
    summaries: list[Summary | NotBegun], leases: list[int], submission: Submission | None
) -> list[Summary | None]:
    """Returns None for each step that has not run since the chain was last submitted."""
    reached: list[Summary | None] = []
    for position, summary in enumerate(summaries):
        has_run = submission is None or leases[position] != submission.leases_before[position]
        if has_run and isinstance(summary, Summary):
            reached.append(summary)
        else:
            reached.append(None)
    return reached


def _ending_of(
    steps: Sequence[Step], reached: list[Summary | None], are_linked: bool
) -> tuple[int, Ending]:
    """Returns the position at which `submit` would have stopped, and how."""
    for position, summary in enumerate(reached):
        later = steps[position + 1 :]
        if summary is None:
            name = steps[position].name
            if are_linked:
                error = f"The chain has not run {name}. Submit the chain to go on."
            else:
                error = f"{name} has not begun. Submit it first."
            return position, Ending(1, error)
        if summary.state == "interrupted":
            return position, Ending(summary.exit_code or 1, f"{summary.name}: {summary.error}")
        if summary.exit_code == TOO_MANY_NOT_OK and later and not any(map(_takes_failed, later)):
            if are_linked and reached[position + 1] is None:
                return position, stopped_by_failures(summary.name)
            return position, Ending(TOO_MANY_NOT_OK)
    assert summary
    return position, Ending(summary.exit_code or 0)


def _takes_failed(step: Step) -> bool:
    state = step.output.read_job()
    return state is not None and stored_takes_failed(state)
