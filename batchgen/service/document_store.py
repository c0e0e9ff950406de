"""Keeps each team's documents of one kind in a folder of its own."""

import bisect
import re
import threading
from collections.abc import Iterable
from typing import Generic

import msgspec

from batchgen.state.output import Document, Output


class DocumentStore(Generic[Document]):
    """The service is its only writer, so a team's ids are listed once and then kept in memory."""

    def __init__(self, state: Output, name: str, kind: type[Document], ids: re.Pattern[str]):
        self._state, self._folder, self._kind, self._valid = state, f"{state.url}/{name}", kind, ids
        self._ids: dict[str, list[str]] = {}
        self._lock = threading.Lock()

    def get(self, team: str, id_: str) -> Document | None:
        is_id = self._valid.fullmatch(id_)
        return self._state.read(self._url(team, id_), self._kind) if is_id else None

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
                self._ids[team] = sorted(n[:-5] for n in names if n.endswith(".json"))
            return list(self._ids[team])

    def _url(self, team: str, id_: str) -> str:
        return f"{self._folder}/{team}/{id_}.json"


def following(ids: list[str], after: str | None, *, newest_first: bool) -> Iterable[str]:
    """`after` need not exist any more."""
    if newest_first:
        return reversed(ids[: bisect.bisect_left(ids, after)] if after else ids)
    return ids[bisect.bisect_right(ids, after) :] if after else ids
