"""Keeps credentials out of text that is stored or shown."""

import json
import os
import re
from contextlib import suppress
from typing import Any

# A request parameter or a column with one of these names can only hold a credential.
_CREDENTIAL = (
    r"secret|password|passwd|credential|authorization|headers$"
    r"|(api|access|auth|bearer|private|subscription)[_-]?(key|token)(_id)?$|^(key|token)$"
)
_CREDENTIAL_NAME = re.compile(_CREDENTIAL, re.I)
_SECRET_NAME = re.compile(rf"{_CREDENTIAL}|[_-](key|token)(_id)?$|(?-i:[a-z](Key|Token))$", re.I)
_NAME_AND_VALUE = re.compile(r"(?P<name>[\w-]+)(?:=|: *)(?P<value>.+)")  # a flag, or a header
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")
# Shorter values, such as the token "anon", would blank out ordinary words.
_MIN_SECRET_CHARS = 6

_known: set[str] = set()  # the secrets to blank out
_expanded: dict[str, str] = {}  # the job file's variables, and their values


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(name))


def is_secret_name(name: str) -> bool:
    """Is wider than `is_credential`. It also takes doubtful names, such as `eos_token`."""
    return bool(_SECRET_NAME.search(name))


def remember(value: object, *, secret: bool = False) -> None:
    """Learns the strings in `value` that sit under a secret-looking key or flag."""
    if isinstance(value, dict):
        for name, inner in value.items():
            remember(inner, secret=secret or is_secret_name(str(name)))
    elif isinstance(value, list):
        previous = ""
        for inner in value:
            follows_secret_flag = previous.startswith("-") and is_secret_name(previous)
            remember(inner, secret=secret or follows_secret_flag)
            previous = str(inner)
    elif isinstance(value, str):
        if secret and len(value) >= _MIN_SECRET_CHARS:
            _known.add(value)
        if pair := _NAME_AND_VALUE.fullmatch(value):
            remember(pair["value"], secret=is_secret_name(pair["name"]))


def remember_environment(*names: str) -> None:
    """Learns the usual credential variables, and the named ones."""
    for name, value in os.environ.items():
        is_usual = name.startswith(("AWS_", "HF_", "HUGGING", "RAY_AUTH")) and is_secret_name(name)
        holds_location = name.endswith(("_FILE", "_PATH", "_URI"))
        if name in names or (is_usual and not holds_location):
            remember(value.strip(), secret=True)


def remember_expansion(name: str, value: str) -> None:
    """Learns what a job file's `${name}` stood for. It may be a secret, whatever its name."""
    _expanded[name] = value
    remember({name: value})


def expansions() -> dict[str, str]:
    return dict(_expanded)


def as_written(value: Any) -> Any:
    """Puts `${NAME}` back wherever a setting holds that variable's value."""
    # One value may be part of another, so the longest goes first.
    longest_first = sorted(_expanded.items(), key=lambda pair: len(pair[1]), reverse=True)
    for name, text in longest_first:
        if len(text) < _MIN_SECRET_CHARS:
            break
        variable = f"${{{name}}}"
        # An engine's argument is parsed after its expansion, so it may be a number or a mapping.
        with suppress(ValueError):
            if value == json.loads(text):
                return variable
        if isinstance(value, str):
            value = value.replace(text, variable)
    if isinstance(value, dict):
        return {key: as_written(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [as_written(inner) for inner in value]
    return value


def without_secrets(value: Any) -> Any:
    """Redacts each string of a setting, before quoting can change how a secret is spelt."""
    if isinstance(value, dict):
        return {key: without_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_secrets(inner) for inner in value]
    return redact(value) if isinstance(value, str) else value


def redact(text: str) -> str:
    for value in sorted(_known, key=len, reverse=True):
        text = text.replace(value, "***")
    return _URL_LOGIN.sub("***@", text)
