"""Tells a webhook that a run has ended."""

import html
import json
import os
import threading
import urllib.error
import urllib.request
from urllib.parse import urlsplit

from batchgen import secrets
from batchgen.errors import UsageError, describe
from batchgen.launch.commands import Outcome
from batchgen.spec.job import Job

PATIENCE_S = 4.0
_MOST_ERROR_CHARS = 1000


def webhook_of(job: Job) -> str | None:
    """No message names the variable: the address itself may have been typed in its place."""
    if job.notify is None:
        return None
    url = os.environ.get(job.notify.url_env, "").strip()
    if not url.lower().startswith(("http://", "https://")):
        problem = "does not hold an http(s):// address" if url else "is not set"
        raise UsageError(f"The variable that notify.url_env names {problem}. Export the address.")
    return url


def notify(url: str, job: Job, outcome: Outcome) -> str | None:
    """Returns a warning if the webhook did not take it."""
    data = json.dumps(_message(job, outcome)).encode()
    problems: list[str | None] = [f"No reply in {PATIENCE_S:g} s."]

    def post() -> None:
        try:
            secrets.remember(urlsplit(url).path, secret=True)
            request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=PATIENCE_S).close()
            problems.append(None)
        except urllib.error.HTTPError as error:
            problems.append(f"It answered HTTP {error.code}.")
        except Exception as error:
            cause = getattr(error, "reason", error)
            problems.append(describe(cause) if isinstance(cause, OSError) else type(error).__name__)

    # A thread, because no timeout covers a name's lookup or a reply that trickles in.
    (posting := threading.Thread(target=post, daemon=True)).start()
    posting.join(PATIENCE_S)
    return problems[-1] and secrets.redact(f"The webhook was not notified. {problems[-1]}")


def _message(job: Job, outcome: Outcome) -> dict[str, object]:
    summary = outcome.result or {}
    state = summary.get("state", "interrupted")
    error = outcome.error and secrets.redact(outcome.error)[:_MOST_ERROR_CHARS]
    lines = [f"batchgen job {job.name}: {state.replace('_', ' ')}, exit code {outcome.exit_code}."]
    if records := summary.get("records"):
        lines.append(f"{records['ok']:,} of {records['total']:,} records are ok.")
    if summary.get("cost") is not None:
        lines.append(f"Cost so far: {summary['cost']:,.2f}")
    lines += [*filter(None, [error]), f"Output: {job.output.path}"]
    return {
        # Slack reads <...> as a mention or a link.
        "text": html.escape("\n".join(lines), quote=False),
        "name": job.name,
        "state": state,
        "exit_code": outcome.exit_code,
        "error": error,
        "output": job.output.path,
    } | {key: summary.get(key) for key in ("records", "spent", "gpu_hours", "cost")}
