"""Runs a command that may need Ray, prints its outcome, and ends the process."""

import json
import os
import signal
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NoReturn, Protocol, TextIO

from batchgen import secrets, signals
from batchgen.api import command_for
from batchgen.cli.invocation import Invocation
from batchgen.cli.outcomes import result_text
from batchgen.cli.progress import ProgressDisplay
from batchgen.cli.text import plain
from batchgen.errors import BatchgenError, UsageError
from batchgen.launch import child, handover, logs
from batchgen.launch.commands import OUTCOME_MARK, STARTED_MARK, Command, Outcome
from batchgen.launch.execute import execute
from batchgen.launch.jobs_api import run_as_ray_job
from batchgen.launch.session import Session
from batchgen.launch.slurm import allocation
from batchgen.results.summary import Summary

# What a terminal shows until a command has a summary.
_FIRST_ACTIVITIES = {
    "submit": "checking the job",
    "retry": "checking the job",
    "plan": "reading the input",
    "preview": "starting the engine",
    "doctor": "checking",
}
_SIGNAL_EXIT_BASE = 128  # a signal's number is added to it


class Printer(Protocol):
    def __call__(self, outcome: Outcome, out: TextIO, err: TextIO, shown: str = "") -> None:
        """`shown` holds what the user was told while the command ran."""


def run_command(
    name: Any,
    job: str | None,
    overrides: tuple[str, ...],
    address: str | None,
    as_json: bool,
    later: tuple[str, ...] = (),
    **fields: Any,
) -> NoReturn:
    if address and "://" in address and not address.startswith(("http://", "https://")):
        raise UsageError("--address takes http(s)://HOST:8265, HOST:6379 or auto.")
    if job is None:
        command = Command(name=name, job=None, address=address)
    else:
        command = command_for(name, [job, *later], address, overrides, **fields)

    def show(outcome: Outcome, out: TextIO, err: TextIO, shown: str = "") -> None:
        if as_json:
            print(_json_text(outcome), file=out)
        elif outcome.result:
            files = (job or "JOB", *later)
            results = outcome.result.get("steps", [outcome.result])
            for result, file in zip(results, files, strict=False):
                invocation = Invocation(file, overrides, address, later)
                print(result_text(name, result, invocation, shown), file=out)
        _print_problems(outcome, err)

    _run(command, show)


def _json_text(outcome: Outcome) -> str:
    result = dict(outcome.result or {})
    if outcome.error:
        result["error"] = outcome.error
    result["exit_code"] = outcome.exit_code
    return json.dumps(result, indent=2)


def _print_problems(outcome: Outcome, err: TextIO) -> None:
    if outcome.error:
        is_signal = outcome.exit_code > _SIGNAL_EXIT_BASE
        label = "" if is_signal else "Error: "
        print(f"{label}{plain(outcome.error)}", file=err)
    if outcome.warning:
        print(f"Warning: {plain(outcome.warning)}", file=err)
    if outcome.log:
        print(f"Log: {outcome.log}", file=err)


def run_handed_over(attached: bool) -> NoReturn:
    """Runs the command that a parent process or the Jobs API has handed to this process."""

    def stop_with_parent() -> None:
        os.read(0, 1)  # returns when the parent closes standard input, or dies
        os.kill(os.getpid(), signal.SIGTERM)

    def show(outcome: Outcome, out: TextIO, err: TextIO, shown: str = "") -> None:
        print(OUTCOME_MARK + outcome.model_dump_json(), file=out)

    def show_without_secrets(outcome: Outcome, out: TextIO, err: TextIO, shown: str = "") -> None:
        """A preview holds whole requests, and the dashboard shows what a Ray job prints."""
        result = secrets.without_secrets(outcome.result)
        show(outcome.model_copy(update={"result": result}), out, err)

    try:
        command = handover.receive()
    except BatchgenError as error:
        show(Outcome.of_error(error), sys.stdout, sys.stderr)
        sys.exit(error.exit_code)
    if attached:
        threading.Thread(target=stop_with_parent, daemon=True).start()
    _run(command, show_without_secrets if command.name == "preview" else show)


def _run(command: Command, show: Printer) -> NoReturn:
    signals.install()
    out, err, log = logs.divert(command.job.name if command.job else command.name)
    keeps_warm = any(job.engine.keep_warm_s for job in command.engine_jobs)
    # A server's client needs no other node, and may find its server only from this one.
    engines = [job.engine for job in command.engine_jobs]
    needs_nodes = not engines or any(not engine.is_one_client for engine in engines)
    session = Session(command.address, command.name, keeps_warm, needs_nodes=needs_nodes)
    shown: list[str] = []
    try:
        outcome = _carry_out(command, session, err, log, shown)
    except (Exception, KeyboardInterrupt) as error:
        outcome = Outcome.of_error(error)
    try:
        signals.ignore()
        if not log.stat().st_size:
            log.unlink()
        elif outcome.error and outcome.exit_code == 1:
            outcome.log = outcome.log or str(log)
        with suppress(OSError):  # nobody is reading; the exit code still holds
            show(outcome, out, err, "\n".join(shown))
        session.close()
        if signals.received:
            allocation.wait_for_preemption()
    finally:
        # Ray's threads would hold up a normal exit for seconds.
        os._exit(outcome.exit_code)


def _carry_out(
    command: Command, session: Session, err: TextIO, log: Path, shown: list[str]
) -> Outcome:
    """Runs the command as a Ray job, in a detached process, or here.

    It adds to `shown` what it tells the user on the way.
    """

    def relay(line: str) -> None:
        shown.append(plain(line))
        with suppress(OSError):
            print(plain(line), file=err)

    if command.uses_jobs_api:
        sys.path.extend(command.import_paths)
        with signals.held():
            return run_as_ray_job(command, relay)
    session.refuse_misuse_of_slurm()
    if command.detach:
        return child.detach(command)
    activity = _FIRST_ACTIVITIES[command.name]
    # `sys.stderr` has been diverted to the log.
    display = ProgressDisplay(err, activity, log=sys.stderr, names_jobs=bool(command.later))
    has_started = False

    def show_progress(summary: Summary) -> None:
        nonlocal has_started
        display.show(summary)
        if summary.ray_job_id and summary.state == "running" and not has_started:
            has_started = True
            print(STARTED_MARK, file=err, flush=True)

    with closing(display):
        outcome = execute(command, session, show_progress, log)
    shown += display.announced
    return outcome
