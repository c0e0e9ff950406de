"""How full eight replicas are kept."""

import heapq
import random

from benchmarks import measure
from tests.support.jobs import job_file, write_jsonl

REPLICAS, SLOTS = 8, 64
_SHARD_SHARES = (0.6, 0.8, 0.9, 0.95, 0.98, 0.995, 1)


def compare(folder, seconds):
    dice, latencies, total = random.Random(0), [], 0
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
    }
    run = measure.submit(
        job_file(folder, engine=engine | {"args": {"starts": str(folder / "starts")}})
    )
    assert run.summary["records"]["ok"] == len(records)
    starts = [float(note.read_text()) for note in (folder / "starts").iterdir()]
    free_at = sorted(starts * SLOTS)
    for latency in latencies:
        heapq.heapreplace(free_at, free_at[0] + latency)
    ideal, ours = max(free_at) - min(starts), run.began + run.seconds - min(starts)
    print(f"{len(records):,} records. From the first start to the end: {ours:.1f} s")
    print(f"First free slot: {ideal:.1f} s. Ratio: {ours / ideal:.3f}")
