"""Carries out a command in this process, which becomes the Ray driver."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from batchgen.chain.checks import check_chain, takes_up_failures
from batchgen.errors import OutputBusyError, Stopped, UsageError
from batchgen.jsontext import JsonObject
from batchgen.launch import signals
from batchgen.launch.commands import Command, Outcome
from batchgen.launch.notify import notify, webhook_of
from batchgen.launch.session import Session
from batchgen.look.fields import check_fields, first_records
from batchgen.planning.tokens import as_pinned, find_tokenizer
from batchgen.preflight.doctor import examine
from batchgen.preflight.findings import Finding
from batchgen.render.selection import fraction_for_count, with_fraction
from batchgen.results.summary import Summary
from batchgen.run.run import run_job
from batchgen.sources.files import survey_input
from batchgen.state.output import Output
from batchgen.storage import aws_keys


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
    """Returns the outcome of the last job that ran, with every summary under `steps`."""
    webhooks = [webhook_of(job) for job in command.jobs]
    try:
        check_chain(command.jobs, session)
    except (Exception, KeyboardInterrupt) as error:
        outcome = Outcome.of_error(Stopped(signals.received) if signals.received else error)
        for job, webhook in zip(command.jobs, webhooks, strict=True):
            if webhook:
                return outcome.model_copy(update={"warning": notify(webhook, job, outcome)})
        return outcome
    steps: list[JsonObject] = []
    warning = None
    for number, job in enumerate(command.jobs, 1):
        session.begin_step(job, later := command.jobs[number:])
        outcome = _execute_one(command.changed(job=job, later=[]), session, show, log)
        steps += filter(None, [outcome.result])
        warning = outcome.warning or warning
        if outcome.exit_code and not (outcome.exit_code == 3 and takes_up_failures(job, later)):
            break
    outcome.error, outcome.warning = outcome.error and f"{job.name}: {outcome.error}", warning
    if steps:
        outcome.result = (outcome.result or {}) | {"steps": steps}
    if outcome.exit_code == 3 and job is not command.jobs[-1]:
        outcome.warning = (
            f"The jobs after {job.name} were not run. Retry its records, or raise its "
            "output.max_failed_fraction, and submit the chain again."
        )
    return outcome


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
        # Inside a call to Ray, a signal comes back as a plain KeyboardInterrupt.
        outcome = Outcome.of_error(Stopped(signals.received) if signals.received else error)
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
    job = as_pinned(job)
    listing = survey_input(job.input, job.output)
    check_fields(job, files := listing.files)
    job = with_fraction(job, fraction_for_count(job, files))
    if command.name == "plan":
        tokenizer = find_tokenizer(job)
        context = session.context(job)
        from batchgen.planning.reading import plan_input

        report = plan_input(context, files, tokenizer)
        report.warnings += listing.notes
        return Outcome(
            exit_code=int(bool(report.unreadable)), result=report.model_dump(mode="json")
        )
    records = first_records(job, files, command.count)
    revision = session.check(job, files, None).model_revision
    return Outcome(result={"records": session.preview(job, revision, records)})
