"""Shows, waits for and cancels a chain, from storage alone. One step is a plain job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from batchgen.chain.driver import stopped_by_failures
from batchgen.chain.stored import Ending, StoredChain
from batchgen.results.status import is_alive, read_status, stored_summary
from batchgen.results.summary import Summary
from batchgen.run.cancel import cancel_run
from batchgen.run.claim import stored_takes_failed
from batchgen.run.waiting import wait_for_holders
from batchgen.state import lease
from batchgen.state.output import Output

_STATES = {0: "succeeded", 3: "completed_with_errors"}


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
    """Is the summary of the step that the chain is at, with the chain's state, code and error."""

    steps: list[Summary | NotBegun]
    error_type: str = Field("BatchgenError", exclude=True, repr=False)


def status_of(steps: Sequence[Step], *, is_known_over: bool = False) -> Summary:
    if len(steps) == 1:
        return read_status(steps[0].output, is_known_over=is_known_over)
    stored = StoredChain([step.output for step in steps])
    # The driver comes first: once it is over, what is read of its steps is final.
    holder = lease.latest_holder(stored.home)
    is_driven = not is_known_over and is_alive(holder)
    submission = stored.read(holder.number) if holder else None
    leases = stored.lease_numbers()
    summaries = [_summary_of(step, is_known_over) for step in steps]
    if not (begun := [one for one in summaries if isinstance(one, Summary)]):
        steps[0].output.require_job()
        return status_of(steps)  # it has begun this instant
    # What a step did before the chain was last submitted does not count for it.
    before = submission.leases_before if submission else [-1] * len(steps)
    reached = [
        one if isinstance(one, Summary) and now != then else None
        for one, now, then in zip(summaries, leases, before, strict=True)
    ]
    current = [begun[0], *filter(None, reached)][-1]

    def whole(summary: Summary, **changes: object) -> ChainSummary:
        return ChainSummary.model_validate(dict(summary) | changes | {"steps": summaries})

    if running := next((one for one in begun if one.state == "running"), None):
        return whole(running)
    if is_driven:
        return whole(current, state="running", exit_code=None, error=None, activity="between steps")
    if submission and submission.ending and submission.leases_after == leases:
        ending = submission.ending
    else:  # the driver died, or steps have been run without one
        place, ending = _ending_of(steps, reached)
        current = reached[place] or current
    return whole(
        current,
        state=_STATES.get(ending.exit_code, "interrupted"),
        exit_code=ending.exit_code,
        error=ending.error,
        error_type=ending.error_type,
        warnings=[*current.warnings, *filter(None, [ending.warning])],
    )


def wait_for(steps: Sequence[Step], show: Callable[[Summary], None]) -> Summary:
    """`show` sees the summary of the step that is running."""
    outputs = [step.output for step in steps]

    def look(held: list[Output]) -> None:
        for summary in filter(None, (stored_summary(one) for one in outputs if one in held)):
            show(summary)

    # The driver comes last: it holds its lease by the time that its first step lets go.
    wait_for_holders([*outputs, *_driver_of(outputs)], look)
    return status_of(steps, is_known_over=True)


def stop(steps: Sequence[Step]) -> bool:
    """Returns once nothing runs; False if nothing did."""
    outputs = [step.output for step in steps]
    driver = _driver_of(outputs)
    stopped = [cancel_run(output) for output in (*driver, *outputs)]
    if not stopped[0]:  # a new first job holds its lease a moment before the driver does
        stopped += map(cancel_run, driver)
    if not any(stopped) and not any(output.read_job() for output in outputs):
        outputs[0].require_job()
    return any(stopped)


def _driver_of(outputs: list[Output]) -> list[Output]:
    return [StoredChain(outputs).home] if len(outputs) > 1 else []


def _summary_of(step: Step, is_known_over: bool) -> Summary | NotBegun:
    if step.output.read_job() is None:
        return NotBegun(name=step.name, output=step.output.url)
    return read_status(step.output, is_known_over=is_known_over)


def _ending_of(steps: Sequence[Step], reached: list[Summary | None]) -> tuple[int, Ending]:
    """Returns the place at which `submit` would have stopped, and how."""
    for place, summary in enumerate(reached):
        later = steps[place + 1 :]
        if summary is None:
            error = f"The chain has not run {steps[place].name}. Submit the chain to go on."
            return place, Ending(1, error)
        if summary.state == "interrupted":
            return place, Ending(summary.exit_code or 1, f"{summary.name}: {summary.error}")
        if summary.exit_code == 3 and later and not any(map(_takes_failed, later)):
            is_next_run = reached[place + 1] is not None
            return place, Ending(3) if is_next_run else stopped_by_failures(summary.name)
    assert summary
    return place, Ending(summary.exit_code or 0)


def _takes_failed(step: Step) -> bool:
    state = step.output.read_job()
    return bool(state and stored_takes_failed(state))
