"""Works out the most that a job can spend, if each record takes one try."""

from collections import Counter

from batchgen.jsontext import JsonObject
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import Job
from batchgen.state.spending import Spending, amount, limits_reached


def count_request(
    totals: Counter[str], kind: str, body: JsonObject, times: int, prompt: int, room: int | None
) -> None:
    """Adds a request that is sent so many `times`. The context leaves its answer `room`."""
    bounds = [most for most in (KINDS[kind].answer_tokens(body), room) if most is not None]
    totals["most_prompt"] += prompt * times
    if bounds:
        totals["most_completion"] += max(0, min(bounds)) * KINDS[kind].answer_count(body) * times
    else:
        totals["unbounded"] += times


def ceiling(job: Job, totals: Counter[str], counted: bool) -> tuple[Spending | None, list[str]]:
    """Returns the most, unless some answers have no bound, and warnings about it."""
    most = Spending(totals["most_prompt"], totals["most_completion"])
    reached = limits_reached(job, most)
    warnings = [
        f"The job may reach {amount(reached[key])}, which is over limits.{key} "
        f"({amount(getattr(job.limits, key))}). It would then stop before its end."
        for key in ("max_tokens", "max_cost")
        if reached.get(key, 0) > (getattr(job.limits, key) or 0)
    ]
    if totals["recordings"] or job.request.program:  # their tokens cannot be counted
        return None, warnings
    if job.engine.price_per_million_tokens or job.limits.max_tokens is not None:
        if totals["unbounded"]:
            warnings.append(
                f"Nothing bounds the cost of {totals['unbounded']:,} requests. "
                "Set request.params.max_tokens."
            )
        elif not counted:
            warnings.append(
                "With no tokenizer, the most takes each byte of a request for a token. "
                "English text has about a quarter as many."
            )
    return None if totals["unbounded"] else most, warnings
