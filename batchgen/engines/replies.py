"""Reads an HTTP reply from vLLM, Ray Serve LLM, TGI, trtllm-serve or a hosted API.

A status alone does not say whose fault an error is, so the replica checks the engine's health
before it holds any error but a prompt's length against a record.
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
# A limit on the rate that this request is over even by itself.
_NEVER_FITS = re.compile(
    r"request (is )?too large|maximum context length|context_length_exceeded|prompt is too long",
    re.I,
)
_LIMIT_AND_ASKED = re.compile(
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
_FULL = re.compile("empty slots")
# So much of the text beside a phrase must be in the request too, for the phrase to be the user's.
_NEIGHBOURS = 8
_UNKNOWN_MODEL = re.compile(r"model.{0,200}(does not exist|not found)|model_not_found", re.I)


def read_reply(
    status: int, data: bytes, retry_after: str | None = None, sent: bytes = b""
) -> JsonObject:
    reply: Any = None
    try:
        reply = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        with contextlib.suppress(ValueError):
            reply = jsontext.parse(data.decode(errors="replace"))
    if status == 200 and isinstance(reply, dict) and not reply.get("error"):
        return reply
    message, kind = _explanation(reply, data)
    if status == 200 and isinstance(reply, dict) and isinstance(reply["error"], dict):
        status = code if isinstance(code := reply["error"].get("code"), int) else status
    raise classify(status, message, kind, _seconds(retry_after), sent.decode(errors="replace"))


def classify(
    status: int, message: str, kind: str = "", wait: float | None = None, sent: str = ""
) -> Exception:
    """An error may quote the request that was `sent`, and those words decide nothing."""
    said = f"HTTP {status}: {message}"

    def says(phrases: re.Pattern[str]) -> bool:
        found = phrases.finditer(message)
        return bool(phrases.search(kind)) or any(not _is_quoted(one, sent.lower()) for one in found)

    if "insufficient_quota" in kind or status == 402:
        return Misconfigured(f"{said}\nCheck the account's quota.")
    if status == 429 and (says(_NEVER_FITS) or _is_over_limit(message)):
        return InvalidRecord(message, ErrorCode.CONTEXT_LENGTH)
    if status >= 500 and says(_CACHE_FULL):
        return SlowDown(said, wait)
    if status in (429, 503, 529) or (status not in (400, 422) and says(_OVERLOADED)):
        return SlowDown(said, wait)
    if status in (401, 403, 407):
        return Misconfigured(
            f"{said}\nCheck the key in the variable that engine.api_key_env or headers_env names."
        )
    if status in (404, 405) or 300 <= status < 400 or (status == 400 and says(_UNKNOWN_MODEL)):
        return Misconfigured(f"{said}\nCheck model.name, request.task and the server's address.")
    if status == 413 or (status in (400, 422, 500) and says(_TOO_LONG)):
        return InvalidRecord(message, ErrorCode.CONTEXT_LENGTH)
    if status in (408, 504):
        return TryAgain(said, wait, ErrorCode.TIMEOUT)
    if says(_FULL):
        return SlowDown(said, wait)
    if status in (400, 415, 422, 501) and not says(_SERVER_TROUBLE):
        return InvalidRecord(message)
    return TryAgain(said, wait)


def _is_over_limit(message: str) -> bool:
    if not (found := _LIMIT_AND_ASKED.search(message)):
        return False
    limit, asked = (int(number.replace(",", "")) for number in found.groups())
    return 0 < limit < asked


def _is_quoted(phrase: re.Match[str], sent: str) -> bool:
    text, (start, end) = phrase.string.lower(), phrase.span()
    before, after = text[max(0, start - _NEIGHBOURS) : start], text[end : end + _NEIGHBOURS]
    # A quotation ends at its mark.
    before, after = re.split("[\"'`]", before)[-1], re.split("[\"'`]", after)[0]
    words = text[start:end]
    longer = {before + words, words + after} - {words}
    return any(stretch in sent for stretch in longer or {words})


def _explanation(reply: Any, data: bytes) -> tuple[str, str]:
    """A secret is taken out before any cut, which could leave a part of it unrecognised."""
    if not isinstance(reply, dict):
        page = redact(data.decode(errors="replace"))[:4000]
        text = redact(" ".join(re.sub(r"<[^>]*>", " ", page).split()))
        return f"the reply is not JSON: {text[:300]}" if text else "the reply is empty", ""
    error = reply["error"] if isinstance(reply.get("error"), dict) else reply
    message = error.get("message") or error.get("error") or error.get("detail") or reply
    kinds = (str(error[key]) for key in ("error_type", "type", "code") if error.get(key))
    return redact(jsontext.as_text(message))[:2000], " ".join(kinds)


def _seconds(retry_after: str | None) -> float | None:
    if retry_after:
        with contextlib.suppress(ValueError):
            return max(0.0, float(retry_after))
        with contextlib.suppress(ValueError):
            return max(
                0.0, email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
            )
    return None
