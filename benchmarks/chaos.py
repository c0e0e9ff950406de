"""Kills, freezes and removes parts of a real cluster at random, and counts at the server."""

import os
import random
import subprocess
import time
from collections import Counter, defaultdict
from contextlib import closing

import psutil

import batchgen
from batchgen.launch import warm
from tests.support.cluster import Cluster
from tests.support.jobs import assert_each_once, is_alive, job_file, prompts, start_cli, wait_for
from tests.support.server import WARM_UP, Server

REPLICAS, IN_FLIGHT, ALLOWED_S = 2, 64, 5
FAULTS = ("driver killed", "replica killed", "replica frozen")
_FROZEN_S = 13  # long enough to lose its tasks


class _OnCluster:
    """One job, whose replicas each have a node."""

    def __init__(self):
        self.tags, self.fault, self.engine = "p", "node removed", {"resources": {"GPU": 1}}
        self._cluster = Cluster()
        self._nodes = [self._cluster.add_node(1) for _ in range(REPLICAS)]
        self.options, self.environment = (
            ["--address", self._cluster.address],
            self._cluster.environment,
        )

    def strike(self, replica):
        (node,) = [n for n in self._nodes if n.pid in {p.pid for p in replica.parents()}]
        self._cluster.remove_node(node)
        self._nodes[self._nodes.index(node)] = self._cluster.add_node(1)

    def close(self):
        self._cluster.close()


class _OnWarmPool:
    """Two jobs at once, on the one pool of a warm owner."""

    def __init__(self):
        self.tags, self.fault, self.engine = "ab", "owner killed", {}
        self.options, self.environment = ["--keep-warm", 600], os.environ

    def strike(self, replica):
        (pool,) = warm.list_engines()
        psutil.Process(pool.owner_pid).kill()
        wait_for(lambda: not is_alive(replica))

    def close(self):
        warm.stop_idle()


def run(folder, count, fault_count, two_jobs):
    server = Server()
    server.delay = 0.2
    engine = {
        "type": "openai",
        "base_url": server.url,
        "replicas": REPLICAS,
        "max_concurrency": IN_FLIGHT,
    }
    with closing(_OnWarmPool() if two_jobs else _OnCluster()) as site:
        records = {tag: prompts(count // len(site.tags), tag) for tag in site.tags}
        jobs = [
            job_file(folder / tag, records[tag], engine=engine | site.engine) for tag in records
        ]
        faults, thaws = _run_with_faults(site, server, jobs, count, fault_count)
    for job, expected in zip(jobs, records.values(), strict=True):
        assert_each_once(job, expected)
    _report(server, count, faults, thaws)


def _run_with_faults(site, server, jobs, count, fault_count):
    def start(job):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return start_cli("submit", job, *site.options, env=site.environment, **quiet)

    def shared_replicas():
        """Returns those on which every job has requests in flight."""
        time.sleep(0.2)
        busy = ({r.pid for r in batchgen.status(job).replicas if r.in_flight} for job in jobs)
        return [
            psutil.Process(pid) for pid in sorted(set.intersection(*busy)) if psutil.pid_exists(pid)
        ]

    dice, faults, thaws = random.Random(0), [], []
    drivers, kinds = {job: start(job) for job in jobs}, [*FAULTS, site.fault]
    planned = [kinds[n % len(kinds)] for n in range(fault_count)]
    dice.shuffle(planned)
    for fault in planned:
        goal = len(server.answered) + dice.uniform(0.1, 0.4) * count / fault_count
        wait_for(lambda goal=goal: len(server.answered) > goal)
        replica = dice.choice(wait_for(shared_replicas))
        faults.append((time.time(), fault))
        if fault == "driver killed":
            drivers[job := dice.choice(jobs)].kill()
            drivers[job].wait()
            wait_for(lambda replica=replica: len(jobs) > 1 or not replica.is_running())
            drivers[job] = start(job)
        elif fault == "replica killed":
            replica.kill()
        elif fault == "replica frozen":
            replica.suspend()
            time.sleep(_FROZEN_S)
            thaws.append(time.time())
            replica.resume()
        else:
            site.strike(replica)
        if fault == "owner killed":
            assert [driver.wait() for driver in drivers.values()] == [1] * len(jobs)
            drivers = {job: start(job) for job in jobs}
    server.delay = 0
    assert [driver.wait() for driver in drivers.values()] == [0] * len(jobs)
    return faults, thaws


def _report(server, count, faults, thaws):
    answers = defaultdict(list)
    for at, prompt in server.answered:
        answers[prompt].append(at)
    del answers[WARM_UP]
    repeats = server.seen.total() - count
    recent = sum(any(0 <= then - at < ALLOWED_S for then, _ in faults) for at, _ in server.answered)
    bound = recent + sum(
        IN_FLIGHT * (REPLICAS if what.startswith(("driver", "owner")) else 1) for _, what in faults
    )
    # How long before the next fault each lost answer had been given. A replica that wakes sends a
    # few requests before it learns that its tasks are gone; those count only towards the bound.
    ages = [
        min((then - at for then, _ in faults if then > at - 1), default=float("inf"))
        for times in answers.values()
        if not any(0 <= at - thaw < 2 for at in times for thaw in thaws)
        for at in times[:-1]
    ]
    kinds = ", ".join(f"{n} x {what}" for what, n in Counter(what for _, what in faults).items())
    print(f"{count:,} records, each ok once, after: {kinds}")
    print(f"Sent twice: {repeats:,}, of {bound:,} allowed. Oldest lost answer: {max(ages):.1f} s")
    assert repeats <= bound
    assert max(ages) <= ALLOWED_S
