"""Owns the pools: it gives each run one, and releases those that nothing needs."""

import threading
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from batchgen.pool import cluster
from batchgen.pool.placement import Resources, fit_together
from batchgen.pool.pool import Pool
from batchgen.pool.pool_spec import PoolSpec

_ENDING_S = 60.0


class Pools:
    """A command owns one of these for its own length, and a warm owner for longer."""

    def __init__(self, *, is_warm: bool = False) -> None:
        """A warm owner serves several commands, each from a thread of its own."""
        self.is_warm = is_warm
        self._pools: list[Pool] = []
        self._ending: list[Pool] = []
        self._steps: dict[
            object, list[str]
        ] = {}  # the keys of each chain's steps, from the current
        self._unshareable: set[str] = set()  # keys whose engines did not start on a shared GPU
        self._lock = threading.RLock()

    @property
    def current(self) -> list[Pool]:
        return list(self._pools)

    def expect(self, chain: object, keys: list[str]) -> None:
        """Takes the engine keys of a chain's next step and of those after it."""
        with self._lock:
            self._steps[chain] = keys
            if not keys:
                del self._steps[chain]
            self.tidy()

    def attach(self, pool_spec: PoolSpec, max_replicas: int | None = None) -> tuple[Pool, str]:
        """Returns a pool, and the run's name there. `max_replicas` is all that the run can use."""
        with self._lock:
            if pool_spec.key in self._unshareable:
                pool_spec = pool_spec.unshared()
            is_kept = self.is_warm or any(
                pool_spec.key in keys[1:] for keys in self._steps.values()
            )
            for pool in self._pools:
                is_same = (pool.spec.key, pool.spec.revision) == (pool_spec.key, pool_spec.revision)
                if is_same and pool.is_kept and not pool.is_lost:
                    pool.is_kept = is_kept
                    return pool, pool.add_run(pool_spec.context.job.name)
            if max_replicas and not is_kept:
                replicas = min(pool_spec.placement.replicas, max_replicas)
                pool_spec = replace(
                    pool_spec, placement=replace(pool_spec.placement, replicas=replicas)
                )
            self._pools.append(pool := Pool(pool_spec, is_kept))
            return pool, pool.add_run(pool_spec.context.job.name)

    def stop_sharing(self, pool: Pool) -> bool:
        """Gives the next pool of this key whole GPUs. Returns False if that changes nothing."""
        if pool.spec.placement.unshared is None:
            return False
        with self._lock:
            self._unshareable.add(pool.spec.key)
            pool.is_kept = False
        return True

    def invite(self, pool: Pool, run: str, visit: Any) -> None:
        """Has the pool's replicas work for the run, and starts them if it is the first."""
        pool.dispatcher.invite.remote(run, visit, pool.is_kept)
        if pool.execution is None:
            self.tidy()
            self.wait_until_gone(pool.spec.placement.resources)
            with self._lock:
                if pool.execution is None:
                    pool.start_replicas()

    def detach(self, pool: Pool, run: str, keep_warm_s: float) -> None:
        has_engines = pool.close_run(run)
        with self._lock:
            del pool.runs[run]
            pool.warm_until = max(pool.warm_until, time.time() + keep_warm_s)
            if not (has_engines or pool.runs):
                self._release(pool, was_idle=False)
            self.tidy()

    def tidy(self) -> None:
        """Releases each idle pool whose time is up, or that is in the way of a busy one."""
        with self._lock:
            expected = {key for keys in self._steps.values() for key in keys}
            for pool in sorted(self._idle(), key=lambda pool: pool.warm_until):
                is_wanted = pool.spec.key in expected or time.time() < pool.warm_until
                if pool.is_lost or not is_wanted or self._is_in_the_way(pool):
                    self._release(pool, was_idle=True)

    def release_idle(self, *, only_with_devices: bool = False) -> int:
        """Returns how many pools it has ended, once they are gone."""
        with self._lock:
            idle = [p for p in self._idle() if p.spec.placement.resources or not only_with_devices]
            for pool in idle:
                self._release(pool, was_idle=True)
        self.wait_until_gone()
        return len(idle)

    def wait_until_gone(self, resources: Collection[str] | None = None) -> None:
        """Waits for the released pools that held any of these, so that their memory is free."""
        for pool in list(self._ending):
            is_rival = resources is None or pool.spec.placement.resources.keys() & resources
            if pool.ending and is_rival:
                pool.ending.join(_ENDING_S)

    def _idle(self) -> list[Pool]:
        return [pool for pool in self._pools if not pool.runs]

    def _is_in_the_way(self, idle: Pool) -> bool:
        held: Resources = idle.spec.placement.resources
        rivals = [p for p in self._pools if p.spec.placement.resources.keys() & held.keys()]
        if not any(pool.runs for pool in rivals):
            return False
        nodes = list(cluster.live_nodes().values())
        return not fit_together([pool.spec.placement for pool in rivals], nodes)

    def _release(self, pool: Pool, *, was_idle: bool) -> None:
        self._pools.remove(pool)
        pool.release(was_idle=was_idle)
        self._ending = [
            pool,
            *(one for one in self._ending if one.ending and one.ending.is_alive()),
        ]
