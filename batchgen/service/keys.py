"""Knows which team a key belongs to. Only digests of the keys are kept."""

import hashlib
import os
import re
from secrets import token_urlsafe

from batchgen import secrets
from batchgen.errors import UsageError

VARIABLE = "BATCHGEN_API_KEYS"
_ENTRY = re.compile(r"\s*([A-Za-z0-9][\w.-]{0,63})\s*=\s*([!-~]+)\s*", re.ASCII)


class Keys:
    def __init__(self) -> None:
        """Takes the variable out of the environment, so that no engine or worker inherits it."""
        given = os.environ.pop(VARIABLE, "").strip()
        self.made_up = None if given else f"sk-{token_urlsafe(32)}"
        self._teams: dict[bytes, str] = {}
        for number, entry in enumerate((given or f"default={self.made_up}").split(","), 1):
            if given.strip(", ") and not entry.strip():
                continue
            if not (found := _ENTRY.fullmatch(entry)):
                raise UsageError(
                    f"Entry {number} of {VARIABLE} is not TEAM=KEY. Write it as in "
                    "search=KEY1,ads=KEY2, with letters, digits, - and _ in a team's name."
                )
            secrets.remember(found[2], secret=True)
            if self._teams.setdefault(_digest(found[2]), found[1]) != found[1]:
                raise UsageError(f"Two teams in {VARIABLE} have the same key. Give each its own.")

    @property
    def teams(self) -> set[str]:
        return set(self._teams.values())

    def team_of(self, authorization: str) -> str | None:
        scheme, _, key = authorization.partition(" ")
        return self._teams.get(_digest(key.strip())) if scheme.lower() == "bearer" else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
