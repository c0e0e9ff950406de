"""Carries out a command in this process, which becomes the Ray driver."""

import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from batchgen import signals
from batchgen.chain.driver import run_chain
from batchgen.chain.stored import Ending
from batchgen.errors import OutputBusyError, UsageError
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

Show = Callable[[Summary], None]


def execute(command: Command, session: Session, show: Show, log: Path) -> Outcome:
    aws_keys.lend(command.environment)
    sys.path.extend(path for path in command.import_paths if path not in sys.path)
    for job in command.jobs:
        job.remember_secrets()
    if command.later:
        return _execute_chain(command, session, show, log)
    return _execute_and_notify(command, session, show, log)


def _execute_chain(command: Command, session: Session, show: Show, log: Path) -> Outcome:
    """Returns the result of the last job that ran, with every summary under `steps`."""
    webhooks = [webhook_of(job) for job in command.jobs]
    step_outcomes: list[Outcome] = []

    def run_step(job: Job, later: list[Job], tell_chain: Show) -> Ending:
        def tell_and_show(summary: Summary) -> None:
            tell_chain(summary)
            show(summary)

        session.begin_step(job, later)
        step_command = command.with_fields(job=job, later=[])
        outcome = _execute_and_notify(step_command, session, tell_and_show, log)
        step_outcomes.append(outcome)
        return Ending(outcome.exit_code, outcome.error, outcome.error_type)

    ending = run_chain(command.jobs, session, run_step)
    outcome = Outcome(**asdict(ending))
    warnings = [step.warning for step in step_outcomes]

    # If it failed outside any step, the next webhook that would have been told hears of it.
    has_failed = bool(ending.error) and ending.exit_code != OutputBusyError.exit_code
    has_step_failed = bool(step_outcomes and step_outcomes[-1].error)
    if has_failed and not has_step_failed:
        for index in range(len(step_outcomes), len(webhooks)):
            if url := webhooks[index]:
                warnings.append(notify(url, command.jobs[index], outcome))
                break

    warnings.append(ending.warning)
    distinct_warnings = dict.fromkeys(warning for warning in warnings if warning)
    outcome.warning = "\n".join(distinct_warnings) or None
    summaries = [step.result for step in step_outcomes if step.result]
    if summaries:
        outcome.result = (step_outcomes[-1].result or {}) | {"steps": summaries}
    return outcome


def _execute_and_notify(command: Command, session: Session, show: Show, log: Path) -> Outcome:
    """Carries out a command for one job, turns an error into an Outcome, and tells the webhook."""
    latest: Summary | None = None

    def remember_and_show(summary: Summary) -> None:
        nonlocal latest
        summary.ray_job_id = os.environ.get("BATCHGEN_RAY_JOB_ID")
        summary.address = os.environ.get("BATCHGEN_RAY_ADDRESS") or command.address
        latest = summary
        show(summary)
        if summary.state == "running":
            signals.check()

    job = command.job
    webhook = webhook_of(job) if job and command.writes_output else None
    try:
        signals.check()
        outcome = _dispatch(command, session, remember_and_show, log)
    except (Exception, KeyboardInterrupt) as error:
        outcome = Outcome.of_error(signals.cause_of(error))
        if latest and latest.state == "interrupted":
            outcome.result = latest.model_dump(mode="json")
    # A command that found the output busy has not run. The run that holds it tells the webhook.
    found_output_busy = latest is None and outcome.exit_code == OutputBusyError.exit_code
    if job and webhook and not found_output_busy:
        with signals.held():  # a signal that comes meanwhile stops a chain's next job
            outcome.warning = notify(webhook, job, outcome)
    return outcome


def _dispatch(command: Command, session: Session, show: Show, log: Path) -> Outcome:
    job = command.job
    if job is None or command.name == "doctor":
        return _doctor(command, session)
    if command.writes_output:
        summary = run_job(job, command.options, Output.open(job.output), session, show, log)
        return Outcome(exit_code=summary.exit_code or 0, result=summary.model_dump(mode="json"))
    return _plan_or_preview(command, job, session)


def _doctor(command: Command, session: Session) -> Outcome:
    job = command.job
    findings = list(dict.fromkeys(examine(job, session, command.client_versions)))
    try:
        if job and webhook_of(job):
            findings.append(Finding("ok", "notify", "The webhook's address is set"))
    except UsageError as error:
        findings.append(Finding.of("notify", error))
    exit_codes = [finding.exit_code for finding in findings if finding.level == "error"]
    result = {"findings": [finding.as_json() for finding in findings]}
    return Outcome(exit_code=max(exit_codes, default=0), result=result)


def _plan_or_preview(command: Command, job: Job, session: Session) -> Outcome:
    survey = survey_input(as_pinned(job))
    check_fields(survey)
    fraction = fraction_for_count(survey)
    job = with_fraction(survey.job, fraction)
    if command.name == "plan":
        report = plan_input(job, survey, find_tokenizer(job), session.context)
        report.warnings += survey.listing_notes
        exit_code = 1 if report.unreadable else 0
        return Outcome(exit_code=exit_code, result=report.model_dump(mode="json"))
    records = first_records(survey, command.count, fraction)
    revision = session.check(job, survey, None).model_revision
    return Outcome(result={"records": session.preview(job, revision, records)})
