"""Works out what `plan` can say of a cascade before any model has answered."""

from batchgen.cascade.promise import sampling_rates
from batchgen.errors import BatchgenError
from batchgen.planning.report import CascadePlan
from batchgen.planning.totals import Totals
from batchgen.requests.kinds import KINDS
from batchgen.run.cheap_model import about_cheap_model, cheap_task
from batchgen.spec.job import Job
from batchgen.state.cascade import CheapTask
from batchgen.state.spending import Spending

_SPECIAL_TOKENS = 2  # that an embedding model puts around a text


def known_task(job: Job) -> CheapTask | None:
    """Returns None if only the cheap model's server could tell. `plan` needs no server."""
    if job.cascade is None:
        return None
    is_stated = job.cascade.task or job.cascade.text
    if job.cascade.engine.base_url and not is_stated:
        return None
    try:
        return cheap_task(job)
    except BatchgenError as error:
        raise about_cheap_model(error) from None


def plan_cascade(job: Job, totals: Totals, task: CheapTask | None) -> CascadePlan:
    assert job.cascade
    records = totals.cheap_records
    labels = len(set(job.request.choices or ()))
    rates = sampling_rates(job.cascade, task or "embedding", records, labels)
    sampled = records * (rates.training + (1 - rates.training) * rates.audit)
    return CascadePlan(job.cascade.model, task, records, round(sampled))


def cheap_ceiling(job: Job, totals: Totals, task: CheapTask | None) -> Spending:
    """Counts each byte of an embedded text as a token, and a chat's tokens as the main model's."""
    if task is None:
        return cheap_ceiling(job, totals, "embedding").at_least(cheap_ceiling(job, totals, "chat"))
    if task == "embedding":
        tokens = totals.cheap_bytes + _SPECIAL_TOKENS * totals.cheap_records
        return Spending(prompt_tokens=tokens).by_cheap_model()
    request = job.cheap_job(task).request
    kind = KINDS[request.kind]
    fields = request.fields()
    answer_tokens = (kind.answer_tokens(fields) or 0) * kind.answer_count(fields)
    return Spending(totals.max_prompt_tokens, answer_tokens * totals.cheap_records).by_cheap_model()
