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
from batchgen.results.summary import Summary
from batchgen.run.given_data import with_data
from batchgen.run.run import RunOptions
from batchgen.spec.job import NO_INPUT, InputSpec, Job, OutputSpec, Quantity
from batchgen.spec.loading import Overrides, load_job
from batchgen.spec.params import round_params
from batchgen.spec.paths import is_local, resolve
from batchgen.state.documents import Selection
from batchgen.state.output import Output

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
    """Run a job to its end, or resume it. Raises BatchgenError unless every record has a result.

    `data` is a table to run in place of `input.path`. With `detach`, it returns once the job has
    started, and the job outlives this process. A list of jobs is run as a chain, and the summary is
    that of the last one that ran, with all of them under `steps`. `keep_warm` sets
    `engine.keep_warm_s`.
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
    params: Mapping[str, Any] | None = None,
    same_model: bool = False,
    address: str | None = None,
    detach: bool = False,
    keep_warm: float | None = None,
) -> Summary:
    """Run failed records again, and on request those that were cut or that the engine refused."""
    selection = Selection(truncated, invalid, round_params(params or {}))
    options = RunOptions(add_input=False, retry=selection, same_model=same_model)
    command = command_for(
        "retry", job, address, keep_warm=keep_warm, options=options, detach=detach
    )
    return _run_job(command)


def plan(job: JobLike, *, address: str | None = None) -> PlanReport:
    """Read all the input and report on it. Loads no weights and writes nothing."""
    return PlanReport.model_validate(_run(command_for("plan", job, address)))


def status(where: JobLike | Sequence[JobLike]) -> Summary:
    """Returns the summary. `where` is a job, a job file or an output folder, or a chain of them."""
    return status_of(steps_of(where))


def wait(where: JobLike | Sequence[JobLike]) -> Summary:
    """Waits for a job or a chain to end, wherever it runs. Returns or raises as `submit` does."""
    summary = wait_for(steps_of(where), lambda _: None)
    if summary.state == "interrupted":
        kind = summary.error_type if isinstance(summary, ChainSummary) else "BatchgenError"
        message = summary.error or "The job is not finished."
        raise Failure(message, summary.exit_code or 1, kind).error()
    return summary


def cancel(where: JobLike | Sequence[JobLike]) -> bool:
    """Stop a running job or chain, wherever it runs. False if it was not running."""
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
    from batchgen.exports.formats.base import Options, column_names
    from batchgen.exports.rows import Choice
    from batchgen.exports.writing import export as write

    statuses = [status] if isinstance(status, str) else status
    source, output = input_and_output_of(job)
    return write(
        output,
        os.fspath(dest),
        format,
        statuses,
        Choice(where, best, per),
        Options(prompt, answer, system, allow_cut, column_names(columns), messages),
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
    """Holds two jobs' answers against each other, or any number against the kept field `gold`.

    `answer` is the field of a JSON answer that is scored, in place of the whole text.
    """
    from batchgen.results.ancestry import open_job
    from batchgen.results.comparing import compare_jobs
    from batchgen.results.scoring import score_jobs

    jobs = [input_and_output_of(one) for one in (a, b, *more) if one is not None]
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
    for one in (_job_or_output(one, overrides) for one in _listed(where)):
        name, spec = (one.name, one.output) if isinstance(one, Job) else (Path(one.path).name, one)
        steps.append(Step(name, Output.open(spec)))
    return steps


def output_of(where: JobLike, overrides: Overrides = ()) -> OutputSpec:
    return input_and_output_of(where, overrides)[1]


def input_and_output_of(
    where: JobLike, overrides: Overrides = ()
) -> tuple[InputSpec | None, OutputSpec]:
    """An output folder names no input."""
    found = _job_or_output(where, overrides)
    return (found.input, found.output) if isinstance(found, Job) else (None, found)


def _job_or_output(where: JobLike, overrides: Overrides) -> Job | OutputSpec:
    if isinstance(where, Job):
        return where
    location = os.fspath(where)
    names_job_file = location.endswith((".yaml", ".yml")) and not os.path.isdir(location)
    if is_local(location) and (names_job_file or os.path.isfile(location)):
        return load_job(location, overrides, needs_input=False)
    return OutputSpec(path=resolve(location, Path.cwd()))


def _listed(jobs: JobLike | Sequence[JobLike]) -> Sequence[JobLike]:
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
    """`data` is the first job's input."""
    jobs: list[Job] = []
    paths: list[str] = []
    for one in _listed(job):
        needs_input = name != "retry" and (data is None or bool(jobs))
        beside = [] if isinstance(one, Job) else [str(Path(one).absolute().parent)]
        loaded = one if isinstance(one, Job) else load_job(one, overrides, needs_input=needs_input)
        if needs_input and loaded.input.path == [NO_INPUT]:
            raise UsageError("The job has no input. Give it one, or pass data= to submit.")
        if loaded.engine.is_custom:
            paths += [*beside, os.getcwd(), *sys.path]
        jobs.append(_kept_warm(loaded, keep_warm, address))
    first = jobs[0] if data is None else with_data(jobs[0], data)
    return Command(
        name=name, job=first, later=jobs[1:], address=address, import_paths=paths, **fields
    )


def _kept_warm(job: Job, seconds: float | None, address: str | None) -> Job:
    if seconds is not None:
        try:
            seconds = pydantic.TypeAdapter(Quantity).validate_python(seconds, strict=True)
        except pydantic.ValidationError:
            raise UsageError(
                f"--keep-warm takes seconds, 0 or more, and not {seconds!r}."
            ) from None
        engine = job.engine.model_copy(update={"keep_warm_s": seconds})
        job = job.model_copy(update={"engine": engine})
    if job.engine.keep_warm_s and (address or is_ray_job()):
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
    return (ChainSummary if command.later else Summary).model_validate(result)


def _run(command: Command) -> dict[str, Any] | None:
    ray = sys.modules.get("ray")
    if command.address == "auto" and ray and ray.is_initialized():
        command = command.changed(address=ray.get_runtime_context().gcs_address)
    outcome = run_in_child(command)
    if outcome.warning:
        warnings.warn(outcome.warning, stacklevel=4)
    if outcome.error:
        log = f"\nLog: {outcome.log}" if outcome.log else ""
        raise Failure(outcome.error + log, outcome.exit_code, outcome.error_type).error()
    return outcome.result
