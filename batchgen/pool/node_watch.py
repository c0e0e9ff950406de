"""Ends the wait for a node that an autoscaler, whose kinds of node are unknown, will never add."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from batchgen.errors import BatchgenError
from batchgen.pool.placement import Placement, Resources, fits

LOOK_INTERVAL_S = 2.0
# An autoscaler decides every 5 s. Version 2 says what it cannot hold; version 1 does nothing.
_REFUSED_S = 15.0
_IGNORED_S = 180.0


@dataclass(frozen=True)
class Outlook:
    """Says what the cluster has, and what its autoscaler is doing."""

    nodes: dict[str, Resources]
    is_adding: bool = False  # it has asked for a node, which may take hours to come
    refused: list[Resources] = field(default_factory=list)  # requests that it finds no room for


class NodeWatch:
    def __init__(
        self,
        placement: Placement,
        look: Callable[[], Outlook],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Make it once a replica has been asked for."""
        self._placement, self._look, self._clock = placement, look, clock
        self._looked_at = self._accepted_at = self._hopeful_at = clock()

    def check(self) -> None:
        """Raises if no replica will ever start. One that waits for busy nodes goes on waiting."""
        now, placement = self._clock(), self._placement
        if not placement.awaits_autoscaler or now - self._looked_at < LOOK_INTERVAL_S:
            return
        self._looked_at, outlook = now, self._look()
        has_room = placement.fits_on(outlook.nodes)
        need = placement.per_node
        if has_room or not any(fits(need, asked) for asked in outlook.refused):
            self._accepted_at = now
        if has_room or outlook.is_adding:
            self._hopeful_at = now
        # The replicas beyond a group's limit are refused too, while the first ones' nodes come.
        if now - max(self._accepted_at, self._hopeful_at) > _REFUSED_S:
            raise self._no_node("the autoscaler says that it can add none")
        if now - self._hopeful_at > _IGNORED_S:
            raise self._no_node(f"the autoscaler has asked for none in {_IGNORED_S:g} s")

    def _no_node(self, why: str) -> BatchgenError:
        kinds = [name for name in self._placement.resources if name.startswith("accelerator_type:")]
        declare = (
            f" The group must declare the resource {kinds[0]} in rayStartParams." if kinds else ""
        )
        return BatchgenError(
            f"A replica needs {self._placement.wanted}, but no node can hold one, and {why}.\n"
            f"Ask for less, or add a worker group that can, with maxReplicas above 0.{declare}\n"
            "If something else will add nodes, set engine.wait_for_nodes: true."
        )
