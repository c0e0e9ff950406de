"""Keeps credentials out of text that is stored or shown."""

import json
import os
import re
from contextlib import suppress
from typing import Any

# No request parameter or column that holds anything else has one of these names.
_CREDENTIAL = (
    r"secret|password|passwd|credential|authorization|headers$"
    r"|(api|access|auth|bearer|private|subscription)[_-]?(key|token)(_id)?$|^(key|token)$"
)
_CREDENTIAL_NAME = re.compile(_CREDENTIAL, re.I)
_SECRET_NAME = re.compile(rf"{_CREDENTIAL}|[_-](key|token)(_id)?$|(?-i:[a-z](Key|Token))$", re.I)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")
# Shorter values, such as the token "anon", would blank out ordinary words.
_SHORTEST = 6

_known: set[str] = set()
_expanded: dict[str, str] = {}


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(name))


def is_secret_name(name: str) -> bool:
    """Also takes names that only may be a credential's, such as `eos_token`."""
    return bool(_SECRET_NAME.search(name))


def remember(value: object, *, secret: bool = False) -> None:
    """Learn the strings in `value` that sit under a secret-looking key or flag."""
    if isinstance(value, dict):
        for name, inner in value.items():
            remember(inner, secret=secret or is_secret_name(str(name)))
    elif isinstance(value, list):
        flag = ""
        for inner in value:
            remember(inner, secret=secret or (flag.startswith("-") and is_secret_name(flag)))
            flag = str(inner)
    elif isinstance(value, str):
        if secret and len(value) >= _SHORTEST:
            _known.add(value)
        if pair := re.fullmatch(r"([\w-]+)(?:=|: *)(.+)", value):  # as a flag or a header has it
            remember(pair[2], secret=is_secret_name(pair[1]))


def remember_environment(*names: str) -> None:
    """Learn the usual credential variables, and the named ones."""
    for name, value in os.environ.items():
        usual = name.startswith(("AWS_", "HF_", "HUGGING", "RAY_AUTH")) and is_secret_name(name)
        if name in names or (usual and not name.endswith(("_FILE", "_PATH", "_URI"))):
            remember(value.strip(), secret=True)


def remember_expansion(name: str, value: str) -> None:
    """Learn what a job file's `${name}` stood for. Nothing says whether that is a secret."""
    _expanded[name] = value
    remember({name: value})


def expansions() -> dict[str, str]:
    return dict(_expanded)


def as_written(value: Any) -> Any:
    """Puts `${NAME}` back wherever a setting holds that variable's value."""
    for name, text in sorted(_expanded.items(), key=lambda pair: -len(pair[1])):
        if len(text) < _SHORTEST:
            break
        with suppress(ValueError):
            if value == json.loads(text):  # an engine's argument is read once it is expanded
                return f"${{{name}}}"
        if isinstance(value, str):
            value = value.replace(text, f"${{{name}}}")
    if isinstance(value, dict):
        return {key: as_written(inner) for key, inner in value.items()}
    return list(map(as_written, value)) if isinstance(value, list) else value


def without_secrets(value: Any) -> Any:
    """Redacts each string of a setting, before quoting can change how a secret is spelt."""
    if isinstance(value, dict):
        return {key: without_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    return redact(value) if isinstance(value, str) else value


def redact(text: str) -> str:
    for value in sorted(_known, key=len, reverse=True):
        text = text.replace(value, "***")
    return _URL_LOGIN.sub("***@", text)
