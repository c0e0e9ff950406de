"""Runs a command in a process of its own, which keeps Ray out of the caller's."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO

from batchgen.chain.stored import StoredChain
from batchgen.launch import logs
from batchgen.launch.commands import OUTCOME_MARK, Command, Outcome
from batchgen.launch.python_path import python_path
from batchgen.results.status import stored_summary
from batchgen.state import lease
from batchgen.state.output import Output

ENTRYPOINT = ("-m", "batchgen", "run-command")
_POLL_S = 0.2


def run_in_child(command: Command) -> Outcome:
    """The child's progress goes to `sys.stderr`.

    The child stops cleanly when its standard input closes, as it does if the caller is interrupted
    or dies.
    """
    process = _start(subprocess.PIPE, subprocess.PIPE, "--attached")
    assert process.stdin and process.stdout and process.stderr
    relay = threading.Thread(target=_relay, args=(process.stderr,), daemon=True)
    relay.start()
    try:
        _send(command, process.stdin)
        return parse_outcome(process.stdout.read(), process.wait())
    finally:
        _close(process.stdin)
        process.stdout.read()
        process.wait()
        relay.join(1)


def detach(command: Command) -> Outcome:
    """Returns once the run holds the output, so that a mistake is still reported here."""
    assert command.job
    outputs = [Output.open(job.output) for job in command.jobs]
    log = logs.new_log(f"{command.job.name}-progress")
    with log.open("a") as file:
        process = _start(file, file)
    assert process.stdin
    try:
        _send(command.with_fields(detach=False), process.stdin)
    finally:
        _close(process.stdin)

    def is_held(output: Output) -> bool:
        holder = lease.latest_holder(output)
        return bool(holder and holder.pid == process.pid)

    # A chain has a lease of its own, besides that of the step which is running.
    home = StoredChain(outputs).home if command.later else outputs[0]
    while process.poll() is None:
        for output in outputs:
            if is_held(output) and _is_running(output) and is_held(home):
                started = {"state": "running", "output": output.url, "pid": process.pid}
                return Outcome(result=started, log=str(log))
        time.sleep(_POLL_S)
    return parse_outcome(log.read_text(errors="replace"), process.returncode)


def parse_outcome(text: str, exit_code: int) -> Outcome:
    """Returns the last Outcome in a process's output, unless its exit code says otherwise."""
    marked = [line for line in text.split("\n") if line.startswith(OUTCOME_MARK)]
    if marked:
        outcome = Outcome.model_validate_json(marked[-1].removeprefix(OUTCOME_MARK))
        if outcome.exit_code == exit_code:
            return outcome
    message = (
        f"The run ended with code {exit_code} and left no result. Submit the job again to resume."
    )
    return Outcome(exit_code=1, error=message)


def _is_running(output: Output) -> bool:
    summary = stored_summary(output)
    return bool(summary and summary.state == "running")


def _start(out: int | IO[str], err: int | IO[str], *flags: str) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, *ENTRYPOINT, *flags],
        env=os.environ | {"PYTHONPATH": python_path()},
        stdin=subprocess.PIPE,
        stdout=out,
        stderr=err,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )


def _send(command: Command, stream: IO[str]) -> None:
    with suppress(BrokenPipeError):  # the child has died, as its exit code will say
        stream.write(command.pack())
        stream.flush()


def _close(stream: IO[str]) -> None:
    with suppress(BrokenPipeError):
        stream.close()


def _relay(stream: IO[str]) -> None:
    for line in stream:
        sys.stderr.write(line)
