"""Owns the pools: it gives each run one, and releases those that nothing needs."""

import threading
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from batchgen.pool import cluster
from batchgen.pool.placement import fit_together
from batchgen.pool.pool import Pool
from batchgen.pool.pool_spec import PoolSpec

_RELEASE_TIMEOUT_S = 60.0


class Pools:
    """A command owns one of these for its own length, and a warm owner for longer."""

    def __init__(self, *, is_warm: bool = False) -> None:
        """A warm owner serves several commands, each from a thread of its own."""
        self.is_warm = is_warm
        self._pools: list[Pool] = []
        self._released: list[Pool] = []  # whose processes may still be ending
        # For each chain, the engine keys of its current step and of those after it.
        self._chain_keys: dict[object, list[str]] = {}
        self._unshareable: set[str] = set()  # keys whose engines did not start on a shared GPU
        self._lock = threading.RLock()

    @property
    def current(self) -> list[Pool]:
        return list(self._pools)

    def expect(self, chain: object, keys: list[str]) -> None:
        """Takes the engine keys of a chain's next step and of those after it."""
        with self._lock:
            if keys:
                self._chain_keys[chain] = keys
            else:
                self._chain_keys.pop(chain, None)
            self.tidy()

    def attach(self, pool_spec: PoolSpec, max_replicas: int | None = None) -> tuple[Pool, str]:
        """Returns a pool, and the run's id there. `max_replicas` is all that the run can use."""
        job_name = pool_spec.context.job.name
        with self._lock:
            if pool_spec.key in self._unshareable:
                pool_spec = pool_spec.unshared()
            is_kept = self.is_warm or self._is_needed_by_later_step(pool_spec.key)
            if pool := self._find_reusable(pool_spec):
                pool.is_kept = is_kept
                return pool, pool.add_run(job_name)
            if max_replicas and not is_kept:
                replicas = min(pool_spec.placement.replicas, max_replicas)
                placement = replace(pool_spec.placement, replicas=replicas)
                pool_spec = replace(pool_spec, placement=placement)
            pool = Pool(pool_spec, is_kept)
            self._pools.append(pool)
            return pool, pool.add_run(job_name)

    def stop_sharing(self, pool: Pool) -> bool:
        """Gives the next pool of this key whole GPUs. Returns False unless `auto` shared them."""
        if pool.spec.placement.unshared is None:
            return False
        with self._lock:
            self._unshareable.add(pool.spec.key)
            pool.is_kept = False
        return True

    def invite(self, pool: Pool, run: str, visit: Any) -> None:
        """Has the pool's replicas work for the run, and starts them if it is the first."""
        pool.dispatcher.invite.remote(run, visit, pool.is_kept)
        if not pool.executions:
            self.tidy()
            self.wait_until_gone(pool.spec.placement.resources)
            with self._lock:
                if not pool.executions:
                    pool.start_replicas()

    def grow(self, pool: Pool, size: int) -> None:
        """Several runs on one pool may each see the same new node."""
        with self._lock:
            pool.grow_to(size)

    def detach(self, pool: Pool, run: str, keep_warm_s: float) -> None:
        has_engines = pool.close_run(run)
        with self._lock:
            del pool.runs[run]
            pool.warm_until = max(pool.warm_until, time.time() + keep_warm_s)
            if not has_engines and not pool.runs:
                self._release(pool, was_idle=False)
            self.tidy()

    def tidy(self) -> None:
        """Releases each idle pool whose time is up, or that is in the way of a busy one."""
        with self._lock:
            expected = {key for keys in self._chain_keys.values() for key in keys}
            for pool in sorted(self._idle(), key=lambda pool: pool.warm_until):
                is_wanted = pool.spec.key in expected or time.time() < pool.warm_until
                if pool.is_lost or not is_wanted or self._is_in_the_way(pool):
                    self._release(pool, was_idle=True)

    def release_idle(self, *, only_with_devices: bool = False) -> int:
        """Returns how many pools it has ended, once they are gone."""
        with self._lock:
            idle = self._idle()
            if only_with_devices:
                idle = [pool for pool in idle if pool.spec.placement.resources]
            for pool in idle:
                self._release(pool, was_idle=True)
        self.wait_until_gone()
        return len(idle)

    def wait_until_gone(self, resources: Collection[str] | None = None) -> None:
        """Waits for the released pools that held any of these, so that their memory is free.

        With no `resources`, it waits for all released pools.
        """
        for pool in list(self._released):
            if pool.ending and (resources is None or _holds_any(pool, resources)):
                pool.ending.join(_RELEASE_TIMEOUT_S)

    def _is_needed_by_later_step(self, key: str) -> bool:
        return any(key in keys[1:] for keys in self._chain_keys.values())

    def _find_reusable(self, pool_spec: PoolSpec) -> Pool | None:
        for pool in self._pools:
            is_same = pool.spec.key == pool_spec.key and pool.spec.revision == pool_spec.revision
            if is_same and pool.is_kept and not pool.is_lost:
                return pool
        return None

    def _idle(self) -> list[Pool]:
        return [pool for pool in self._pools if not pool.runs]

    def _is_in_the_way(self, idle: Pool) -> bool:
        """Tells whether a busy pool may lack room because of what the idle one holds."""
        held = idle.spec.placement.resources
        competing = [pool for pool in self._pools if _holds_any(pool, held)]  # with `idle` itself
        if not any(pool.runs for pool in competing):
            return False
        nodes = list(cluster.live_nodes().values())
        return not fit_together([pool.spec.placement for pool in competing], nodes)

    def _release(self, pool: Pool, *, was_idle: bool) -> None:
        self._pools.remove(pool)
        pool.release(was_idle=was_idle)
        still_ending = [
            other for other in self._released if other.ending and other.ending.is_alive()
        ]
        self._released = [pool, *still_ending]


def _holds_any(pool: Pool, resources: Collection[str]) -> bool:
    return any(name in resources for name in pool.spec.placement.resources)
