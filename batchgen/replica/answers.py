"""Turns an OpenAI response body into a result."""

from batchgen.engines.base import TryAgain
from batchgen.jsontext import JsonObject
from batchgen.records import Request, Result, now_micros
from batchgen.requests.base import NoAnswer, Tokens, UnusableAnswer, text_of
from batchgen.requests.kinds import KINDS
from batchgen.secrets import redact


def read_answer(
    request: Request, response: JsonObject, used: Tokens, attempts: int, truncated: bool
) -> Result:
    """Raises TryAgain for a response that holds no answer.

    A probe is no attempt. It may have room for one token, so it need only show the engine at work.
    """
    try:
        prompt_tokens, completion_tokens, cached_tokens = used
        result = Result(
            "ok",
            now_micros(),
            attempts=attempts,
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            cached_tokens=cached_tokens,
            prompt_truncated=truncated,
            model=text_of(response.get("model")) or request.body["model"],
        )
        return KINDS[request.kind].read_answer(result, request.body, response)
    except NoAnswer as error:
        if isinstance(error, UnusableAnswer) and not attempts:
            return result
        raise TryAgain(redact(str(error))) from None
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        raise TryAgain(f"The reply holds no answer: {redact(str(response))[:300]}") from None
