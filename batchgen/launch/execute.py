"""Carries out a command in this process, which becomes the Ray driver."""

import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from batchgen.chain.driver import run_chain
from batchgen.chain.stored import Ending
from batchgen.errors import Failure, OutputBusyError, Stopped, UsageError
from batchgen.launch import signals
from batchgen.launch.commands import Command, Outcome
from batchgen.launch.notify import notify
from batchgen.launch.session import Session
from batchgen.launch.webhook import webhook_of
from batchgen.planning.reading import plan_input
from batchgen.planning.tokens import as_pinned, find_tokenizer
from batchgen.preflight.doctor import examine
from batchgen.preflight.findings import Finding
from batchgen.render.selection import with_fraction
from batchgen.results.summary import Summary
from batchgen.run.run import run_job
from batchgen.spec.job import Job
from batchgen.state.output import Output
from batchgen.storage import aws_keys
from batchgen.survey.fields import check_fields
from batchgen.survey.sampling import first_records, fraction_for_count
from batchgen.survey.survey import survey_input


def execute(
    command: Command, session: Session, show: Callable[[Summary], None], log: Path
) -> Outcome:
    aws_keys.lend(command.environment)
    sys.path.extend(path for path in command.import_paths if path not in sys.path)
    for job in command.jobs:
        job.remember_secrets()
    return (_execute_chain if command.later else _execute_one)(command, session, show, log)


def _execute_chain(
    command: Command, session: Session, show: Callable[[Summary], None], log: Path
) -> Outcome:
    """Returns the result of the last job that ran, with every summary under `steps`."""
    hooks = [(job, webhook_of(job)) for job in command.jobs]
    ran: list[Outcome] = []

    def run_step(job: Job, later: list[Job], see: Callable[[Summary], None]) -> Ending:
        def see_and_show(summary: Summary) -> None:
            see(summary)
            show(summary)

        session.begin_step(job, later)
        ran.append(_execute_one(command.changed(job=job, later=[]), session, see_and_show, log))
        return Ending(ran[-1].exit_code, ran[-1].error, ran[-1].error_type)

    ending = run_chain(command.jobs, session, run_step, lambda error: Failure.of(_cause(error)))
    outcome = Outcome(**asdict(ending))
    warnings = [one.warning for one in ran]
    # If it ended outside any step, the next webhook that would have been told hears of it.
    if ending.error and ending.exit_code != OutputBusyError.exit_code:
        untold = [] if ran and ran[-1].error else hooks[len(ran) :]
        if found := [(url, job) for job, url in untold if url]:
            warnings.append(notify(*found[0], outcome))
    outcome.warning = "\n".join(dict.fromkeys(filter(None, [*warnings, ending.warning]))) or None
    if steps := [one.result for one in ran if one.result]:
        outcome.result = (ran[-1].result or {}) | {"steps": steps}
    return outcome


def _cause(error: BaseException) -> BaseException:
    """Inside a call to Ray, a signal comes back as a plain KeyboardInterrupt."""
    return Stopped(signals.received) if signals.received else error


def _execute_one(
    command: Command, session: Session, show: Callable[[Summary], None], log: Path
) -> Outcome:
    latest: list[Summary] = []

    def remember(summary: Summary) -> None:
        summary.ray_job_id = os.environ.get("BATCHGEN_RAY_JOB_ID")
        summary.address = os.environ.get("BATCHGEN_RAY_ADDRESS") or command.address
        latest[:] = [summary]
        show(summary)
        if summary.state == "running":
            signals.check()

    job = command.job
    webhook = webhook_of(job) if job and command.name in ("submit", "retry") else None
    try:
        signals.check()
        outcome = _execute(command, session, remember, log)
    except (Exception, KeyboardInterrupt) as error:
        outcome = Outcome.of_error(_cause(error))
        if latest and latest[0].state == "interrupted":
            outcome.result = latest[0].model_dump(mode="json")
    # One that found the output busy has not run; the run that holds it will speak.
    if job and webhook and (latest or outcome.exit_code != OutputBusyError.exit_code):
        with signals.held():  # the next job of a chain stops for it
            outcome.warning = notify(webhook, job, outcome)
    return outcome


def _execute(
    command: Command, session: Session, show: Callable[[Summary], None], log: Path
) -> Outcome:
    job = command.job
    if job is None or command.name == "doctor":
        findings = list(dict.fromkeys(examine(job, session, command.client_versions)))
        try:
            if job and webhook_of(job):
                findings.append(Finding("ok", "notify", "The webhook's address is set"))
        except UsageError as error:
            findings.append(Finding.of("notify", error))
        codes = (finding.exit_code for finding in findings if finding.level == "error")
        result = {"findings": [finding.as_json() for finding in findings]}
        return Outcome(exit_code=max(codes, default=0), result=result)
    if command.name in ("submit", "retry"):
        summary = run_job(job, command.options, Output.open(job.output), session, show, log)
        return Outcome(exit_code=summary.exit_code or 0, result=summary.model_dump(mode="json"))
    survey = survey_input(as_pinned(job))
    check_fields(survey)
    fraction = fraction_for_count(survey)
    job = with_fraction(survey.job, fraction)
    if command.name == "plan":
        report = plan_input(job, survey, find_tokenizer(job), session.context)
        report.warnings += survey.listing_notes
        return Outcome(
            exit_code=int(bool(report.unreadable)), result=report.model_dump(mode="json")
        )
    records = first_records(survey, command.count, fraction)
    revision = session.check(job, survey, None).model_revision
    return Outcome(result={"records": session.preview(job, revision, records)})
