"""Turns an OpenAI response body into a result."""

import time

from batchgen.engines.base import TryAgain
from batchgen.jsontext import JsonObject
from batchgen.records import Request, Result
from batchgen.requests.base import NoAnswer, UnusableAnswer, text_of, tokens_used
from batchgen.requests.kinds import KINDS
from batchgen.secrets import redact

# No model reads or writes so many in one request, and sums of larger counts would overflow.
MAX_TOKENS = 1 << 36
_MAX_SHOWN_CHARS = 300


def read_answer(request: Request, response: JsonObject, attempts: int, truncated: bool) -> Result:
    """Raises TryAgain for a response that holds no answer.

    `attempts` is 0 for a probe. A probe may have room for only one token, so its answer need not be
    usable. This runs for every record, so it makes as few calls as it can.
    """
    try:
        prompt_tokens, completion_tokens, cached_tokens = tokens_used(response)
        model = response.get("model")
        if model:
            model = text_of(model)
        result = Result(
            "ok",
            time.time_ns() // 1000,
            attempts=attempts,
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            cached_tokens=cached_tokens,
            prompt_truncated=truncated,
            model=model or request.body["model"],
        )
        claimed = abs(prompt_tokens or 0) + abs(completion_tokens or 0) + abs(cached_tokens or 0)
        if claimed > MAX_TOKENS:
            raise UnusableAnswer("The reply claims more tokens than any request can have.")
        return KINDS[request.kind].read_answer(result, request.body, response)
    except NoAnswer as error:
        is_probe = attempts == 0
        if is_probe and isinstance(error, UnusableAnswer):
            return result
        raise TryAgain(redact(str(error))) from None
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        shown = redact(str(response))[:_MAX_SHOWN_CHARS]
        raise TryAgain(f"The reply holds no answer: {shown}") from None
