"""Lends the submitter's AWS keys to a process, which goes back to its own when those expire."""

import os
from collections.abc import Mapping
from typing import Any

from batchgen import secrets

# AWS's error codes for keys that are no longer valid.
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
_KEY_ID = "AWS_ACCESS_KEY_ID"
_SECRET = "AWS_SECRET_ACCESS_KEY"
SESSION_TOKEN = "AWS_SESSION_TOKEN"
NAMES = (_KEY_ID, _SECRET, SESSION_TOKEN)

# This entry of `storage_options` holds one job's variables, in a process that serves several jobs.
JOB_KEYS_OPTION = "variables_of_job"

# The lasting keys that this machine's variables held before the submitter's replaced them.
_own: dict[str, str] = {}
_is_lent = False


def lend(environment: Mapping[str, str]) -> None:
    """Sets the submitter's variables in this process, and sets the machine's own keys aside."""
    global _is_lent
    if _KEY_ID in environment:
        is_first_loan = not _is_lent
        _is_lent = True
        secrets.remember_environment()
        replaced = {name: os.environ.pop(name) for name in NAMES if name in os.environ}
        are_lasting = SESSION_TOKEN not in replaced
        are_submitters = replaced.get(_KEY_ID) == environment[_KEY_ID]
        if is_first_loan and are_lasting and not are_submitters:
            _own.update(replaced)
    os.environ.update(environment)


def has_login(options: Mapping[str, Any]) -> bool:
    """Tells whether storage options say how to log in, so that boto ignores the variables."""
    return any(options.get(name) for name in ("key", "profile", "anon"))


def login_for(variables: Mapping[str, str], *, have_expired: bool) -> dict[str, Any]:
    """Returns s3fs's options for a job's keys, or else this machine's: never another job's."""
    keys: Mapping[str, str]
    if _KEY_ID in variables and not have_expired:
        keys = variables
    elif _is_lent:
        keys = _own
    else:
        keys = os.environ
    token = keys.get(SESSION_TOKEN)
    are_expired_too = have_expired and token == variables.get(SESSION_TOKEN)
    if _KEY_ID in keys and not are_expired_too:
        return {"key": keys.get(_KEY_ID), "secret": keys.get(_SECRET), "token": token}

    from aiobotocore.session import AioSession

    # Let boto look everywhere but in the variables, which may hold another job's keys.
    session = AioSession()
    session.get_component("credential_provider").remove("env")
    return {"session": session}


def uses_session_keys() -> bool:
    return bool(os.environ.get(SESSION_TOKEN))


def drop_session_keys() -> bool:
    """Takes a session's keys out of the variables, and tells whether there were any.

    Nothing renews keys in variables, so a new client must look for them elsewhere.
    """
    if not uses_session_keys():
        return False
    for name in NAMES:
        os.environ.pop(name, None)
    os.environ.update(_own)
    return True


def has_lasting_keys() -> bool:
    """Tells whether this machine has a role, a file or other keys for when a session's expire."""
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        resolver = Session().get_component("credential_provider")
        if uses_session_keys():
            resolver.remove("env")
        return bool(_own or resolver.load_credentials())
    except BotoCoreError:
        return False
