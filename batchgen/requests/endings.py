"""Says what each finish reason means. With any other reason, an answer may not be whole."""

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
_ENDINGS = {
    "stop": Ending.STOP,
    "eos": Ending.STOP,
    "eos_token": Ending.STOP,
    "stop_sequence": Ending.STOP,
    "end_turn": Ending.STOP,
    "complete": Ending.STOP,
    "tool_calls": Ending.CALL,
    "function_call": Ending.CALL,
    "tool_call": Ending.CALL,
    "tool_use": Ending.CALL,
    "length": Ending.CUT,
    "max_tokens": Ending.CUT,
    "max_output_tokens": Ending.CUT,
    "model_length": Ending.CUT_BY_SERVER,
    "model_context_window_exceeded": Ending.CUT_BY_SERVER,
    "context_length_exceeded": Ending.CUT_BY_SERVER,
    "token_limit": Ending.CUT_BY_SERVER,
    "repetition": Ending.CUT_BY_SERVER,
    "content_filter": Ending.FILTERED,
    "content_filtered": Ending.FILTERED,
    "refusal": Ending.FILTERED,
    "safety": Ending.FILTERED,
    "sensitive": Ending.FILTERED,
    "recitation": Ending.FILTERED,
    "blocklist": Ending.FILTERED,
    "prohibited_content": Ending.FILTERED,
    "spii": Ending.FILTERED,
    "guardrail_intervened": Ending.FILTERED,
    "error_toxic": Ending.FILTERED,
}
# A part's counts and `retry --truncated` look for `length`, so every cut is stored under that name.
_STORED = {Ending.STOP: "stop", Ending.CUT: "length", Ending.CUT_BY_SERVER: "length"}


def ending_of(reason: Any) -> Ending | None:
    return _ENDINGS.get(reason.lower()) if isinstance(reason, str) else None


def known_ending(reason: Any) -> Ending:
    if (ending := ending_of(reason)) is None:
        shown = as_text(reason) if reason else "missing"
        raise NoAnswer(f"The answer may not be whole: its finish_reason is {shown}.")
    return ending


def stored_reason(reason: str, ending: Ending) -> str:
    return _STORED.get(ending, reason)
