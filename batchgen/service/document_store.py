"""Keeps each team's documents of one kind in a folder of its own."""

import bisect
import re
import threading
from typing import Generic

import msgspec

from batchgen.state.output import Document, Output


class DocumentStore(Generic[Document]):
    """The service is its only writer, so a team's ids are listed once and then kept in memory."""

    def __init__(
        self, state: Output, name: str, kind: type[Document], id_pattern: re.Pattern[str]
    ) -> None:
        self._state = state
        self._folder = f"{state.url}/{name}"
        self._kind = kind
        self._id_pattern = id_pattern
        self._ids: dict[str, list[str]] = {}  # by team, sorted
        self._lock = threading.Lock()

    def get(self, team: str, id_: str) -> Document | None:
        if not self._id_pattern.fullmatch(id_):  # it comes from a client, and goes into a path
            return None
        return self._state.read(self._url(team, id_), self._kind)

    def put(self, team: str, id_: str, document: Document) -> None:
        self._state.storage.put(self._url(team, id_), msgspec.json.encode(document))
        with self._lock:
            ids = self._ids.get(team)
            if ids is not None and id_ not in ids:
                bisect.insort(ids, id_)

    def delete(self, team: str, id_: str) -> None:
        self._state.storage.delete(self._url(team, id_))
        with self._lock:
            if id_ in self._ids.get(team, ()):
                self._ids[team].remove(id_)

    def ids(self, team: str) -> list[str]:
        """Returns them oldest first."""
        with self._lock:
            if team not in self._ids:
                names = self._state.storage.children(f"{self._folder}/{team}")
                self._ids[team] = sorted(
                    name.removesuffix(".json") for name in names if name.endswith(".json")
                )
            return list(self._ids[team])

    def teams(self) -> list[str]:
        return self._state.storage.children(self._folder)

    def urls(self) -> list[str]:
        """Returns those of every team."""
        return [self._url(team, id_) for team in self.teams() for id_ in self.ids(team)]

    def _url(self, team: str, id_: str) -> str:
        return f"{self._folder}/{team}/{id_}.json"
