"""Checks every job of a chain before the first one runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from batchgen.errors import BatchgenError, UsageError
from batchgen.programs.link import check_program
from batchgen.render.chunking import tokenizer_of
from batchgen.render.condition import takes_failed
from batchgen.render.renderer import Renderer
from batchgen.run import claim
from batchgen.run.cheap_model import check_cheap_model
from batchgen.run.runner import Runner
from batchgen.sources.job_results import output_named_by
from batchgen.spec.fingerprint import fingerprint
from batchgen.spec.job import Job
from batchgen.spec.paths import is_inside
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.survey import chain_fields, request_mistakes
from batchgen.survey.chain_fields import FieldTree
from batchgen.survey.fields import check_fields
from batchgen.survey.survey import Survey, survey_input


def check_chain(jobs: Sequence[Job], runner: Runner) -> None:
    """A job that has begun was checked then, and only has to be the same job still."""
    surveys: dict[int, Survey] = {}  # of the jobs that have not begun, by their positions
    for position, job in enumerate(jobs):
        with naming(job):
            _check_places(job, earlier=jobs[:position], later=jobs[position + 1 :])
            Renderer(job)  # raises if a template is wrong, even in a job that has begun
            if claim.existing_job(job, Output.open(job.output)) is None:
                surveys[position] = _check_new_job(job, jobs)
    _check_fields_between_steps(jobs, surveys)
    for position, survey in surveys.items():
        if position > 0:  # the first job makes this check as it starts
            with naming(survey.job):
                runner.check(survey.job, survey, None)
                if survey.job.cascade:
                    check_cheap_model(survey.job, survey.files, runner)


def takes_up_failures(job: Job, later: Sequence[Job]) -> bool:
    """Tells whether a later step would run any of the finished job's rows that are not `ok`."""
    for step in later:
        if _feeders(step, [job]) and takes_failed(step.input) and _selects_failed_row(step, job):
            return True
    return False


@contextmanager
def naming(job: Job) -> Iterator[None]:
    """Puts the job's name before the message of an error."""
    try:
        yield
    except BatchgenError as error:
        error.args = (f"{job.name}: {error}",)
        raise


def _check_places(job: Job, earlier: Sequence[Job], later: Sequence[Job]) -> None:
    path = job.output.path
    for other in earlier:
        if is_inside(path, other.output.path) or is_inside(other.output.path, path):
            raise UsageError(f"Its output is in the same place as that of {other.name}. Move one.")
    if feeders := _feeders(job, later):
        raise UsageError(f"It reads the results of {feeders[0].name}. Name that job file first.")


def _check_new_job(job: Job, jobs: Sequence[Job]) -> Survey:
    request_mistakes.check_settings(job)
    check_program(job)
    # The results of an earlier step may not be there yet.
    survey = Survey(job, []) if _feeders(job, jobs) else survey_input(job)
    if survey.files:
        check_fields(survey)
    elif job.input.chunk:
        tokenizer_of(job)  # raises if it cannot be loaded
    return survey


def _selects_failed_row(step: Job, earlier: Job) -> bool:
    spec = step.input.model_copy(update={"path": [earlier.output.path], "sample": None})
    survey = survey_input(step.model_copy(update={"input": spec}))
    for file in survey.files:
        if not (file.origin and file.origin.not_ok):
            continue
        if any(record.raw.fields.get("error_code") for record in survey.selected(file)):
            return True
    return False


def _feeders(job: Job, others: Sequence[Job]) -> list[Job]:
    """Returns those of the `others` whose results the job reads."""
    folders = {*job.input.path, *map(output_named_by, job.input.path)}
    return [other for other in others if other is not job and other.output.path in folders]


def _check_fields_between_steps(jobs: Sequence[Job], surveys: dict[int, Survey]) -> None:
    """A field that the first few records lack may be in later ones, so it then scans more."""
    for scan_size in chain_fields.SCAN_SIZES:
        try:
            _FieldCheck(jobs, surveys, scan_size).run()
            return
        except chain_fields.FieldNotProduced:
            if scan_size == chain_fields.SCAN_SIZES[-1]:
                raise


class _FieldCheck:
    """Follows the fields from step to step, and raises FieldNotProduced for any other."""

    def __init__(self, jobs: Sequence[Job], surveys: dict[int, Survey], scan_size: int) -> None:
        self._jobs = jobs
        self._surveys = surveys
        self._scan_size = scan_size
        self._row_fields: dict[str, dict[str, FieldTree]] = {}  # by output

    def run(self) -> None:
        last_new = max(self._surveys, default=0)
        for job in self._jobs[: last_new + 1]:
            # A job that reads other files too may take a field from those.
            if len(_feeders(job, self._jobs)) == len(job.input.path):
                self._fields_of_rows(job)

    def _fields_of_rows(self, job: Job) -> dict[str, FieldTree]:
        path = job.output.path
        if path not in self._row_fields:
            kept, brings_requests = self._kept_fields(job)
            self._row_fields[path] = chain_fields.produced(fingerprint(job), kept, brings_requests)
        return self._row_fields[path]

    def _kept_fields(self, job: Job) -> tuple[FieldTree, bool]:
        """Also tells whether the job's records may bring requests of their own."""
        feeders = _feeders(job, self._jobs)
        survey = self._surveys.get(self._jobs.index(job))
        if len(feeders) >= len(job.input.path):
            given = chain_fields.merged(*map(self._fields_of_rows, feeders))
            survey = survey or Survey(job, [])
            with naming(job):
                return chain_fields.later_step(survey, given, feeders[0].name), False
        if feeders:
            return None, True  # it reads other files too, so any field may be there
        output = Output.open(job.output)
        # A finished job's input may be gone, but its results show what it kept.
        if output.read_job() and Ledger(output).is_finished():
            return chain_fields.kept_in(output, self._scan_size)
        return chain_fields.first_step(survey or survey_input(job), self._scan_size)
