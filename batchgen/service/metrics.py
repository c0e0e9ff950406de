"""Writes the service's figures for Prometheus, from memory. A team sees only its own."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from batchgen.service.batch_driver import BatchDriver
from batchgen.service.documents import Batch, Ending, Figures, Unended
from batchgen.service.engine_states import EngineState
from batchgen.service.models import Models
from batchgen.service.store import Store


@dataclass(frozen=True)
class Metrics:
    teams: set[str]  # that have a key
    models: Models
    store: Store
    batch_driver: BatchDriver

    def of_team(self, team: str) -> bytes:
        figures = self.batch_driver.totals.figures()
        return generate_latest(_Collected(list(self._of_teams([team], figures))))

    def of_service(self) -> bytes:
        """Includes the teams that have no key any more."""
        figures = self.batch_driver.totals.figures()
        teams = self.teams | self.store.file_sizes.teams()
        teams |= {one.team for one in figures}
        teams |= {batch.team for batch in list(self.store.open.values())}
        families = [*self._of_teams(sorted(teams), figures), self._engine_states()]
        return generate_latest(_Collected(families))

    def _of_teams(self, teams: list[str], figures: list[Figures]) -> Iterator[Metric]:
        # Prometheus misses a counter's first increase unless it has seen that counter at zero.
        by_labels = {
            (team, model): Figures(team, model) for team in teams for model in self.models.by_name
        }
        by_labels |= {(one.team, one.model): one for one in figures if one.team in teams}
        batches = list(self.store.open.values())
        yield from _counters(list(by_labels.values()))
        yield self._stored_bytes(teams)
        yield _open_batches(teams, batches)
        yield from self._queues(teams, batches)

    def _stored_bytes(self, teams: list[str]) -> Metric:
        stored = GaugeMetricFamily("batchgen_stored_bytes", "Size of the files", labels=["team"])
        for team in teams:
            stored.add_metric([team], self.store.file_sizes.total(team))
        return stored

    def _queues(self, teams: list[str], batches: list[Batch]) -> list[Metric]:
        waiting: Counter[tuple[str, str]] = Counter()
        unanswered: Counter[tuple[str, str]] = Counter()
        for batch in batches:
            job = self.models.by_name.get(batch.model or "")
            if job is None or batch.status != "in_progress":
                continue
            queue = (batch.team, job.model.name)
            unanswered[queue] += batch.total - batch.counts.completed - batch.counts.failed
            if self.batch_driver.waiting_for(batch):
                waiting[queue] += 1

        labels = ["team", "model"]
        queued_batches = GaugeMetricFamily(
            "batchgen_queued_batches", "Batches that wait to run", labels=labels
        )
        queued_requests = GaugeMetricFamily(
            "batchgen_queued_requests", "Requests that have no result yet", labels=labels
        )
        for team in teams:
            for model in self.models.jobs:
                queued_batches.add_metric([team, model], waiting[team, model])
                queued_requests.add_metric([team, model], unanswered[team, model])
        return [queued_batches, queued_requests]

    def _engine_states(self) -> Metric:
        states = GaugeMetricFamily(
            "batchgen_engine_state", "1 for the engine's state", labels=["model", "state"]
        )
        for model in self.models.jobs:
            current = self.batch_driver.engine_states.state_of(model)
            for state in get_args(EngineState):
                states.add_metric([model, state], int(state == current))
        return states


@dataclass(frozen=True)
class _Collected(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _counters(figures: list[Figures]) -> list[Metric]:
    def counter(name: str, description: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(name, description, labels=["team", "model", *labels])

    batches = counter("batchgen_batches", "Batches that have ended", "status")
    requests = counter("batchgen_requests", "Requests of those batches", "outcome")
    tokens = counter("batchgen_tokens", "Tokens of those batches", "kind")
    cost = counter("batchgen_cost", "Cost of those batches, at the model file's prices")
    gpu_hours = counter("batchgen_gpu_hours", "GPU hours of those batches")
    for one in figures:
        labels = [one.team, one.model]
        for ending in get_args(Ending):
            batches.add_metric([*labels, ending], one.batches.get(ending, 0))
            requests.add_metric([*labels, ending], one.requests.get(ending, 0))
        for kind in ("input", "output"):
            tokens.add_metric([*labels, kind], one.tokens.get(kind, 0))
        cost.add_metric(labels, one.cost)
        gpu_hours.add_metric(labels, one.gpu_hours)
    return [batches, requests, tokens, cost, gpu_hours]


def _open_batches(teams: list[str], batches: list[Batch]) -> Metric:
    counts = Counter((batch.team, batch.status) for batch in batches)
    open_batches = GaugeMetricFamily(
        "batchgen_open_batches", "Batches that have yet to end", labels=["team", "status"]
    )
    for team in teams:
        for status in get_args(Unended):
            open_batches.add_metric([team, status], counts[team, status])
    return open_batches
