"""Lends the submitter's AWS keys to a process, and gives it its own back when those expire."""

import os
from collections.abc import Mapping

from batchgen import secrets

EXPIRED = frozenset(
    {
        "ExpiredToken",
        "ExpiredTokenException",
        "InvalidAccessKeyId",
        "InvalidToken",
        "InvalidTokenId",
        "TokenRefreshRequired",
        "UnrecognizedClientException",
    }
)
_TOKEN = "AWS_SESSION_TOKEN"
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", _TOKEN)

_own: dict[str, str] = {}


def lend(environment: Mapping[str, str]) -> None:
    """Sets the submitter's variables in this process."""
    if _KEYS[0] in environment:
        secrets.remember_environment()
        found = {name: os.environ.pop(name) for name in _KEYS if name in os.environ}
        if found and _TOKEN not in found and found.get(_KEYS[0]) != environment[_KEYS[0]]:
            _own.update(found)
    os.environ.update(environment)


def uses_session_keys() -> bool:
    return bool(os.environ.get(_TOKEN))


def drop_session_keys() -> bool:
    """Makes a new client look elsewhere, as variables never change. False if there were none."""
    if not uses_session_keys():
        return False
    for name in _KEYS:
        os.environ.pop(name, None)
    os.environ.update(_own)
    return True


def has_lasting_keys() -> bool:
    """Tells whether this machine has a role, a file or anything else to take over."""
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        resolver = Session().get_component("credential_provider")
        if uses_session_keys():
            resolver.remove("env")
        return bool(_own or resolver.load_credentials())
    except BotoCoreError:
        return False
