"""Says what each finish reason means. One that is not listed here does not show a whole answer."""

from enum import Enum, auto
from typing import Any

from batchgen.jsontext import as_text
from batchgen.requests.base import NoAnswer


class Ending(Enum):
    STOP = auto()
    CALL = auto()
    CUT = auto()  # by max_tokens, as far as the reason shows
    CUT_BY_SERVER = auto()  # a larger max_tokens would not help
    FILTERED = auto()

    @property
    def is_cut(self) -> bool:
        return self is Ending.CUT or self is Ending.CUT_BY_SERVER


# Gateways pass on the words of the API that is behind them.
_REASONS = {
    Ending.STOP: "stop eos eos_token stop_sequence end_turn complete",
    Ending.CALL: "tool_calls function_call tool_call tool_use",
    Ending.CUT: "length max_tokens max_output_tokens",
    Ending.CUT_BY_SERVER: "model_length model_context_window_exceeded context_length_exceeded "
    "token_limit repetition",
    Ending.FILTERED: "content_filter content_filtered refusal safety sensitive recitation "
    "blocklist prohibited_content spii guardrail_intervened error_toxic",
}
_ENDINGS = {reason: ending for ending, words in _REASONS.items() for reason in words.split()}
# Parts are counted and retried by `length`.
_STORED = {Ending.STOP: "stop", Ending.CUT: "length", Ending.CUT_BY_SERVER: "length"}


def ending_of(reason: Any) -> Ending | None:
    return _ENDINGS.get(reason.lower()) if isinstance(reason, str) else None


def known_ending(reason: Any) -> Ending:
    if (ending := ending_of(reason)) is None:
        said = as_text(reason) if reason else "missing"
        raise NoAnswer(f"The answer may not be whole: its finish_reason is {said}.")
    return ending


def stored_reason(reason: str, ending: Ending) -> str:
    return _STORED.get(ending, reason)
