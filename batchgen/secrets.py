"""Keeps credentials out of text that is stored or shown."""

import os
import re

_SECRET_NAME = re.compile(
    r"secret|password|passwd|credential|authorization|(^|[_-])(api)?(key|token)(_id)?$", re.I
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")
# Shorter values, such as the token "anon", would blank out ordinary words.
_SHORTEST = 6

_known: set[str] = set()


def is_secret_name(name: str) -> bool:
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
        name, equals, rest = value.partition("=")
        if secret and len(value) >= _SHORTEST:
            _known.add(value)
        elif equals and is_secret_name(name):
            remember(rest, secret=True)


def remember_environment(*names: str) -> None:
    """Learn the usual credential variables, and the named ones."""
    for name, value in os.environ.items():
        usual = name.startswith(("AWS_", "HF_", "HUGGING", "RAY_AUTH")) and is_secret_name(name)
        if name in names or (usual and not name.endswith(("_FILE", "_PATH", "_URI"))):
            remember(value.strip(), secret=True)


def redact(text: str) -> str:
    for value in sorted(_known, key=len, reverse=True):
        text = text.replace(value, "***")
    return _URL_LOGIN.sub("***@", text)
