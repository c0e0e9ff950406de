"""Reads what a batch has cost from its job."""

from batchgen.results.status import stored_summary
from batchgen.run.account import Account
from batchgen.service.documents import Cost, Counts
from batchgen.spec.job import Job
from batchgen.state.output import Output
from batchgen.state.tally import Tally


def cost_of(output: Output, job: Job | None, counts: Counts) -> Cost:
    """`job` has the prices. It is None if the model is no longer served."""
    reported = cost_in_summary(output)
    if job is None:
        return reported
    # After a kill the summary is behind, and the account knows what was spent since.
    rows = Tally(prompt_tokens=counts.input_tokens, completion_tokens=counts.output_tokens)
    spent = Account(job, output, run=0, rows=rows, gpu_hours=reported.gpu_hours).total
    return Cost(amount=spent.cost(job) or 0, gpu_hours=spent.gpu_hours)


def cost_in_summary(output: Output) -> Cost:
    summary = stored_summary(output)
    if summary is None:
        return Cost()
    return Cost(amount=summary.cost or 0, gpu_hours=summary.gpu_hours)
