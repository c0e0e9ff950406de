"""Adds up the batches that have ended, in one stored document, each exactly once.

A batch is added after it has ended and before it leaves `open/`. The write that adds it also
names it as counted, so after a kill the document itself tells which open batches it includes.
"""

import logging
import threading
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from batchgen.errors import NoSpaceError
from batchgen.service.documents import NOT_RUN_BY_ENDING, Batch, Figures, StoredTotals
from batchgen.service.store import Store
from batchgen.service.upgrade import with_figures
from batchgen.storage.base import in_parallel

_BATCHES_READ_AT_ONCE = 1000

log = logging.getLogger(__name__)


class Totals:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._url = f"{store.url}/totals.json"
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock()  # is never held while storage is waited for
        self._stored = self._read() or self._count_all()

    def figures(self) -> list[Figures]:
        """Returns those of each team and model. It reads nothing from storage."""
        with self._read_lock:
            stored = self._stored
            uncounted = self._uncounted()
        return _summed([*stored.figures, *map(_figures_of, uncounted)])

    def count(self, batch: Batch) -> None:
        """Call it before the batch is closed. One write takes all that have ended meanwhile."""
        with self._write_lock:
            if batch.id in self._stored.counted:
                return
            added = [with_figures(self._store, ended) for ended in self._uncounted()]
            still_open = {id_ for id_ in self._stored.counted if id_ in self._store.open}
            totals = StoredTotals(
                figures=_summed([*self._stored.figures, *map(_figures_of, added)]),
                counted=still_open | {ended.id for ended in added},
            )
            self._write(totals)
            with self._read_lock:
                self._stored = totals

    def _uncounted(self) -> list[Batch]:
        return [batch for batch in self._ended_but_open() if batch.id not in self._stored.counted]

    def _ended_but_open(self) -> list[Batch]:
        return [batch for batch in list(self._store.open.values()) if batch.has_ended]

    def _read(self) -> StoredTotals | None:
        """Returns None if the document is missing or damaged, since it can be made again."""
        data = self._store.storage.read(self._url)
        try:
            return msgspec.json.decode(data or b"", type=StoredTotals)
        except msgspec.DecodeError:
            return None

    def _write(self, totals: StoredTotals) -> None:
        self._store.storage.put(self._url, msgspec.json.encode(totals))

    def _count_all(self) -> StoredTotals:
        urls = self._store.ended.urls()
        if urls:
            log.info("Counting %s earlier batches for the metrics, once.", f"{len(urls):,}")
        figures: list[Figures] = []
        for start in range(0, len(urls), _BATCHES_READ_AT_ONCE):
            found = in_parallel(self._figures_at, urls[start : start + _BATCHES_READ_AT_ONCE])
            figures = _summed([*figures, *filter(None, found)])
        totals = StoredTotals(figures, counted={batch.id for batch in self._ended_but_open()})
        with suppress(NoSpaceError):  # clients must be able to delete files; `count` stores it
            self._write(totals)
        return totals

    def _figures_at(self, url: str) -> Figures | None:
        try:
            batch = msgspec.json.decode(self._store.storage.read(url) or b"", type=Batch)
        except msgspec.DecodeError:
            log.warning("%s is damaged, so the metrics leave that batch out.", url)
            return None
        return _figures_of(with_figures(self._store, batch))


def _figures_of(batch: Batch) -> Figures:
    counts = batch.counts
    requests = {"completed": counts.completed, "failed": counts.failed}
    if batch.status in NOT_RUN_BY_ENDING:
        requests["failed"] -= counts.not_run
        requests[batch.status] = counts.not_run
    return Figures(
        team=batch.team,
        model=batch.model or "",
        batches={batch.status: 1},
        requests=requests,
        # A server may report any number, and a counter must never fall.
        tokens={"input": max(0, counts.input_tokens), "output": max(0, counts.output_tokens)},
        cost=max(0, batch.cost.amount) if batch.cost else 0,
        gpu_hours=batch.cost.gpu_hours if batch.cost else 0,
    )


def _summed(parts: Iterable[Figures]) -> list[Figures]:
    sums: dict[tuple[str, str], Figures] = {}
    for part in parts:
        key = (part.team, part.model)
        sums[key] = sums[key] + part if key in sums else part
    return list(sums.values())
