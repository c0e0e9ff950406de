"""Reads request fields as people type them, under `request.params` or with `--param`.

Any name is allowed, since each server has its own. Only what no server could mean is refused.
"""

import difflib
import math
import warnings
from collections.abc import Mapping
from typing import Any

from batchgen.errors import UsageError
from batchgen.requests.kinds import PROMPT_KEYS
from batchgen.spec import yamltext

_ANY = (-math.inf, math.inf)
_WHOLE_NUMBERS = {
    "max_tokens": _ANY,
    "max_completion_tokens": _ANY,
    "min_tokens": _ANY,
    "n": (1, math.inf),
    "seed": _ANY,
    "top_k": _ANY,
}
_NUMBERS = _WHOLE_NUMBERS | {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": _ANY,
    "frequency_penalty": _ANY,
    "repetition_penalty": _ANY,
}
COMMON_PARAMETERS = [
    *_NUMBERS,
    "chat_template_kwargs",
    "dimensions",
    "logit_bias",
    "logprobs",
    "reasoning_effort",
    "response_format",
    "stop",
    "structured_outputs",
    "tool_choice",
    "tools",
    "top_logprobs",
]


def read_param(name: str, value: Any) -> Any:
    """A number that was quoted becomes a number."""
    if name == "model" or name in PROMPT_KEYS:
        raise UsageError("this is not a parameter; the job or the record supplies it.")
    if name not in _NUMBERS or value is None:
        return value
    number = yamltext.read_value(value) if isinstance(value, str) else value
    if type(number) not in (int, float) or not -math.inf < number < math.inf:
        raise UsageError(f"`{value}` is not a number. Write it like 256 or 0.5.")
    if name in _WHOLE_NUMBERS and number != int(number):
        raise UsageError(f"`{value}` is not a whole number.")
    low, high = _NUMBERS[name]
    if not low <= number <= high:
        allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise UsageError(f"`{value}` is out of range; it must be {allowed}.")
    return int(number) if name in _WHOLE_NUMBERS else number


def misspelling(name: str) -> str | None:
    """Returns a warning, if one is due. vLLM ignores unknown fields, so a slip goes unseen."""
    nearest = difflib.get_close_matches(name.lower(), COMMON_PARAMETERS, n=1, cutoff=0.8)
    if nearest and name not in COMMON_PARAMETERS:
        return f"may be ignored by the engine; the usual name is `{nearest[0]}`"
    return None


def round_params(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a retry's parameters. In a name, a dot leads into an object."""
    params: dict[str, Any] = {}
    for key, value in given.items():
        *parents, last = key.split(".")
        yamltext.section_at(params, parents)[last] = value
    for name, value in params.items():
        try:
            params[name] = read_param(name, value)
        except UsageError as error:
            raise UsageError(f"--param {name}: {error}") from None
        if problem := misspelling(name):
            warnings.warn(f"--param {name} {problem}.", stacklevel=3)
    return params
