"""Kills the driver or an actor at random, again and again, and counts at the server."""

import os
import random
import signal
import subprocess
import time
from collections import defaultdict

import psutil

import batchgen
from tests.support.jobs import assert_each_once, job_file, prompts, start_cli, wait_for
from tests.support.server import WARM_UP, Server

REPLICAS, IN_FLIGHT, ALLOWED_S = 2, 64, 5


def run(folder, count, kills):
    server, dice, records = Server(), random.Random(0), prompts(count)
    server.delay = 0.1
    engine = {
        "type": "openai",
        "base_url": server.url,
        "replicas": REPLICAS,
        "max_concurrency": IN_FLIGHT,
    }
    job = job_file(folder, records, engine=engine)

    def start():
        return start_cli("submit", job, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    driver, killed = start(), []
    while len(killed) < kills:
        goal = len(server.answered) + dice.uniform(0.3, 1.2) * count / kills
        wait_for(lambda goal=goal: len(server.answered) > goal)
        actors = wait_for(
            lambda: [r.pid for r in batchgen.status(job).replicas if psutil.pid_exists(r.pid)]
        )
        victim = driver.pid if dice.random() < 0.5 else dice.choice(actors)
        os.kill(victim, signal.SIGKILL)
        killed.append((time.time(), "driver" if victim == driver.pid else "actor"))
        if victim == driver.pid:
            driver.wait()
            driver = start()
    server.delay = 0
    assert driver.wait() == 0
    assert_each_once(job, records)

    answers = defaultdict(list)
    for at, prompt in server.answered:
        answers[prompt].append(at)
    del answers[WARM_UP]
    repeats = server.seen.total() - count
    recent = sum(any(0 <= kill - at < ALLOWED_S for kill, _ in killed) for at, _ in server.answered)
    bound = recent + sum(IN_FLIGHT * (REPLICAS if who == "driver" else 1) for _, who in killed)
    # How long before the next kill each lost answer had been given.
    ages = [
        min((kill - at for kill, _ in killed if kill > at - 1), default=float("inf"))
        for times in answers.values()
        for at in times[:-1]
    ]
    drivers = sum(who == "driver" for _, who in killed)
    print(
        f"{count:,} records, each ok once, after {drivers} driver and {kills - drivers} actor kills"
    )
    print(f"Sent twice: {repeats:,}, of {bound:,} allowed. Oldest lost answer: {max(ages):.1f} s")
    assert repeats <= bound
    assert max(ages) <= ALLOWED_S
