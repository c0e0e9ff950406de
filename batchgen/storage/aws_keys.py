"""Lends the submitter's AWS keys to a process, and gives it its own back when those expire."""

import os
from collections.abc import Mapping
from typing import Any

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
NAMES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", _TOKEN)

# This entry of `storage_options` holds one job's variables, in a process that serves several jobs.
OF_JOB = "variables_of_job"

_own: dict[str, str] = {}
_is_lent = False


def lend(environment: Mapping[str, str]) -> None:
    """Sets the submitter's variables in this process."""
    global _is_lent
    if NAMES[0] in environment:
        was_lent, _is_lent = _is_lent, True
        secrets.remember_environment()
        found = {name: os.environ.pop(name) for name in NAMES if name in os.environ}
        if (
            not was_lent
            and found
            and _TOKEN not in found
            and found.get(NAMES[0]) != environment[NAMES[0]]
        ):
            _own.update(found)
    os.environ.update(environment)


def has_login(options: Mapping[str, Any]) -> bool:
    """With such storage options, boto does not look at the variables' keys."""
    return any(map(options.get, ("key", "profile", "anon")))


def login_for(variables: Mapping[str, str], *, have_expired: bool) -> dict[str, Any]:
    """Returns s3fs's options for a job's keys, or else this machine's: never another job's."""
    own = _own if _is_lent else os.environ
    keys = own if have_expired or NAMES[0] not in variables else variables
    if NAMES[0] in keys and not (have_expired and keys.get(_TOKEN) == variables.get(_TOKEN)):
        return dict(zip(("key", "secret", "token"), map(keys.get, NAMES), strict=True))
    from aiobotocore.session import AioSession

    session = AioSession()
    session.get_component("credential_provider").remove("env")
    return {"session": session}


def uses_session_keys() -> bool:
    return bool(os.environ.get(_TOKEN))


def drop_session_keys() -> bool:
    """Makes a new client look elsewhere, as variables never change. False if there were none."""
    if not uses_session_keys():
        return False
    for name in NAMES:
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
