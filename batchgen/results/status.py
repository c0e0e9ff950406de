"""Makes a job's summary, from storage alone."""

import time
from datetime import UTC, datetime

import pydantic

from batchgen.results.summary import Cuts, Ordering, Records, RoundSummary, Summary, Timings, Tokens
from batchgen.state import lease
from batchgen.state.documents import JobState
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.tally import Tally

# `status` only shows this, so comparing two machines' clocks does no harm there.
PRESUMED_DEAD_S = 30


def is_alive(holder: lease.Holder | None) -> bool:
    return bool(holder and not holder.is_over and time.time() - holder.beat_at < PRESUMED_DEAD_S)


def read_status(output: Output, *, is_known_over: bool = False) -> Summary:
    state = output.require_job()
    holder = lease.latest_holder(output)
    alive = not is_known_over and is_alive(holder)
    stored = stored_summary(output)
    # A run writes its last summary before it lets go of the lease.
    if stored and (alive or (holder and holder.released and stored.state != "running")):
        return stored
    summary = stored or first_summary(output, state)
    if alive:
        return summary
    ledger = Ledger(output)
    summary = with_counts(summary, ledger)
    if summary.state != "running" and not (ledger.has_work or ledger.stale):
        return summary
    timings = summary.timings.model_copy(update={"time_left_s": None})
    error = "The run ended without a word. Submit the job again to resume it."
    ended = {
        "state": "interrupted",
        "exit_code": 1,
        "activity": None,
        "replicas": [],
        "trouble": None,
    }
    return summary.model_copy(update=ended | {"error": error, "timings": timings})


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
    tally = Tally.sum([ledger.tally, unpublished or Tally()])
    left_in_round = ledger.left_in_round()
    return summary.model_copy(
        update={
            "records": Records(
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
                repeated_ids=summary.records.repeated_ids,
            ),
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
            "error_examples": dict(sorted(tally.examples.items())),
            "tokens": Tokens(
                prompt=tally.prompt_tokens,
                completion=tally.completion_tokens,
                cached=tally.cached_tokens,
            ),
            "cache_hit_rate": tally.cached_tokens / tally.prompt_tokens
            if tally.prompt_tokens
            else None,
            "rounds": [
                RoundSummary(
                    round=round_.number,
                    truncated=round_.selection.truncated,
                    invalid=round_.selection.invalid,
                    params=round_.selection.params,
                    records=sum(round_.tasks.values()),
                    pending=left_in_round if round_ is ledger.rounds[-1] else 0,
                )
                for round_ in ledger.rounds
            ],
        }
    )


def _ordering(ledger: Ledger) -> Ordering | None:
    snapshot = next((one for one in reversed(ledger.snapshots) if one.groups), None)
    if snapshot is None:
        return None
    if (saving := ledger.preparation.saving(snapshot)) is not None:
        return Ordering(mode=snapshot.order, saving=saving, is_estimate=False)
    return Ordering(mode=snapshot.order, saving=snapshot.estimated_saving)
