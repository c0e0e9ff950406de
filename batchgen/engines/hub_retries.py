"""Retries calls to the Hugging Face hub. The hub's own library retries only some of them."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity

from batchgen.errors import BatchgenError

_PATIENCE_S = 330  # the hub counts requests in windows of five minutes
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since the hub's library has used several HTTP clients. A connection that cannot be made
# at all is not here: a machine with no network should say so at once.
_TRANSIENT_ERRORS = {"ReadTimeout", "ReadError", "RemoteProtocolError", "ChunkedEncodingError"}

Value = TypeVar("Value")

log = logging.getLogger(__name__)


def with_retries(call: Callable[..., Value], name: str, *args: Any, **options: Any) -> Value:
    """Calls a function that asks the hub about the repository `name`."""

    def announce(state: tenacity.RetryCallState) -> None:
        log.warning("The hub is busy. Asking for %s again in %.0f s.", name, state.upcoming_sleep)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_delay(_PATIENCE_S),
        wait=tenacity.wait_random_exponential(min=1, max=30),
        before_sleep=announce,
    )
    try:
        return retrying(call, name, *args, **options)
    except tenacity.RetryError:
        raise BatchgenError(
            f"The hub has been too busy to give {name} for {_PATIENCE_S} s.\n"
            "Nothing is lost: try again later. With HF_TOKEN set, its rate limit is higher."
        ) from None


def is_transient(error: BaseException | None) -> bool:
    """Looks at the causes too: a library may wrap an HTTP error in one such as "not cached"."""
    if error is None:
        return False
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if status in _TRANSIENT_STATUSES or type(error).__name__ in _TRANSIENT_ERRORS:
        return True
    return is_transient(error.__cause__)
