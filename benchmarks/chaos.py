"""Kills, freezes and removes parts of a real cluster at random, and counts at the server."""

import random
import subprocess
import time
from collections import Counter, defaultdict
from contextlib import closing

import psutil

import batchgen
from tests.support.cluster import Cluster
from tests.support.jobs import assert_each_once, job_file, prompts, start_cli, wait_for
from tests.support.server import WARM_UP, Server

REPLICAS, IN_FLIGHT, ALLOWED_S = 2, 64, 5
FAULTS = ("driver killed", "replica killed", "replica frozen", "node removed")
_FROZEN_S = 13  # long enough to lose its tasks


def run(folder, count, fault_count):
    server, records = Server(), prompts(count)
    server.delay = 0.2
    engine = {
        "type": "openai",
        "base_url": server.url,
        "replicas": REPLICAS,
        "resources": {"GPU": 1},
        "max_concurrency": IN_FLIGHT,
    }
    job = job_file(folder, records, engine=engine)
    with closing(Cluster()) as cluster:
        faults, thaws = _run_with_faults(cluster, server, job, count, fault_count)
    assert_each_once(job, records)
    _report(server, count, faults, thaws)


def _run_with_faults(cluster, server, job, count, fault_count):
    def start():
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return start_cli(
            "submit", job, "--address", cluster.address, env=cluster.environment, **quiet
        )

    def working_replicas():
        time.sleep(0.2)
        found = (r.pid for r in batchgen.status(job).replicas if r.in_flight)
        return [psutil.Process(pid) for pid in found if psutil.pid_exists(pid)]

    dice, faults, thaws = random.Random(0), [], []
    nodes, driver = [cluster.add_node(1) for _ in range(REPLICAS)], start()
    planned = [FAULTS[n % len(FAULTS)] for n in range(fault_count)]
    dice.shuffle(planned)
    for fault in planned:
        goal = len(server.answered) + dice.uniform(0.1, 0.4) * count / fault_count
        wait_for(lambda goal=goal: len(server.answered) > goal)
        replica = dice.choice(wait_for(working_replicas))
        faults.append((time.time(), fault))
        if fault == "driver killed":
            driver.kill()
            driver.wait()
            wait_for(lambda replica=replica: not replica.is_running())
            driver = start()
        elif fault == "replica killed":
            replica.kill()
        elif fault == "replica frozen":
            replica.suspend()
            time.sleep(_FROZEN_S)
            thaws.append(time.time())
            replica.resume()
        else:
            (node,) = [n for n in nodes if n.pid in {p.pid for p in replica.parents()}]
            cluster.remove_node(node)
            nodes[nodes.index(node)] = cluster.add_node(1)
    server.delay = 0
    assert driver.wait() == 0
    return faults, thaws


def _report(server, count, faults, thaws):
    answers = defaultdict(list)
    for at, prompt in server.answered:
        answers[prompt].append(at)
    del answers[WARM_UP]
    repeats = server.seen.total() - count
    recent = sum(any(0 <= then - at < ALLOWED_S for then, _ in faults) for at, _ in server.answered)
    bound = recent + sum(IN_FLIGHT * (REPLICAS if "driver" in what else 1) for _, what in faults)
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
