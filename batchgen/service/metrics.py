"""Counts each team's work for Prometheus. A team sees only its own."""

from collections.abc import Iterable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from batchgen.service.documents import Batch, Unended


class TeamMetrics:
    def __init__(self, team: str) -> None:
        self._team = team
        self._registry = CollectorRegistry()

        def counter(name: str, description: str, label: str) -> Counter:
            return Counter(name, description, ("team", "model", label), registry=self._registry)

        self._batches = counter("batchgen_batches", "Batches that have ended", "status")
        self._requests = counter("batchgen_requests", "Requests of those batches", "outcome")
        self._tokens = counter("batchgen_tokens", "Tokens of those batches", "kind")
        self._open = Gauge(
            "batchgen_open_batches",
            "Batches that have yet to end",
            ("team", "status"),
            registry=self._registry,
        )

    def count_ended(self, batch: Batch) -> None:
        labels = (self._team, batch.model or "")
        counts = batch.counts
        self._batches.labels(*labels, batch.status).inc()
        self._requests.labels(*labels, "completed").inc(counts.completed)
        self._requests.labels(*labels, "failed").inc(counts.failed)
        self._tokens.labels(*labels, "input").inc(max(0, counts.input_tokens))
        self._tokens.labels(*labels, "output").inc(max(0, counts.output_tokens))

    def text(self, batches: Iterable[Batch]) -> bytes:
        statuses = [batch.status for batch in batches if batch.team == self._team]
        for status in get_args(Unended):
            self._open.labels(self._team, status).set(statuses.count(status))
        return generate_latest(self._registry)
