"""Previews a few records on one of the replicas of a pool on Ray."""

from collections.abc import Iterator

import ray

from batchgen.errors import BatchgenError, Failure, describe
from batchgen.jsontext import JsonObject
from batchgen.pool import autoscaler
from batchgen.pool.node_watch import NodeWatch
from batchgen.pool.pool_spec import PoolSpec
from batchgen.pool.pools import Pools
from batchgen.pool.preview_visit import WAIT_S, PreviewVisit, shown_rows
from batchgen.records import Record


def preview(
    pools: Pools, pool_spec: PoolSpec, records: list[Record]
) -> Iterator[list[JsonObject] | None]:
    """Yields None while it waits, and then each record's row with its request as it was sent."""
    pool, run = pools.attach(pool_spec, max_replicas=1)
    try:
        pools.invite(pool, run, PreviewVisit(pool_spec.context.join, records))
        watch = NodeWatch(pool_spec.placement, autoscaler.outlook)
        while (rows := ray.get(pool.dispatcher.outcome.remote(run, WAIT_S))) is None:
            if error := pool.execution and pool.execution.error:
                raise BatchgenError(f"The replica failed. {describe(error)}")
            watch.check()
            yield None
    except ray.exceptions.RayError as error:
        raise BatchgenError(f"The Ray cluster was lost. {describe(error)}") from None
    finally:
        pools.detach(pool, run, pool_spec.context.job.engine.keep_warm_s)
    if isinstance(rows, Failure) and rows.exit_code == 1 and pools.stop_sharing(pool):
        yield from preview(pools, pool_spec, records)
        return
    yield shown_rows(rows, records)
