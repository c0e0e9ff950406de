"""Defines the Python functions. Each run has its own process, so they are safe in a notebook."""

import os
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import pydantic

from batchgen.chain.status import ChainSummary, Step, status_of, stop, wait_for
from batchgen.errors import Failure, UsageError
from batchgen.launch.child import run_in_child
from batchgen.launch.commands import Command
from batchgen.launch.session import is_ray_job
from batchgen.planning.report import PlanReport
from batchgen.results.listing import find_jobs
from batchgen.results.summary import Summary
from batchgen.run.given_data import with_data
from batchgen.run.retries import selection_for
from batchgen.run.run import RunOptions
from batchgen.spec.job import NO_INPUT, InputSpec, Job, OutputSpec, Quantity
from batchgen.spec.loading import Overrides, load_job
from batchgen.spec.paths import is_local, resolve
from batchgen.state.documents import Selection
from batchgen.state.output import Output
from batchgen.storage.opening import storage_for

if TYPE_CHECKING:
    import pyarrow.dataset

    from batchgen.results.comparing import Comparison
    from batchgen.results.scoring import Scores

JobLike = Job | str | os.PathLike[str]


def submit(
    job: JobLike | Sequence[JobLike],
    *,
    data: Any = None,
    address: str | None = None,
    retry_failed: bool = False,
    sync_input: bool = False,
    same_model: bool = False,
    detach: bool = False,
    keep_warm: float | None = None,
) -> Summary:
    """Runs a job to its end, or resumes it. Raises BatchgenError unless every record has a result.

    A list of jobs is run as a chain. The summary is then that of the last job that ran, and has all
    of them under `steps`.

    `data` is a table to run in place of `input.path`. With `detach`, the call returns once the job
    has started, and the job outlives this process. `keep_warm` sets `engine.keep_warm_s`.
    """
    selection = Selection() if retry_failed else None
    options = RunOptions(sync_input=sync_input, retry=selection, same_model=same_model)
    command = command_for(
        "submit", job, address, data=data, keep_warm=keep_warm, options=options, detach=detach
    )
    return _run_job(command)


def retry(
    job: JobLike,
    *,
    truncated: bool = False,
    invalid: bool = False,
    where: str | None = None,
    fresh: bool = False,
    params: Mapping[str, Any] | None = None,
    same_model: bool = False,
    address: str | None = None,
    detach: bool = False,
    keep_warm: float | None = None,
) -> Summary:
    """Runs failed records again.

    `truncated` adds the records whose answers were cut, and `invalid` those that the engine
    refused. `where` is an expression that chooses the rows in place of those, `ok` ones too.
    With `fresh`, a program gets no saved reply. `params` override the request parameters.
    """
    selection = selection_for(
        truncated=truncated, invalid=invalid, where=where, fresh=fresh, params=params or {}
    )
    options = RunOptions(add_input=False, retry=selection, same_model=same_model)
    command = command_for(
        "retry", job, address, keep_warm=keep_warm, options=options, detach=detach
    )
    return _run_job(command)


def plan(job: JobLike, *, address: str | None = None) -> PlanReport:
    """Reads all the input, and reports on it. Loads no weights and writes nothing."""
    return PlanReport.model_validate(_run(command_for("plan", job, address)))


def status(where: JobLike | Sequence[JobLike]) -> Summary:
    """Returns the summary. `where` is a job, a job file or an output folder, or a chain of them."""
    return status_of(steps_of(where))


def list_jobs(folder: str | os.PathLike[str]) -> list[Summary]:
    """Returns the summaries of the jobs at or under a folder or a bucket's prefix, by path.

    It warns of each job or folder that it cannot read, and leaves that out.
    """
    root = resolve(os.fspath(folder), Path.cwd())
    listing = find_jobs(storage_for(root, {}), root)
    for warning in listing.warnings:
        warnings.warn(warning, stacklevel=2)
    return listing.jobs


def wait(where: JobLike | Sequence[JobLike]) -> Summary:
    """Waits for a job or a chain to end, wherever it runs. Returns or raises as `submit` does."""
    summary = wait_for(steps_of(where), lambda _: None)
    if summary.state == "interrupted":
        error_type = summary.error_type if isinstance(summary, ChainSummary) else "BatchgenError"
        message = summary.error or "The job is not finished."
        raise Failure(message, summary.exit_code or 1, error_type).error()
    return summary


def cancel(where: JobLike | Sequence[JobLike]) -> bool:
    """Stops a job or a chain, wherever it runs. Returns False if it was not running."""
    return stop(steps_of(where))


def read_results(where: JobLike) -> "pyarrow.dataset.Dataset":
    """Returns the rows that have been published so far, in no order."""
    from batchgen.results.reading import dataset

    return dataset(output_of(where))


def export(
    job: JobLike,
    dest: str | os.PathLike[str],
    *,
    format: str | None = None,
    status: str | Collection[str] = (),
    where: str | None = None,
    best: str | None = None,
    per: str | None = None,
    messages: str | None = None,
    prompt: str | None = None,
    answer: str | None = None,
    system: str | None = None,
    columns: str | Sequence[str] | None = None,
    overwrite: bool = False,
    partial: bool = False,
    allow_cut: bool = False,
) -> int:
    """Writes the results as `batchgen export` does, and returns the number of rows written."""
    from batchgen.exports.formats.base import FormatOptions, column_names
    from batchgen.exports.rows import RowChoice
    from batchgen.exports.writing import export as write

    statuses = [status] if isinstance(status, str) else status
    source, output = input_and_output_of(job)
    destination = os.fspath(dest)
    choice = RowChoice(where, best, per)
    options = FormatOptions(prompt, answer, system, allow_cut, column_names(columns), messages)
    return write(
        output,
        destination,
        format,
        statuses,
        choice,
        options,
        source=source,
        overwrite=overwrite,
        partial=partial,
        tell=lambda note: warnings.warn(note, stacklevel=4),
    )


@overload
def compare(a: JobLike, b: JobLike) -> "Comparison": ...


@overload
def compare(a: JobLike, *more: JobLike, gold: str, answer: str | None = None) -> "Scores": ...


def compare(
    a: JobLike,
    b: JobLike | None = None,
    *more: JobLike,
    gold: str | None = None,
    answer: str | None = None,
) -> "Comparison | Scores":
    """Compares two jobs' answers with each other, or scores any number of jobs against `gold`.

    `gold` names the kept field that holds each right answer. If the answers are JSON, `answer`
    names the field to score, in place of the whole text.
    """
    from batchgen.results.ancestry import open_job
    from batchgen.results.comparing import compare_jobs
    from batchgen.results.scoring import score_jobs

    jobs = [input_and_output_of(job) for job in (a, b, *more) if job is not None]
    if gold:
        return score_jobs([open_job(source, output) for source, output in jobs], gold, answer)
    if answer or len(jobs) != 2:
        raise UsageError(
            "Give compare two jobs, or --gold FIELD, the kept field with each right answer. "
            "--answer needs it too."
        )
    (source_a, output_a), (source_b, output_b) = jobs
    return compare_jobs(output_a, output_b, (source_a, source_b))


def steps_of(where: JobLike | Sequence[JobLike], overrides: Overrides = ()) -> list[Step]:
    steps = []
    for given in _as_list(where):
        target = _job_or_output(given, overrides)
        if isinstance(target, Job):
            steps.append(Step(target.name, Output.open(target.output)))
        else:
            steps.append(Step(Path(target.path).name, Output.open(target)))
    return steps


def output_of(where: JobLike, overrides: Overrides = ()) -> OutputSpec:
    _, output = input_and_output_of(where, overrides)
    return output


def input_and_output_of(
    where: JobLike, overrides: Overrides = ()
) -> tuple[InputSpec | None, OutputSpec]:
    """The input is None if `where` is an output folder."""
    target = _job_or_output(where, overrides)
    if isinstance(target, Job):
        return target.input, target.output
    return None, target


def _job_or_output(where: JobLike, overrides: Overrides) -> Job | OutputSpec:
    if isinstance(where, Job):
        return where
    location = os.fspath(where)
    names_job_file = location.endswith((".yaml", ".yml")) and not os.path.isdir(location)
    if is_local(location) and (names_job_file or os.path.isfile(location)):
        return load_job(location, overrides, needs_input=False)
    return OutputSpec(path=resolve(location, Path.cwd()))


def _as_list(jobs: JobLike | Sequence[JobLike]) -> Sequence[JobLike]:
    if isinstance(jobs, Job | str | os.PathLike):
        return [jobs]
    if not jobs:
        raise UsageError("The list of jobs is empty.")
    return jobs


def command_for(
    name: Any,
    job: JobLike | Sequence[JobLike],
    address: str | None,
    overrides: Overrides = (),
    data: Any = None,
    keep_warm: float | None = None,
    **fields: Any,
) -> Command:
    """Loads a job or a chain, and returns the command `name`. `data` is the first job's input."""
    jobs: list[Job] = []
    import_paths: list[str] = []
    for index, given in enumerate(_as_list(job)):
        is_given_data = index == 0 and data is not None
        needs_input = name != "retry" and not is_given_data
        if isinstance(given, Job):
            loaded = given
        else:
            loaded = load_job(given, overrides, needs_input=needs_input)
        if needs_input and loaded.input.path == [NO_INPUT]:
            raise UsageError("The job has no input. Give it one, or pass data= to submit.")
        if any(job.engine.is_custom for job in loaded.with_cheap_job):
            import_paths += _import_paths(given)
        jobs.append(_kept_warm(loaded, keep_warm, address))
    first, *later = jobs
    if data is not None:
        first = with_data(first, data)
    return Command(
        name=name, job=first, later=later, address=address, import_paths=import_paths, **fields
    )


def _import_paths(job: JobLike) -> list[str]:
    """Returns where to look for a user's own engine: beside the job file, and then as from here."""
    paths = [os.getcwd(), *sys.path]
    if not isinstance(job, Job):
        paths.insert(0, str(Path(job).absolute().parent))
    return paths


def _kept_warm(job: Job, seconds: float | None, address: str | None) -> Job:
    """Returns the job with each engine's `keep_warm_s` set to `seconds`, if that is given."""
    if seconds is not None:
        try:
            seconds = pydantic.TypeAdapter(Quantity).validate_python(seconds, strict=True)
        except pydantic.ValidationError:
            raise UsageError(
                f"--keep-warm takes seconds, 0 or more, and not {seconds!r}."
            ) from None
        warm = {"keep_warm_s": seconds}
        job = job.model_copy(update={"engine": job.engine.model_copy(update=warm)})
        if job.cascade:
            cheap_engine = job.cascade.engine.model_copy(update=warm)
            cascade = job.cascade.model_copy(update={"engine": cheap_engine})
            job = job.model_copy(update={"cascade": cascade})
    keeps_warm = any(engine_job.engine.keep_warm_s for engine_job in job.with_cheap_job)
    if keeps_warm and (address or is_ray_job()):
        raise UsageError(
            "--keep-warm (engine.keep_warm_s) does not work with --address or in a Ray job: warm "
            "engines live in the private Ray of one machine.\n"
            "Nothing was changed. Leave it out, or set it to 0. "
            "On a cluster, the steps of a chain share their engines without it."
        )
    return job


def _run_job(command: Command) -> Summary:
    result = _run(command)
    assert result
    if "records" not in result:  # it is detached
        return status(command.jobs)
    if command.later:
        return ChainSummary.model_validate(result)
    return Summary.model_validate(result)


def _run(command: Command) -> dict[str, Any] | None:
    ray = sys.modules.get("ray")
    if command.address == "auto" and ray and ray.is_initialized():
        # The child process must join the same cluster as this one.
        command = command.with_fields(address=ray.get_runtime_context().gcs_address)
    outcome = run_in_child(command)
    if outcome.warning:
        warnings.warn(outcome.warning, stacklevel=4)
    if outcome.error:
        log = f"\nLog: {outcome.log}" if outcome.log else ""
        raise Failure(outcome.error + log, outcome.exit_code, outcome.error_type).error()
    return outcome.result
