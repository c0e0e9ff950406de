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
        self.generated_key = None if given else f"sk-{token_urlsafe(32)}"
        self._teams: dict[bytes, str] = {}  # by the key's digest
        text = given or f"default={self.generated_key}"
        has_any_entry = bool(text.strip(", "))
        for number, entry in enumerate(text.split(","), 1):
            if has_any_entry and not entry.strip():  # a stray comma
                continue
            self._add(number, entry)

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

    @property
    def teams(self) -> set[str]:
        return set(self._teams.values())

    def team_of(self, authorization: str) -> str | None:
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer":
            return None
        return self._teams.get(_digest(key.strip()))


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
