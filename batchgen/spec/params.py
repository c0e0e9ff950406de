"""Reads request fields as people type them, under `request.params` or with `--param`.

Each server has parameters of its own, so an unknown name is refused only if it looks misspelt.
"""

import math
from collections.abc import Mapping
from typing import Any

from batchgen.errors import UsageError
from batchgen.requests.kinds import PROMPT_KEYS
from batchgen.requests.known_parameters import meant_by
from batchgen.secrets import is_credential
from batchgen.spec import yamltext

# Each numeric parameter, with its lowest and highest value.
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


def read_param(name: str, value: Any) -> Any:
    """Checks a parameter, and returns its value. A quoted number becomes a number."""
    if name == "model" or name in PROMPT_KEYS:
        raise UsageError("this is not a parameter; the job or the record supplies it.")
    if name not in _NUMBERS or value is None:
        return value
    number = yamltext.read_value(value) if isinstance(value, str) else value
    is_number = isinstance(number, int | float) and not isinstance(number, bool)
    if not is_number or not -math.inf < number < math.inf:
        raise UsageError(f"`{value}` is not a number. Write it like 256 or 0.5.")
    if name in _WHOLE_NUMBERS and number != int(number):
        raise UsageError(f"`{value}` is not a whole number.")
    low, high = _NUMBERS[name]
    if not low <= number <= high:
        allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise UsageError(f"`{value}` is out of range; it must be {allowed}.")
    return int(number) if name in _WHOLE_NUMBERS else number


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
        if is_credential(name):
            raise UsageError(f"--param {name} would be stored. Put it under request.params.")
        if meant := meant_by(name):
            raise UsageError(
                f"--param {name} is not a parameter, and would be ignored. Did you mean `{meant}`?"
            )
    return params
