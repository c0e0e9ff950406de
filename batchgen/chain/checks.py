"""Checks every job of a chain before the first one runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from batchgen.errors import BatchgenError, UsageError
from batchgen.programs.link import check_program
from batchgen.render.chunking import tokenizer_of
from batchgen.render.condition import takes_failed
from batchgen.render.renderer import Renderer
from batchgen.run import claim
from batchgen.run.runner import Runner
from batchgen.sources.job_results import output_named_by
from batchgen.spec.fingerprint import fingerprint
from batchgen.spec.job import Job
from batchgen.spec.paths import is_inside
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.survey import chain_fields, slips
from batchgen.survey.chain_fields import FieldTree
from batchgen.survey.fields import check_fields
from batchgen.survey.survey import Survey, survey_input


def check_chain(jobs: Sequence[Job], runner: Runner) -> None:
    """A job that has begun was checked then, and only has to be the same job still."""
    new: dict[int, Survey] = {}
    for number, job in enumerate(jobs):
        with naming(job):
            _check_places(job, jobs[:number], jobs[number + 1 :])
            Renderer(job)  # raises if a template is wrong, even in a job that has begun
            if claim.existing_job(job, Output.open(job.output)) is None:
                slips.check_settings(job)
                check_program(job)
                new[number] = Survey(job, []) if _feeders(job, jobs) else survey_input(job)
                if new[number].files:
                    check_fields(new[number])
                elif job.input.chunk:
                    tokenizer_of(job)
    for count in chain_fields.SCAN_SIZES:
        try:
            _check_fields(jobs, new, count)
            break
        except chain_fields.NotProduced:
            if count == chain_fields.SCAN_SIZES[-1]:
                raise
    for number, survey in new.items():
        if number:  # the first makes this check as it starts
            with naming(survey.job):
                runner.check(survey.job, survey, None)


def takes_up_failures(job: Job, later: Sequence[Job]) -> bool:
    """Tells whether a later step would run any of the finished job's rows that are not `ok`."""
    for step in (one for one in later if _feeders(one, [job]) and takes_failed(one.input)):
        spec = step.input.model_copy(update={"path": [job.output.path], "sample": None})
        survey = survey_input(step.model_copy(update={"input": spec}))
        for file in (file for file in survey.files if file.origin and file.origin.not_ok):
            if any(record.raw.fields.get("error_code") for record in survey.selected(file)):
                return True
    return False


@contextmanager
def naming(job: Job) -> Iterator[None]:
    try:
        yield
    except BatchgenError as error:
        error.args = (f"{job.name}: {error}",)
        raise


def _check_places(job: Job, earlier: Sequence[Job], later: Sequence[Job]) -> None:
    for other in earlier:
        if is_inside(job.output.path, other.output.path) or is_inside(
            other.output.path, job.output.path
        ):
            raise UsageError(f"Its output is in the same place as that of {other.name}. Move one.")
    if feeders := _feeders(job, later):
        raise UsageError(f"It reads the results of {feeders[0].name}. Name that job file first.")


def _feeders(job: Job, others: Sequence[Job]) -> list[Job]:
    read = {*job.input.path, *map(output_named_by, job.input.path)}
    return [other for other in others if other is not job and other.output.path in read]


def _check_fields(jobs: Sequence[Job], new: dict[int, Survey], count: int) -> None:
    trees: dict[str, dict[str, FieldTree]] = {}  # of the rows in each output

    def rows_of(job: Job) -> dict[str, FieldTree]:
        if job.output.path not in trees:
            kept, is_open = kept_by(job)
            trees[job.output.path] = chain_fields.produced(fingerprint(job), kept, is_open)
        return trees[job.output.path]

    def kept_by(job: Job) -> tuple[FieldTree, bool]:
        if len(feeders := _feeders(job, jobs)) < len(job.input.path):
            if feeders:
                return None, True
            output = Output.open(job.output)
            # A job that has run may have lost its input since, and its results say as much.
            if output.read_job() and Ledger(output).is_finished():
                return chain_fields.kept_in(output, count)
            return chain_fields.first_step(new.get(jobs.index(job)) or survey_input(job), count)
        given = chain_fields.merged(*map(rows_of, feeders))
        survey = new.get(jobs.index(job)) or Survey(job, [])
        with naming(job):
            return chain_fields.later_step(survey, given, feeders[0].name), False

    for job in jobs[: max(new, default=0) + 1]:
        # One that reads other files too may take a field from those.
        if len(_feeders(job, jobs)) == len(job.input.path):
            rows_of(job)
