"""Gives one command its use of the pools, in the process that owns them."""

from collections.abc import Iterator

import ray

from batchgen.errors import BatchgenError, Failure, describe
from batchgen.jsontext import JsonObject
from batchgen.pool import autoscaler, cluster
from batchgen.pool.node_watch import NodeWatch
from batchgen.pool.pipeline import RayPipeline
from batchgen.pool.placement import Resources
from batchgen.pool.pool_spec import PoolSpec
from batchgen.pool.pools import Pools
from batchgen.pool.preview_visit import POLL_S, PreviewVisit, shown_rows
from batchgen.records import Record
from batchgen.run.runner import Work


class RayOwner:
    def __init__(self, pools: Pools | None = None) -> None:
        self._pools = pools or Pools()

    def live_nodes(self) -> dict[str, Resources]:
        return cluster.live_nodes()

    def expect(self, keys: list[str]) -> None:
        self._pools.expect(self, keys)

    def start(self, pool_spec: PoolSpec, work: Work) -> RayPipeline:
        return RayPipeline(self._pools, pool_spec, work)

    def preview(
        self, pool_spec: PoolSpec, records: list[Record]
    ) -> Iterator[list[JsonObject] | None]:
        """Yields None while it waits, and then each record's row with its request as sent."""
        pools = self._pools
        pool, run = pools.attach(pool_spec, max_replicas=1)
        try:
            pools.invite(pool, run, PreviewVisit(pool_spec.context.join, records))
            node_watch = NodeWatch(pool_spec.placement, autoscaler.status)
            while (outcome := ray.get(pool.dispatcher.outcome.remote(run, POLL_S))) is None:
                for execution in pool.executions:
                    if execution.error:
                        raise BatchgenError(f"The replica failed. {describe(execution.error)}")
                node_watch.check()
                yield None
        except ray.exceptions.RayError as error:
            raise BatchgenError(f"The Ray cluster was lost. {describe(error)}") from None
        finally:
            pools.detach(pool, run, pool_spec.context.job.engine.keep_warm_s)
        has_failed = isinstance(outcome, Failure) and outcome.exit_code == BatchgenError.exit_code
        if has_failed and pools.stop_sharing(pool):  # it may start with a whole GPU
            yield from self.preview(pool_spec, records)
        else:
            yield shown_rows(outcome, records)
