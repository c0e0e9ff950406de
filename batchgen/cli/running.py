"""Runs a command that may need Ray, prints its outcome, and ends the process."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TextIO

from batchgen import secrets
from batchgen.api import command_for
from batchgen.cli import text
from batchgen.cli.invocation import Invocation
from batchgen.cli.progress import ProgressDisplay
from batchgen.errors import BatchgenError, UsageError
from batchgen.launch import child, handover, logs, signals
from batchgen.launch.commands import OUTCOME_MARK, Command, Outcome
from batchgen.launch.execute import execute
from batchgen.launch.jobs_api import run_as_ray_job
from batchgen.launch.session import Session

Printer = Callable[[Outcome, TextIO, TextIO], None]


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

    def show(outcome: Outcome, out: TextIO, err: TextIO) -> None:
        if as_json:
            error = {"error": outcome.error} if outcome.error else {}
            result = (outcome.result or {}) | error | {"exit_code": outcome.exit_code}
            print(json.dumps(result, indent=2), file=out)
        elif outcome.result:
            files = (job or "JOB", *later)
            results = outcome.result.get("steps", [outcome.result])
            for result, file in zip(results, files, strict=False):
                typed = Invocation(file, overrides, address, later)
                print(text.result_text(name, result, typed), file=out)
        if outcome.error:
            label = "" if outcome.exit_code > 128 else "Error: "
            print(f"{label}{text.plain(outcome.error)}", file=err)
        if outcome.warning:
            print(f"Warning: {text.plain(outcome.warning)}", file=err)
        if outcome.log:
            print(f"Log: {outcome.log}", file=err)

    _run(command, show)


def run_handed_over(attached: bool) -> NoReturn:
    def stop_with_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    def show(outcome: Outcome, out: TextIO, err: TextIO) -> None:
        print(OUTCOME_MARK + outcome.model_dump_json(), file=out)

    def show_without_secrets(outcome: Outcome, out: TextIO, err: TextIO) -> None:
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
    keeps_warm = any(job.engine.keep_warm_s for job in command.jobs)
    session = Session(command.address, command.name, keeps_warm)
    try:
        if command.uses_jobs_api:
            sys.path.extend(command.import_paths)
            with signals.held():
                outcome = run_as_ray_job(command, lambda line: _say(line, err))
        elif command.detach:
            outcome = child.detach(command)
        else:
            words, is_chain = _FIRST_WORDS[command.name], bool(command.later)
            with ProgressDisplay(err, words, log=sys.stderr, names_jobs=is_chain) as display:
                outcome = execute(command, session, display.show, log)
    except (Exception, KeyboardInterrupt) as error:
        outcome = Outcome.of_error(error)
    try:
        signals.ignore()
        if not log.stat().st_size:
            log.unlink()
        elif outcome.error and outcome.exit_code == 1:
            outcome.log = outcome.log or str(log)
        with suppress(OSError):  # nobody is reading; the exit code still holds
            show(outcome, out, err)
        session.close()
    finally:
        # Ray's threads would hold up a normal exit for seconds.
        os._exit(outcome.exit_code)


_FIRST_WORDS = {
    "submit": "checking the job",
    "retry": "checking the job",
    "plan": "reading the input",
    "preview": "starting the engine",
    "doctor": "checking",
}


def _say(line: str, stream: TextIO) -> None:
    with suppress(OSError):
        print(text.plain(line), file=stream)
