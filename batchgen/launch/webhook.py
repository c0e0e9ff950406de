"""Finds a job's webhook and posts to it. Its address is a secret, so no message shows it."""

import os
import threading
import urllib.error
import urllib.request
from urllib.parse import urlsplit

from batchgen import secrets
from batchgen.errors import UsageError, describe
from batchgen.spec.job import Job

PATIENCE_S = 4.0


class WebhookError(Exception):
    """The webhook did not take the post. The message is safe to show."""


def webhook_of(job: Job) -> str | None:
    """Returns the job's webhook address, or None if it has no `notify`.

    The error does not name the variable, since the address itself may have been typed there.
    """
    if job.notify is None:
        return None
    url = os.environ.get(job.notify.url_env, "").strip()
    if not url.lower().startswith(("http://", "https://")):
        problem = "does not hold an http(s):// address" if url else "is not set"
        raise UsageError(f"The variable that notify.url_env names {problem}. Export the address.")
    return url


def post(url: str, body: bytes, headers: dict[str, str] | None = None) -> None:
    """Posts JSON, and raises WebhookError unless it is taken within `PATIENCE_S`."""
    problem: str | None = f"No reply in {PATIENCE_S:g} s."

    def send() -> None:
        nonlocal problem
        problem = _problem_in_posting(url, body, headers or {})

    # A thread, because no timeout covers a name's lookup or a reply that trickles in.
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    sender.join(PATIENCE_S)
    if problem:
        raise WebhookError(secrets.redact(problem))


def _problem_in_posting(url: str, body: bytes, headers: dict[str, str]) -> str | None:
    try:
        secrets.remember(urlsplit(url).path, secret=True)
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"} | headers)
        urllib.request.urlopen(request, timeout=PATIENCE_S).close()
    except urllib.error.HTTPError as error:
        return f"It answered HTTP {error.code}."
    except Exception as error:
        cause = getattr(error, "reason", error)
        return describe(cause) if isinstance(cause, OSError) else type(error).__name__
    return None
