"""Works out the most that a job can spend, if each record takes one try."""

from batchgen.jsontext import JsonObject
from batchgen.planning.cascade import cheap_ceiling
from batchgen.planning.report import CascadePlan
from batchgen.planning.totals import Totals
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import Job
from batchgen.state.spending import Spending, amount, limits_reached


def add_to_ceiling(
    totals: Totals, kind: str, body: JsonObject, times: int, prompt_tokens: int, room: int | None
) -> None:
    """Adds a request that is sent so many `times`. The context has `room` tokens for its answer."""
    totals.max_prompt_tokens += prompt_tokens * times
    bounds = [bound for bound in (KINDS[kind].answer_tokens(body), room) if bound is not None]
    if bounds:
        answer_tokens = max(0, min(bounds))
        totals.max_completion_tokens += answer_tokens * KINDS[kind].answer_count(body) * times
    else:
        totals.unbounded += times


def ceiling(
    job: Job, totals: Totals, has_tokenizer: bool, cascade: CascadePlan | None = None
) -> tuple[Spending | None, list[str]]:
    """Returns the most that the job can spend, if that is known, and warnings about it."""
    maximum = Spending(totals.max_prompt_tokens, totals.max_completion_tokens)
    if cascade and cascade.sampled:  # at worst, both models answer every record
        maximum += cheap_ceiling(job, totals, cascade.task)
    warnings = _limit_warnings(job, maximum)
    if totals.recordings or job.request.program:  # their tokens cannot be counted
        return None, warnings
    if job.engine.price_per_million_tokens or job.limits.max_tokens is not None:
        if totals.unbounded:
            warnings.append(
                f"Nothing bounds the cost of {totals.unbounded:,} requests. "
                "Set request.params.max_tokens."
            )
        elif not has_tokenizer:
            warnings.append(
                "With no tokenizer, `At most` counts each byte of a request as a token. "
                "English text has about a quarter as many tokens as bytes."
            )
    if totals.unbounded:
        return None, warnings
    return maximum, warnings


def _limit_warnings(job: Job, maximum: Spending) -> list[str]:
    reached = limits_reached(job, maximum)
    warnings = []
    for key in ("max_tokens", "max_cost"):
        limit = getattr(job.limits, key)
        if key in reached and reached[key] > limit:
            warnings.append(
                f"The job may reach {amount(reached[key])}, which is over limits.{key} "
                f"({amount(limit)}). It would then stop before its end."
            )
    return warnings
