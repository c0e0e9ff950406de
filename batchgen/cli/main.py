"""Defines the commands. Each imports what it needs when it runs, so that `--help` is instant."""

import functools
import gc
import json
import sys
import warnings
from collections.abc import Callable
from typing import Any

import click

from batchgen.version import __version__

Action = Callable[..., None]

_job = click.argument("job", type=click.Path())
_where = click.argument("where", type=click.Path())
_chain = click.argument("where", type=click.Path(), nargs=-1, required=True)
_set = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a key of the job file."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_address = click.option(
    "--address",
    help="http(s)://HOST:8265 for the Ray Jobs API, or `auto` for the cluster this runs in. "
    "Default: this machine, or the Slurm allocation that this runs in.",
)
_detach = click.option("--detach", is_flag=True, help="Return once the job has started.")
_keep_warm = click.option(
    "--keep-warm",
    type=float,
    metavar="SECONDS",
    help="Keep the engines this long afterwards, so that the next command starts at once.",
)
_same_model = click.option(
    "--same-model", is_flag=True, help="Confirm that a changed engine serves the same model."
)
_overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace a file that is not this job's earlier export."
)


def _explained(action: Action) -> Action:
    """Turns an error of the command into a message and an exit code."""

    @functools.wraps(action)
    def run(**options: Any) -> None:
        from batchgen.cli.text import plain
        from batchgen.errors import BatchgenError

        warnings.formatwarning = lambda message, *_, **__: f"Warning: {plain(str(message))}\n"
        try:
            action(**options)
        except BatchgenError as error:
            if options.get("as_json"):
                click.echo(json.dumps({"error": str(error), "exit_code": error.exit_code}))
            click.echo(f"Error: {plain(str(error))}", err=True)
            sys.exit(error.exit_code)
        except KeyboardInterrupt:
            sys.exit(130)

    return run


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="batchgen %(version)s")
def main() -> None:
    """Run a language model over millions of prompts, each exactly once.

    JOB is a job file. WHERE is a job file or an output folder. To run or follow a chain of
    jobs, name them all in order.

    \b
    Example:
      batchgen plan job.yaml
      batchgen submit job.yaml
      batchgen export job.yaml answers.csv
    """
    # Imports and records are many objects and few cycles, so frequent collections only cost time.
    gc.set_threshold(50_000)


@main.command()
@_job
@click.argument("later", type=click.Path(), nargs=-1, metavar="[JOB]...")
@_set
@_address
@_detach
@_keep_warm
@_same_model
@click.option("--retry-failed", is_flag=True, help="Also run failed records again.")
@click.option("--sync-input", is_flag=True, help="Run only changed records, and drop removed ones.")
@click.option("--sample", type=click.IntRange(1), metavar="N", help="A trial on N random records.")
@click.option("--output", metavar="PATH", help="Write here, in place of the job's output.path.")
@_json
@_explained
def submit(
    retry_failed: bool,
    sync_input: bool,
    same_model: bool,
    sample: int | None,
    output: str | None,
    **options: Any,
) -> None:
    """Run a job to its end, or resume it.

    In a Slurm allocation, it uses all the nodes. Run it once, from the batch script.

    Several jobs are a chain: all are checked first, and then run in order. The chain stops at the
    first job whose exit code is not 0. It goes on after code 3 if a later job takes up the failed
    rows, with an input.where such as status != 'ok'.

    \b
    Exit codes:
      0  every record has a result     3  too many records are not ok
      1  not finished; run it again    4  another run holds the output
      2  a mistake; nothing changed    130, 143  stopped by a signal

    \b
    Example:
      batchgen submit job.yaml --set engine.replicas=4
    """
    from batchgen.cli.running import run_command
    from batchgen.errors import UsageError
    from batchgen.run.run import RunOptions
    from batchgen.state.documents import Selection

    if options["later"] and (sample or output):
        raise UsageError("--sample and --output take one job file. Try a chain's steps one by one.")
    if sample and not output:
        raise UsageError(
            "--sample needs --output PATH, so that the trial leaves the job's own alone."
        )
    if sample:
        options["overrides"] += (f"input.sample.count={sample}", "input.sample.fraction=null")
    if output:
        options["overrides"] += (f"output.path={json.dumps(output, ensure_ascii=False)}",)
    selection = Selection() if retry_failed else None
    run_options = RunOptions(sync_input=sync_input, retry=selection, same_model=same_model)
    run_command("submit", options=run_options, **options)


@main.command()
@_job
@_set
@_address
@_detach
@_keep_warm
@_same_model
@click.option("--truncated", is_flag=True, help="Also those that were cut at max_tokens.")
@click.option("--invalid", is_flag=True, help="Also those that the engine refused.")
@click.option("--where", metavar="EXPR", help="The rows for which this is true, `ok` ones too.")
@click.option("--fresh", is_flag=True, help="Give a program no saved reply: ask the model again.")
@click.option(
    "--param", "params", multiple=True, metavar="KEY=VALUE", help="A request field for this round."
)
@_json
@_explained
def retry(
    truncated: bool,
    invalid: bool,
    where: str | None,
    fresh: bool,
    params: tuple[str, ...],
    same_model: bool,
    **options: Any,
) -> None:
    """Run failed records again, or those that --where chooses.

    \b
    Example:
      batchgen retry job.yaml --truncated --param max_tokens=1024
      batchgen retry job.yaml --where "not answer.passed"
    """
    from batchgen.cli.running import run_command
    from batchgen.run.retries import selection_for
    from batchgen.run.run import RunOptions
    from batchgen.spec.loading import parse_pairs

    selection = selection_for(
        truncated=truncated,
        invalid=invalid,
        where=where,
        fresh=fresh,
        params=parse_pairs(params, "--param"),
    )
    run_options = RunOptions(add_input=False, retry=selection, same_model=same_model)
    run_command("retry", options=run_options, **options)


@main.command()
@_job
@_set
@_address
@_json
@_explained
def plan(**options: Any) -> None:
    """Count records and tokens, and find bad input.

    Reads all the input, loads no weights and writes nothing.

    \b
    Example:
      batchgen plan job.yaml
    """
    from batchgen.cli.running import run_command

    run_command("plan", **options)


@main.command()
@_job
@click.option("-n", "count", type=click.IntRange(1, 1000), default=3, help="Records. Default: 3.")
@_set
@_address
@_keep_warm
@_json
@_explained
def preview(**options: Any) -> None:
    """Print the first prompts with their answers.

    \b
    Example:
      batchgen preview job.yaml -n 5
    """
    from batchgen.cli.running import run_command

    run_command("preview", **options)


@main.command()
@click.argument("job", type=click.Path(), required=False)
@_set
@_address
@_json
@_explained
def doctor(**options: Any) -> None:
    """Check the machine or cluster, and a job's storage and model.

    \b
    Example:
      batchgen doctor job.yaml --address http://head:8265
    """
    from batchgen.cli.running import run_command

    run_command("doctor", **options)


@main.command()
@click.argument("files", type=click.Path(), nargs=-1, required=True, metavar="MODEL.yaml...")
@click.option("--state", required=True, metavar="PATH", help="A folder, s3:// or gs://.")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535))
@click.option("--address", help="HOST:6379 or `auto`. Default: a private Ray on this machine.")
@_set
@_explained
def serve(**options: Any) -> None:
    """Serve OpenAI's Files and Batches API.

    Each file is a job file with no input or output. BATCHGEN_API_KEYS names the teams and their
    keys, as in search=KEY1,ads=KEY2. With none, it makes a key and prints it.

    BATCHGEN_ADMIN_KEY names a key that reads every team's figures from /metrics.

    \b
    Example:
      batchgen serve model.yaml --state s3://acme/batches/
    """
    from batchgen.cli.serving import serve as run

    run(**options)


@main.command()
@click.option("--stop", is_flag=True, help="End the idle ones, and wait until they are gone.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@_explained
def engines(stop: bool, as_json: bool) -> None:
    """Show your warm engines on this machine.

    \b
    Example:
      batchgen engines --stop
    """
    from batchgen.cli.text import engines_text
    from batchgen.launch import warm

    if stop:
        click.echo(f"Idle engines ended: {warm.stop_idle():,}", err=as_json)
    warm_engines = warm.list_engines()
    if as_json:
        rows = [engine.model_dump(mode="json") for engine in warm_engines]
        click.echo(json.dumps(rows, indent=2))
    else:
        click.echo(engines_text(warm_engines))


@main.command()
@_chain
@_set
@click.option("--watch", "follows", is_flag=True, help="Follow it until it ends.")
@_json
@_explained
def status(
    where: tuple[str, ...], overrides: tuple[str, ...], follows: bool, as_json: bool
) -> None:
    """Show the summary of a job or a chain, from storage alone.

    \b
    Example:
      batchgen status s3://acme/answers/ --watch
    """
    from batchgen.api import steps_of
    from batchgen.chain.status import status_of
    from batchgen.cli.progress import watch
    from batchgen.cli.text import status_text

    steps = steps_of(where, overrides)
    summary = watch(steps) if follows else status_of(steps)
    click.echo(summary.to_json() if as_json else status_text(summary, where, overrides))


@main.command("list")
@click.argument("folder", type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of their summaries.")
@_explained
def list_jobs(folder: str, as_json: bool) -> None:
    """Show the jobs at or under a folder or a bucket's prefix.

    It reads their summaries, and none of their results.

    \b
    Example:
      batchgen list s3://acme/answers/
    """
    from pathlib import Path

    from batchgen.cli.listing import listing_text
    from batchgen.cli.text import one_line, plain
    from batchgen.results.listing import find_jobs
    from batchgen.spec.paths import resolve
    from batchgen.storage.opening import storage_for

    root = resolve(folder, Path.cwd())
    listing = find_jobs(storage_for(root, {}), root)
    if as_json:
        summaries = [job.model_dump(mode="json") for job in listing.jobs]
        click.echo(json.dumps(summaries, indent=2))
    else:
        click.echo(listing_text(listing.jobs, root, folder))
    for warning in listing.warnings:
        click.echo(f"Warning: {plain(one_line(warning))}", err=True)


@main.command()
@_chain
@_set
@_json
@_explained
def wait(where: tuple[str, ...], overrides: tuple[str, ...], as_json: bool) -> None:
    """Wait for a job or a chain to end, and exit with its code.

    \b
    Example:
      batchgen wait s3://acme/answers/
    """
    from batchgen.api import steps_of
    from batchgen.cli.progress import watch
    from batchgen.cli.text import status_text

    summary = watch(steps_of(where, overrides))
    click.echo(summary.to_json() if as_json else status_text(summary, where, overrides))
    sys.exit(summary.exit_code)


@main.command()
@_where
@_set
@click.option("--all", "every_run", is_flag=True, help="Also earlier runs, up to ten in all.")
@_explained
def logs(where: str, overrides: tuple[str, ...], every_run: bool) -> None:
    """Print the latest run's log, from the output folder.

    \b
    Example:
      batchgen logs s3://acme/answers/
    """
    from batchgen.api import output_of
    from batchgen.cli.text import plain
    from batchgen.run.log_copy import read_logs
    from batchgen.state.output import Output

    output = Output.open(output_of(where, overrides))
    for piece in read_logs(output, every_run=every_run):
        click.echo(plain(click.unstyle(piece).replace("\r", "\n")), nl=False)


@main.command()
@_where
@_set
@_explained
def clean(where: str, overrides: tuple[str, ...]) -> None:
    """Remove a finished job's copies of its requests, and a program's saved replies.

    The results stay, and so do the requests of the rows that failed, were cut or were refused.

    \b
    Example:
      batchgen clean s3://acme/answers/
    """
    from batchgen.api import output_of
    from batchgen.run.clean import clean_job
    from batchgen.state.output import Output
    from batchgen.storage.space import size_text

    cleaned = clean_job(Output.open(output_of(where, overrides)))
    click.echo(f"Removed {size_text(cleaned.freed_bytes)} of requests. The results are kept.")
    if cleaned.kept_requests:
        click.echo(
            f"So are the requests of {cleaned.kept_requests:,} rows that failed, were cut or were "
            "refused, for `batchgen retry`."
        )


@main.command()
@_chain
@_set
@_explained
def cancel(where: tuple[str, ...], overrides: tuple[str, ...]) -> None:
    """Stop a running job or chain, wherever it runs.

    \b
    Example:
      batchgen cancel s3://acme/answers/
    """
    from batchgen.api import steps_of
    from batchgen.chain.status import is_chain, stop

    steps = steps_of(where, overrides)
    if not stop(steps):
        click.echo("It is not running.")
    elif is_chain(steps):
        click.echo("Cancelled. Submit the chain again to resume it.")
    elif len(steps) > 1:
        click.echo("Cancelled. Submit the jobs again to resume them.")
    else:
        click.echo("Cancelled. Submit the job again to resume it.")


@main.command()
@_where
@click.argument("dest", type=click.Path())
@_set
@click.option(
    "--format",
    "format_",
    type=click.Choice(["jsonl", "csv", "xlsx", "parquet", "delta", "openai", "chat"]),
    help="Default: by the name of DEST.",
)
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice(["ok", "invalid", "failed"]),
    help="Only rows with this status.",
)
@click.option("--where", "condition", metavar="EXPR", help="Only rows for which this is true.")
@click.option("--best", metavar="FIELD", help="Only the row with the highest value of each group.")
@click.option("--per", metavar="FIELD", help="What makes a group for --best. Default: a record.")
@click.option(
    "--messages", metavar="EXPR", help="--format chat: each row's turns, such as input.messages."
)
@click.option("--prompt", metavar="TEMPLATE", help="--format chat: in place of the request.")
@click.option("--answer", metavar="TEMPLATE", help="--format chat: in place of the answer.")
@click.option("--system", metavar="TEMPLATE", help="--format chat: a system turn.")
@click.option(
    "--columns", metavar="A,B", help="Only these columns, in this order. NEW=OLD renames one."
)
@click.option("--allow-cut", is_flag=True, help="--format chat: keep answers that were cut short.")
@click.option("--partial", is_flag=True, help="Export the rows that an unfinished job has.")
@_overwrite
@_explained
def export(
    where: str,
    dest: str,
    overrides: tuple[str, ...],
    format_: str | None,
    statuses: tuple[str, ...],
    condition: str | None,
    best: str | None,
    per: str | None,
    messages: str | None,
    prompt: str | None,
    answer: str | None,
    system: str | None,
    columns: str | None,
    allow_cut: bool,
    partial: bool,
    overwrite: bool,
) -> None:
    """Write the results as one file, in input order.

    A DEST that ends in / gets Parquet files, in no order.

    \b
    Example:
      batchgen export job.yaml answers.csv --status ok
    """
    from batchgen.api import input_and_output_of
    from batchgen.exports.formats.base import FormatOptions, column_names
    from batchgen.exports.rows import RowChoice
    from batchgen.exports.writing import export as write

    source, output = input_and_output_of(where, overrides)
    choice = RowChoice(condition, best, per)
    options = FormatOptions(prompt, answer, system, allow_cut, column_names(columns), messages)
    count = write(
        output,
        dest,
        format_,
        statuses,
        choice,
        options,
        source=source,
        overwrite=overwrite,
        partial=partial,
        tell=functools.partial(click.echo, err=True),
    )
    click.echo(f"Wrote {count:,} rows to {dest}", err=True)


@main.command()
@_chain
@click.option("--gold", metavar="FIELD", help="Score each job against this kept field.")
@click.option("--answer", metavar="FIELD", help="Score this field of a JSON answer.")
@_json
@_explained
def compare(where: tuple[str, ...], gold: str | None, answer: str | None, as_json: bool) -> None:
    """Rank jobs by accuracy, or compare two jobs' answers.

    \b
    Example:
      batchgen compare short.yaml long.yaml --gold label
    """
    from batchgen.api import compare as compare_jobs
    from batchgen.cli.comparison import comparison_text
    from batchgen.cli.scores import scores_text

    result: Any = compare_jobs(*where, gold=gold, answer=answer)  # type: ignore[arg-type]
    if as_json:
        click.echo(result.model_dump_json(indent=2))
    elif gold:
        click.echo(scores_text(result))
    else:
        click.echo(comparison_text(result))


@main.command()
@_where
@click.argument("dest", type=click.Path(), default="report.html")
@_set
@_overwrite
@_explained
def report(where: str, dest: str, overrides: tuple[str, ...], overwrite: bool) -> None:
    """Write one HTML page about a job.

    \b
    Example:
      batchgen report job.yaml report.html
    """
    from batchgen.api import input_and_output_of
    from batchgen.results.report import write_report

    source, output = input_and_output_of(where, overrides)
    url = write_report(output, dest, source=source, overwrite=overwrite)
    click.echo(f"Wrote {url}")


@main.command("run-command", hidden=True)
@click.option("--attached", is_flag=True)
def run_handed_over(attached: bool) -> None:
    """A child process or a Ray job runs this."""
    from batchgen.cli.running import run_handed_over as run

    run(attached)
