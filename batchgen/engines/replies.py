"""Reads an HTTP reply from vLLM, Ray Serve LLM, TGI, trtllm-serve or a hosted API.

A status alone does not say whose fault an error is. So the replica checks the engine's health
before it blames a record, unless the error is that the prompt is too long.
"""

import contextlib
import email.utils
import re
import time
from typing import Any

import msgspec

from batchgen import jsontext
from batchgen.engines.base import Misconfigured, SlowDown, TryAgain
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, InvalidRecord
from batchgen.secrets import redact

_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|maximum model length|max_model_len|prompt is too long"
    r"|`inputs` (tokens|must have less than)|max_(num_tokens|seq_len|input_len)"
    r"|maximum input length|too large to process",
    re.I,
)
# With a 429, these mean that this request alone is over the rate limit, so waiting cannot help.
_NEVER_FITS = re.compile(
    r"request (is )?too large|maximum context length|context_length_exceeded|prompt is too long",
    re.I,
)
_LIMIT_AND_REQUESTED = re.compile(
    r"\blimit:? (\d[\d,]{0,15}).{0,40}?requested:? ~?(\d[\d,]{0,15})", re.I
)
# llama.cpp's slots share one context, and it fails them all when they fill it together.
_CACHE_FULL = re.compile(r"context size has been exceeded|free space in the KV cache", re.I)
_OVERLOADED = re.compile(
    r"overloaded|empty slots|back-?pressure|max_queued_requests|too many requests", re.I
)
# trtllm-serve answers 400 for nearly every exception, its own troubles included.
_SERVER_TROUBLE = re.compile(
    r"(CUDA|NCCL) (runtime )?(error|failure)|out of memory"
    r"|executor (has |is |was )?(already )?(been )?(failed|error|shut(ting)? ?down)",
    re.I,
)
# This one phrase means overload even with a 400 or a 422.
_NO_FREE_SLOT = re.compile("empty slots")
_UNKNOWN_MODEL = re.compile(r"model.{0,200}(does not exist|not found)|model_not_found", re.I)

# A phrase is a quotation of the request if the request has this many characters beside it too.
_NEIGHBOUR_CHARS = 8
_QUOTATION_MARK = re.compile("[\"'`]")
_HTML_TAG = re.compile(r"<[^>]*>")
_MAX_PAGE_CHARS = 4000  # that are read of a reply that is not JSON
_MAX_SHOWN_PAGE_CHARS = 300
_MAX_MESSAGE_CHARS = 2000


def read_reply(
    status: int, data: bytes, retry_after: str | None = None, sent: bytes = b""
) -> JsonObject:
    """Returns the response body, or raises the error that the reply stands for."""
    reply: Any = None
    try:
        reply = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        with contextlib.suppress(ValueError):
            reply = jsontext.parse(data.decode(errors="replace"))
    if status == 200 and isinstance(reply, dict):
        error = reply.get("error")
        if not error:
            return reply
        # Some servers answer 200, and put the real status in the error.
        if isinstance(error, dict) and isinstance(error.get("code"), int):
            status = error["code"]
    message, error_type = _message_and_type(reply, data)
    wait_s = _seconds_to_wait(retry_after)
    raise classify(status, message, error_type, wait_s, sent=sent.decode(errors="replace"))


def classify(
    status: int, message: str, error_type: str = "", wait_s: float | None = None, sent: str = ""
) -> Exception:
    """Returns the engine error that a server's error stands for.

    The message may quote the request that was `sent`. Words that it only quotes decide nothing.
    """
    summary = f"HTTP {status}: {message}"

    def says(phrases: re.Pattern[str]) -> bool:
        if phrases.search(error_type):
            return True
        return any(not _is_quoted(match, sent.lower()) for match in phrases.finditer(message))

    if "insufficient_quota" in error_type or status == 402:
        return Misconfigured(f"{summary}\nCheck the account's quota.")
    if status == 429 and (says(_NEVER_FITS) or _is_over_limit(message)):
        return InvalidRecord(message, ErrorCode.CONTEXT_LENGTH)
    if status >= 500 and says(_CACHE_FULL):
        return SlowDown(summary, wait_s)
    if status in (429, 503, 529) or (status not in (400, 422) and says(_OVERLOADED)):
        return SlowDown(summary, wait_s)
    if status in (401, 403, 407):
        advice = "Check the key in the variable that engine.api_key_env or headers_env names."
        return Misconfigured(f"{summary}\n{advice}")
    is_redirect = 300 <= status < 400
    if status in (404, 405) or is_redirect or (status == 400 and says(_UNKNOWN_MODEL)):
        return Misconfigured(f"{summary}\nCheck model.name, request.task and the server's address.")
    if status == 413 or (status in (400, 422, 500) and says(_TOO_LONG)):
        return InvalidRecord(message, ErrorCode.CONTEXT_LENGTH)
    if status in (408, 504):
        return TryAgain(summary, wait_s, ErrorCode.TIMEOUT)
    if says(_NO_FREE_SLOT):
        return SlowDown(summary, wait_s)
    if status in (400, 415, 422, 501) and not says(_SERVER_TROUBLE):
        return InvalidRecord(message)
    return TryAgain(summary, wait_s)


def _is_over_limit(message: str) -> bool:
    """Reads a message such as "Limit 30,000, Requested 41,200"."""
    match = _LIMIT_AND_REQUESTED.search(message)
    if not match:
        return False
    limit, requested = (int(number.replace(",", "")) for number in match.groups())
    return 0 < limit < requested


def _is_quoted(match: re.Match[str], sent: str) -> bool:
    """Tells whether the request has the matched phrase, with the text on one side of it."""
    message = match.string.lower()
    start, end = match.span()
    phrase = message[start:end]
    before = message[max(0, start - _NEIGHBOUR_CHARS) : start]
    after = message[end : end + _NEIGHBOUR_CHARS]
    # Text beyond a quotation mark is the server's own.
    before = _QUOTATION_MARK.split(before)[-1]
    after = _QUOTATION_MARK.split(after)[0]
    if not before and not after:
        return phrase in sent
    if before and before + phrase in sent:
        return True
    return bool(after) and phrase + after in sent


def _message_and_type(reply: Any, data: bytes) -> tuple[str, str]:
    """Text is redacted before it is cut, since half of a secret would not be recognised."""
    if not isinstance(reply, dict):
        return _describe_page(data), ""
    error = reply["error"] if isinstance(reply.get("error"), dict) else reply
    detail = error.get("message") or error.get("error") or error.get("detail") or reply
    message = redact(jsontext.as_text(detail))[:_MAX_MESSAGE_CHARS]
    types = [str(error[key]) for key in ("error_type", "type", "code") if error.get(key)]
    return message, " ".join(types)


def _describe_page(data: bytes) -> str:
    page = redact(data.decode(errors="replace"))[:_MAX_PAGE_CHARS]
    words = _HTML_TAG.sub(" ", page).split()
    text = redact(" ".join(words))
    if not text:
        return "the reply is empty"
    return f"the reply is not JSON: {text[:_MAX_SHOWN_PAGE_CHARS]}"


def _seconds_to_wait(retry_after: str | None) -> float | None:
    """Reads a Retry-After header, which is a number of seconds or a date."""
    if not retry_after:
        return None
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError):
        date = email.utils.parsedate_to_datetime(retry_after)
        return max(0.0, date.timestamp() - time.time())
    return None
