"""Each benchmark runs its contestants one after another, and prints ratios."""

import os
import tempfile
from pathlib import Path

import click

from batchgen.preflight.node import inspect_node
from benchmarks import (
    bucket,
    cascade,
    chaos,
    engine,
    memory,
    order,
    overhead,
    per_record,
    pool,
    reading,
    scale,
    scheduler,
    serve,
    turns,
    warm,
    workloads,
)
from benchmarks.gpu import compare as gpu
from benchmarks.gpu.contestants import PEERS, YARDSTICK
from benchmarks.gpu.works import WORKS
from tests.support import release_path
from tests.support.offline import CHAT_MODEL, EMBEDDING_MODEL, RERANKER, go_offline

_FORMATS = ("parquet", "delta", "jsonl", "csv")
_RIVALS = (*PEERS, YARDSTICK)
_runs = click.option("--runs", default=3, type=click.IntRange(1))


@click.group()
@click.pass_context
def main(context):
    go_offline()
    context.obj = Path(context.with_resource(tempfile.TemporaryDirectory(prefix="bench-")))


@main.command("engine")
@click.argument("workload", default="docqa")
@click.option("--model", default=CHAT_MODEL, help="It must be in the local cache.")
@click.option("--kv-cache-bytes", type=int, help="Default: 8,704 tokens of the default model.")
@click.option("--against", multiple=True, type=click.Choice(engine.OTHERS), default=engine.OTHERS)
@click.pass_obj
def compare_engines(folder, workload, model, kv_cache_bytes, against):
    """Real vLLM. WORKLOAD is an OpenAI batch file, or `docqa` or `plain` for a generated one."""
    path = workloads.generate(workload, folder) if workload in workloads.SHAPES else Path(workload)
    engine.compare(folder, path.absolute(), model, kv_cache_bytes, against)


@main.command("gpu")
@click.argument("works", nargs=-1, type=click.Choice(WORKS))
@click.option("--simulated/--real", default=None, help="Default: real if there is a GPU.")
@click.option("--chat-model", default=CHAT_MODEL, help="Simulated, only its tokenizer is used.")
@click.option("--embedding-model", default=EMBEDDING_MODEL)
@click.option("--reranker", default=RERANKER)
@click.option(
    "--inputs",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder with classify.jsonl, docqa.jsonl and so on. Default: generated.",
)
@click.option("--records", type=click.IntRange(1), help="Use only the first so many.")
@_runs
@click.option("--against", multiple=True, type=click.Choice(_RIVALS), default=_RIVALS)
@click.option("--gpu-release", is_flag=True, help="Simulated, on the code of vLLM's GPU release.")
@click.option(
    "--keep-steps",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for each run's step log: start, seconds, tokens, generated, computed twice.",
)
@click.option("--devices", default=1, help="For batchgen alone, each with a replica.")
@click.option(
    "--far-behind",
    default=0.0,
    help="Run only once a peer below this share of the best one's rate.",
)
@click.pass_obj
def compare_at_gpu_rates(folder, works, simulated, gpu_release, **options):
    """Real vLLM on a GPU, or on a simulated H100. The models must be in the local cache."""
    if gpu_release:
        os.environ["PYTHONPATH"] = release_path.python_path(folder)
    if simulated is None:
        simulated = not inspect_node([]).gpus
    gpu.compare(folder, works or list(WORKS), gpu.Options(simulated, **options))


@main.command("turns")
@click.option("--dialogues", default=2000)
@click.option("--memory", is_flag=True, help="Measure memory, with so many and ten times as many.")
@_runs
@click.pass_obj
def compare_turns(folder, dialogues, memory, runs):
    """A program of six turns and a tool on the simulated 8B, against a loop over `LLM.chat`."""
    if memory:
        turns.memory(folder, dialogues)
    else:
        turns.compare(folder, dialogues, runs)


@main.command("serve")
@_runs
@click.pass_obj
def measure_service(folder, runs):
    """The Batch API: a small batch, a large upload, 200 batches at once, and a long history."""
    serve.small(folder, max(3, runs))
    serve.many(folder, runs)
    serve.history(folder)


@main.command("per-record")
@click.option("--records", default=1_000_000)
@_runs
@click.pass_obj
def measure_per_record(folder, records, runs):
    """The CPU time of a reader and of a replica for each record, with an instant engine."""
    per_record.measure(folder, records, runs)


@main.command("overhead")
@click.option("--records", default=1_000_000)
@_runs
@click.pass_obj
def measure_overhead(folder, records, runs):
    """An engine that answers at once, against a bare Ray Data pipeline."""
    overhead.compare(folder, records, runs)


@main.command("warm")
@click.option("--records", default=40)
@_runs
@click.pass_obj
def compare_starts(folder, records, runs):
    """A small job on a warm engine, and one on a server with no Ray, against a cold start."""
    warm.compare(folder, records, runs)


@main.command("pool")
@click.option("--seconds", default=180)
@click.option("--slow-replica", is_flag=True, help="One replica is ten times slower than the rest.")
@_runs
@click.pass_obj
def simulate_pool(folder, seconds, slow_replica, runs):
    """Eight simulated replicas, against handing each record to the first free slot."""
    pool.compare(folder, seconds, slow_replica, runs)


@main.command("scheduler")
@click.option("--seconds", default=20, help="How long each measurement lasts.")
@click.option("--against-ray-data", is_flag=True, help="Also let Ray Data hand out such tasks.")
@_runs
@click.pass_obj
def load_scheduler(folder, seconds, against_ray_data, runs):
    """The scheduler's and the driver's CPU, with 100 and with 1,000 simulated replicas."""
    scheduler.compare(folder, seconds, against_ray_data, runs)


@main.command("bucket")
@click.option("--records", default=6000)
@_runs
@click.pass_obj
def compare_stores(folder, records, runs):
    """Output on MinIO with 50 to 100 ms added to each request, against output on disk."""
    bucket.compare(folder, records, runs)


@main.command("scale")
@click.option("--records", default=500_000, help="The smaller size; the larger is ten times it.")
@click.pass_obj
def measure_scale(folder, records):
    """Memory and time at two sizes, as many files and as one gzip file."""
    scale.compare(folder, records)


@main.command("order")
@click.option("--megabytes", multiple=True, type=click.IntRange(1), default=[1000])
@click.option("--shuffled", is_flag=True)
@_runs
@click.pass_obj
def order_documents(folder, megabytes, shuffled, runs):
    """Eight questions about each document, against a bare Ray Data sort."""
    order.documents(folder, megabytes, shuffled, runs)


@main.command("duplicates")
@click.option("--records", default=1_000_000)
@click.pass_obj
def merge_duplicates(folder, records):
    """Each record twice, far apart."""
    order.duplicates(folder, records)


@main.command("memory")
@click.argument("shapes", nargs=-1, type=click.Choice(memory.SHAPES))
@click.pass_obj
def measure_memory(folder, shapes):
    """The largest processes of `submit` and `export`, on input of awkward shapes."""
    memory.run(folder, shapes or memory.SHAPES)


@main.command("sync")
@click.option("--records", default=1_000_000)
@click.pass_obj
def measure_sync(folder, records):
    """The time and memory of `--sync-input`, when every record has moved."""
    memory.sync(folder, records)


@main.command("reading")
@click.argument("formats", nargs=-1, type=click.Choice(_FORMATS))
@click.option("--records", default=5_000_000)
@_runs
@click.pass_obj
def compare_formats(folder, formats, records, runs):
    """One reader's rate and memory on the same rows in each format."""
    reading.compare(folder, records, formats or _FORMATS, runs)


@main.command("cascade")
@click.argument("table", type=click.Path(exists=True, path_type=Path), required=False)
@click.option("--records", default=1_000_000, help="Of the generated table.")
@click.option("--group", multiple=True, help="Labels with this in their name become one.")
@_runs
@click.pass_obj
def measure_cascade(folder, table, records, group, runs):
    """The share of the records that a cascade gives the main model, at the default settings.

    TABLE is JSONL with `text` and `label`, such as Banking77. Real MiniLM embeds it, and its labels
    stand in for the main model. With no TABLE, both models are simulated, and memory is measured.
    """
    if table:
        cascade.on_table(folder, table, group, runs)
    else:
        cascade.on_generated(folder, records)


@main.command("chaos")
@click.option("--records", default=100_000)
@click.option("--faults", default=20)
@click.option("--two-jobs", is_flag=True, help="On one warm pool, whose owner is killed too.")
@click.pass_obj
def run_chaos(folder, records, faults, two_jobs):
    """Kills the driver and replicas, freezes replicas and removes nodes, all at random."""
    chaos.run(folder, records, faults, two_jobs)


if __name__ == "__main__":
    main()
