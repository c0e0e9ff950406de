"""Knows which team a key belongs to, and which is the admin key. It keeps only their digests."""

import hashlib
import os
import re
from secrets import token_urlsafe

from batchgen import secrets
from batchgen.errors import UsageError

VARIABLE = "BATCHGEN_API_KEYS"
ADMIN_VARIABLE = "BATCHGEN_ADMIN_KEY"
_KEY = re.compile(r"[!-~]+")
_ENTRY = re.compile(r"\s*([A-Za-z0-9][\w.-]{0,63})\s*=\s*([!-~]+)\s*", re.ASCII)


class Keys:
    def __init__(self) -> None:
        """Takes the variables out of the environment, so that no engine or worker inherits them."""
        given = os.environ.pop(VARIABLE, "").strip()
        admin_key = os.environ.pop(ADMIN_VARIABLE, None)
        self.generated_key = None if given else f"sk-{token_urlsafe(32)}"
        self._teams: dict[bytes, str] = {}  # by the key's digest
        text = given or f"default={self.generated_key}"
        has_any_entry = bool(text.strip(", "))
        for number, entry in enumerate(text.split(","), 1):
            if has_any_entry and not entry.strip():  # a stray comma
                continue
            self._add(number, entry)
        self._admin_digest: bytes | None = None
        if admin_key is not None:
            self._set_admin_key(admin_key.strip())

    def _add(self, number: int, entry: str) -> None:
        match = _ENTRY.fullmatch(entry)
        if match is None:
            raise UsageError(
                f"Entry {number} of {VARIABLE} is not TEAM=KEY. Write it as in "
                "search=KEY1,ads=KEY2, with letters, digits, - and _ in a team's name."
            )
        team, key = match.groups()
        secrets.remember(key, secret=True)
        first_team = self._teams.setdefault(_digest(key), team)
        if first_team != team:
            raise UsageError(f"Two teams in {VARIABLE} have the same key. Give each its own.")

    def _set_admin_key(self, key: str) -> None:
        advice = f'Make one with: export {ADMIN_VARIABLE}="$(openssl rand -hex 32)"'
        if not key:
            raise UsageError(f"{ADMIN_VARIABLE} is empty. Unset it, or give it a key.\n{advice}")
        secrets.remember(key, secret=True)
        if not _KEY.fullmatch(key):
            raise UsageError(
                f"{ADMIN_VARIABLE} may hold only printable ASCII, with no spaces.\n{advice}"
            )
        if _digest(key) in self._teams:
            raise UsageError(
                f"{ADMIN_VARIABLE} is the same as a team's key in {VARIABLE}, so that team would "
                f"see every team's figures. Give it a key of its own.\n{advice}"
            )
        self._admin_digest = _digest(key)

    @property
    def teams(self) -> set[str]:
        return set(self._teams.values())

    def team_of(self, authorization: str) -> str | None:
        return self._teams.get(_digest(_bearer_key(authorization)))

    def is_admin(self, authorization: str) -> bool:
        return _digest(_bearer_key(authorization)) == self._admin_digest


def _bearer_key(authorization: str) -> str:
    """Returns an empty key, which is nobody's, for any other scheme."""
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
