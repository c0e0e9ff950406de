"""Makes a job's summary, from storage alone."""

import time
from dataclasses import asdict, replace
from datetime import UTC, datetime

import pydantic

from batchgen.results.cascade import cascade_summary
from batchgen.results.summary import (
    Cuts,
    ErrorExample,
    Ordering,
    Records,
    RoundSummary,
    Summary,
    Timings,
    Tokens,
)
from batchgen.state import lease
from batchgen.state.documents import JobState
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.tally import Tally

# A run whose lease is this old is shown as dead. That compares two machines' clocks, which does no
# harm where nothing is written.
PRESUMED_DEAD_S = 30


def is_alive(holder: lease.Holder | None) -> bool:
    if holder is None or holder.is_over:
        return False
    return time.time() - holder.beat_at < PRESUMED_DEAD_S


def read_status(output: Output, *, is_known_over: bool = False) -> Summary:
    state = output.require_job()
    holder = lease.latest_holder(output)
    is_running = not is_known_over and is_alive(holder)
    stored = stored_summary(output)
    if is_running:
        return stored or first_summary(output, state)
    # A run writes its last summary before it releases the lease.
    is_released = holder is not None and holder.released
    if is_released and stored and stored.state != "running":
        return stored
    # The run was killed, so its summary may be behind.
    ledger = Ledger(output)
    summary = with_counts(stored or first_summary(output, state), ledger)
    if summary.state == "running" or ledger.has_work or ledger.stale:
        return as_interrupted(summary)
    return summary


def as_interrupted(summary: Summary) -> Summary:
    """Returns the summary of a run that was killed."""
    return summary.model_copy(
        update={
            "state": "interrupted",
            "exit_code": 1,
            "error": "The run ended without a word. Submit the job again to resume it.",
            "activity": None,
            "replicas": [],
            "trouble": None,
            "limit_forecasts": [],
            "timings": summary.timings.model_copy(update={"time_left_s": None}),
        }
    )


def stored_summary(output: Output) -> Summary | None:
    try:
        return Summary.model_validate_json(output.storage.read(output.summary) or b"")
    except pydantic.ValidationError:  # it can be made again
        return None


def first_summary(output: Output, state: JobState) -> Summary:
    return Summary(
        name=output.url.rpartition("/")[2],
        state="running",
        output=output.url,
        model=state.settings["model.name"],
        model_revision=state.model_revision,
        timings=Timings(
            started_at=datetime.fromisoformat(state.created_at), updated_at=datetime.now(UTC)
        ),
    )


def with_counts(summary: Summary, ledger: Ledger, unpublished: Tally | None = None) -> Summary:
    """Returns the summary with the ledger's counts, plus those of rows that are in no part yet."""
    tally = Tally.sum([ledger.tally, unpublished or Tally()])
    cache_hit_rate = tally.cached_tokens / tally.prompt_tokens if tally.prompt_tokens else None
    cascade = None
    if ledger.cascade:
        cascade = cascade_summary(ledger.cascade, tally, summary.cascade)
    return summary.model_copy(
        update={
            "records": _records(ledger, tally, summary.records),
            "cascade": cascade,
            "cuts": Cuts(
                by_context=tally.cut_by_context,
                failed_by_limit=tally.failed_by_limit,
                failed_by_context=tally.failed_by_context,
                longest=tally.longest_cut,
                tokens=tally.cut_tokens,
            ),
            "input_fully_read": ledger.preparation.is_fully_read,
            "ordering": _ordering(ledger),
            "errors": dict(sorted(tally.errors.items())),
            "error_examples": _error_examples(tally, summary.error_examples),
            "tokens": Tokens(
                prompt=tally.prompt_tokens,
                completion=tally.completion_tokens,
                cached=tally.cached_tokens,
            ),
            "cache_hit_rate": cache_hit_rate,
            "rounds": _rounds(ledger),
        }
    )


def _records(ledger: Ledger, tally: Tally, earlier: Records) -> Records:
    """The counts that only the end of a run makes are taken from the `earlier` ones."""
    return Records(
        total=ledger.total_records,
        ok=tally.ok,
        invalid=tally.invalid,
        failed=tally.failed,
        pending=max(0, ledger.total_records - tally.records),
        truncated=tally.truncated,
        deduplicated=tally.deduplicated,
        failed_upstream=sum(origin.not_ok for origin in ledger.origins.values()),
        cut_upstream=sum(origin.left_out for origin in ledger.origins.values()),
        without_items=ledger.without_items,
        repeated_ids=earlier.repeated_ids,
        by_earlier_code=earlier.by_earlier_code,
    )


def _error_examples(tally: Tally, earlier: dict[str, ErrorExample]) -> dict[str, ErrorExample]:
    """An example that has not changed keeps the sheet's row that was found for it."""
    examples = {}
    for code, counted in sorted(tally.examples.items()):
        example = ErrorExample(**asdict(counted))
        is_unchanged = code in earlier and replace(earlier[code], sheet_row=None) == example
        examples[code] = earlier[code] if is_unchanged else example
    return examples


def _rounds(ledger: Ledger) -> list[RoundSummary]:
    return [
        RoundSummary(
            round=round_.number,
            truncated=round_.selection.truncated,
            invalid=round_.selection.invalid,
            params=round_.selection.params,
            where=round_.selection.where,
            fresh=round_.selection.fresh,
            records=sum(round_.tasks.values()),
            pending=ledger.left_in_round() if round_ is ledger.rounds[-1] else 0,
        )
        for round_ in ledger.rounds
    ]


def _ordering(ledger: Ledger) -> Ordering | None:
    """Describes the latest snapshot that added files."""
    with_files = [snapshot for snapshot in ledger.snapshots if snapshot.groups]
    if not with_files:
        return None
    snapshot = with_files[-1]
    counted_saving = ledger.preparation.saving(snapshot)
    if counted_saving is not None:
        return Ordering(mode=snapshot.order, saving=counted_saving, is_estimate=False)
    return Ordering(mode=snapshot.order, saving=snapshot.estimated_saving)
