"""Tells a webhook that a run has ended."""

import html
import json

from batchgen import errors, secrets
from batchgen.launch import webhook
from batchgen.launch.commands import Outcome
from batchgen.spec.job import Job

# A message may quote a record, so the webhook gets one of these in its place.
_CAUSES = {
    errors.UsageError.__name__: "The command, the job file or the input is wrong.",
    errors.NoInputError.__name__: "No input files were found. Check input.path.",
    errors.JobCancelled.__name__: "The job was cancelled.",
    errors.OutputBusyError.__name__: "Another run has taken over the output.",
    errors.StorageError.__name__: "Storage refused, or kept failing.",
    errors.AccessDeniedError.__name__: "Storage refused the credentials.",
    errors.NoSpaceError.__name__: "A disk is full.",
    errors.UnreadableFileError.__name__: "Some input could not be read to its end.",
    errors.DoubtfulFileError.__name__: "An input file could be read in several ways.",
    errors.Misconfigured.__name__: "The engine did not start, or refuses every request.",
    errors.PoisonRecordsError.__name__: "Its records kept killing an engine that other jobs share.",
}
_SIGNAL_EXIT_CODES_FROM = 128


def notify(url: str, job: Job, outcome: Outcome) -> str | None:
    """Returns a warning if the webhook did not take it."""
    try:
        webhook.post(url, json.dumps(_message(job, outcome)).encode())
    except webhook.WebhookError as error:
        return f"The webhook was not notified. {error}"
    return None


def _message(job: Job, outcome: Outcome) -> dict[str, object]:
    summary = outcome.result or {}
    state = summary.get("state", "interrupted")
    error = _cause(outcome)
    output = secrets.redact(job.output.path)
    lines = [f"batchgen job {job.name}: {state.replace('_', ' ')}, exit code {outcome.exit_code}."]
    if records := summary.get("records"):
        lines.append(f"{records['ok']:,} of {records['total']:,} records are ok.")
    if summary.get("cost") is not None:
        lines.append(f"Cost so far: {summary['cost']:,.2f}")
    if error:
        lines.append(error)
    lines.append(f"Output: {output}")
    return {
        # Slack reads <...> as a mention or a link.
        "text": html.escape("\n".join(lines), quote=False),
        "name": job.name,
        "state": state,
        "exit_code": outcome.exit_code,
        "error": error,
        "output": output,
        "records": summary.get("records"),
        "spent": summary.get("spent"),
        "gpu_hours": summary.get("gpu_hours"),
        "cost": summary.get("cost"),
    }


def _cause(outcome: Outcome) -> str | None:
    if not outcome.error:
        return None
    if outcome.error_type == errors.LimitError.__name__:
        return outcome.error.partition("\n")[0]  # the limit and the count; examples follow it
    if outcome.exit_code > _SIGNAL_EXIT_CODES_FROM:
        return "A signal stopped the run."
    cause = _CAUSES.get(outcome.error_type, "The run did not finish.")
    return f"{cause} The command's output has the details."
