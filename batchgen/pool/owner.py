"""Gives one command its use of the pools, in the process that owns them."""

from collections.abc import Iterator

from batchgen.jsontext import JsonObject
from batchgen.pool import cluster
from batchgen.pool.pipeline import RayPipeline
from batchgen.pool.placement import Resources
from batchgen.pool.pool_spec import PoolSpec
from batchgen.pool.pools import Pools
from batchgen.pool.preview import preview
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
        return preview(self._pools, pool_spec, records)
