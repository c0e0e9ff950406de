"""Decides when a pool with no `engine.replicas` grows onto nodes that have joined."""

import time
from collections.abc import Callable

from batchgen.pool.placement import Placement, Resources

_POLL_INTERVAL_S = 2.0


class GrowthWatch:
    """It goes by the GPUs that are free, and that were free at the poll before.

    To ask for any others would make an autoscaler add nodes, to which the pool would grow again.
    """

    def __init__(
        self,
        placement: Placement,
        read_nodes: Callable[[], dict[str, Resources]],
        read_free: Callable[[], dict[str, Resources]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._placement = placement
        self._read_nodes = read_nodes
        self._read_free = read_free
        self._clock = clock
        self._polled_at = clock()
        self._earlier_room = 0

    def wanted_size(self, size: int, running: int, open_tasks: int) -> int:
        """Of the pool's `size` replicas, some are `running`, and the others wait for room."""
        now = self._clock()
        is_due = now - self._polled_at >= _POLL_INTERVAL_S
        if not (self._placement.fills_cluster and is_due and open_tasks > size):
            return size
        self._polled_at = now
        room = running + self._placement.room_on(self._read_free())
        if room > size:  # a replica that spans nodes may be running, and hold no GPU yet
            room = min(room, self._placement.room_on(self._read_nodes()))
        steady_room = min(room, self._earlier_room)
        self._earlier_room = room
        return max(size, min(steady_room, open_tasks))
