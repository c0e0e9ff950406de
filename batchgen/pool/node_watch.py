"""Ends the wait for a node that the autoscaler will never add.

It is needed where the autoscaler's kinds of node cannot be read beforehand, as on KubeRay.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from batchgen.errors import BatchgenError
from batchgen.pool.placement import ACCELERATOR_PREFIX, Placement, Resources, fits

_POLL_INTERVAL_S = 2.0
# An autoscaler decides every 5 s. Version 2 refuses a request that no node can hold, and
# version 1 ignores it. The wait ends after this long in either state.
_REFUSED_S = 15.0
_IGNORED_S = 180.0


@dataclass(frozen=True)
class AutoscalerStatus:
    """Says what the cluster has, and what its autoscaler is doing."""

    nodes: dict[str, Resources]
    is_adding: bool = False  # it has asked for a node, which may take hours to come
    refused: list[Resources] = field(default_factory=list)  # requests that it finds no room for


class NodeWatch:
    def __init__(
        self,
        placement: Placement,
        read_status: Callable[[], AutoscalerStatus],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Make it once a replica has been asked for."""
        self._placement = placement
        self._read_status = read_status
        self._clock = clock
        now = clock()
        self._polled_at = now
        self._not_refused_at = now  # when the request was last seen not to be refused
        self._hopeful_at = now  # when a node that could hold it was last seen, or one was coming

    def check(self) -> None:
        """Raises if no replica will ever start. One that waits for busy nodes goes on waiting."""
        now = self._clock()
        placement = self._placement
        if not placement.awaits_autoscaler or now - self._polled_at < _POLL_INTERVAL_S:
            return
        status = self._read_status()
        self._polled_at = now
        has_room = placement.fits_on(status.nodes)
        is_refused = any(fits(placement.per_node, request) for request in status.refused)
        if has_room or not is_refused:
            self._not_refused_at = now
        if has_room or status.is_adding:
            self._hopeful_at = now
        # The replicas beyond a group's limit are refused too, while the first ones' nodes come.
        if now - max(self._not_refused_at, self._hopeful_at) > _REFUSED_S:
            raise self._no_node("the autoscaler says that it can add none")
        if now - self._hopeful_at > _IGNORED_S:
            raise self._no_node(f"the autoscaler has asked for none in {_IGNORED_S:g} s")

    def _no_node(self, why: str) -> BatchgenError:
        kinds = [name for name in self._placement.resources if name.startswith(ACCELERATOR_PREFIX)]
        declare = ""
        if kinds:
            declare = f" The group must declare the resource {kinds[0]} in rayStartParams."
        return BatchgenError(
            f"A replica needs {self._placement.resources_text}, but no node can hold one, "
            f"and {why}.\n"
            f"Ask for less, or add a worker group that can, with maxReplicas above 0.{declare}\n"
            "If something else will add nodes, set engine.wait_for_nodes: true."
        )
