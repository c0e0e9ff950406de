"""Measures how full eight replicas are kept."""

import heapq
import math
import random
import statistics

from benchmarks import measure
from tests.support.jobs import job_file, write_jsonl

REPLICAS, SLOTS = 8, 64
_SLOW_REPLICA = 2
_SHARD_SHARES = (0.6, 0.8, 0.9, 0.95, 0.98, 0.995, 1)


def compare(folder, seconds, has_slow_replica, runs):
    slow = _SLOW_REPLICA if has_slow_replica else None
    ratios = [_run(folder / str(seed), seconds, slow, seed) for seed in range(runs)]
    print(f"Median ratio: {statistics.median(ratios):.3f}")


def _run(folder, seconds, slow, seed):
    dice, latencies, total = random.Random(seed), [], 0
    while total < (seconds - 25) * REPLICAS * SLOTS:
        latencies.append(
            round(dice.lognormvariate(0, 0.4) * (15 if dice.random() < 0.01 else 1), 3)
        )
        total += latencies[-1]
    records = [{"prompt": f"{n} takes {latency}"} for n, latency in enumerate(latencies)]
    start = 0
    for number, share in enumerate(_SHARD_SHARES):
        write_jsonl(
            folder / "in" / f"{number}.jsonl", records[start : (start := int(len(records) * share))]
        )
    (folder / "starts").mkdir()
    engine = {
        "type": "benchmarks.simulated:Sleeping",
        "replicas": REPLICAS,
        "max_concurrency": SLOTS,
        "args": {"starts": str(folder / "starts"), "slow": slow},
    }
    run = measure.submit(job_file(folder, engine=engine))
    assert run.summary["records"]["ok"] == len(records)
    starts = [float((folder / "starts" / str(n)).read_text()) for n in range(REPLICAS)]
    # The slow replica counts as a tenth of the slots at full speed. Otherwise one slow answer on it
    # would set the yardstick's time, and any scheduler would look good.
    slots = [math.ceil(SLOTS / 10) if n == slow else SLOTS for n in range(REPLICAS)]
    free_at = sorted(at for at, count in zip(starts, slots, strict=True) for _ in range(count))
    for latency in latencies:
        heapq.heapreplace(free_at, free_at[0] + latency)
    ideal, ours = max(free_at) - min(starts), run.began + run.seconds - min(starts)
    repeated = run.summary["spent"]["completion_tokens"] / run.summary["tokens"]["completion"] - 1
    print(
        f"{len(records):,} records. From the first start to the end: {ours:.1f} s. "
        f"First free slot: {ideal:.1f} s. Ratio: {ours / ideal:.3f}. Repeated: {repeated:.1%}",
        flush=True,
    )
    return ours / ideal
