"""A start that may pass is tried again, once the engine before it is gone."""

import asyncio
import sys

import httpx
import psutil
import pytest
from huggingface_hub import errors

from batchgen.engines import Engine, EngineDied, Misconfigured, TryAgain, hub_retries
from batchgen.engines.server import Server
from batchgen.errors import BatchgenError
from tests.support.in_process import submit
from tests.support.jobs import assert_each_once, is_alive, make_job, prompts, wait_for
from tests.support.server import WARM_UP, answer, prompt_of

START_TRIES = 4


def starting(outcomes):
    """Each start takes the next outcome: an error to raise, `dies` on a record, or `works`."""

    class Scripted(Engine):
        async def start(self):
            self.outcome = outcomes.pop(0)
            if isinstance(self.outcome, Exception):
                raise self.outcome

        async def send(self, request):
            if self.outcome == "dies" and prompt_of(request.body) != WARM_UP:
                raise EngineDied("The device was lost.")
            return answer(request.body)

    return Scripted


@pytest.mark.usefixtures("virtual_clock")
@pytest.mark.parametrize(
    "outcomes",
    [
        [TryAgain("ReadTimeout"), TryAgain("HTTP 500"), "works"],
        ["dies", Misconfigured("Out of memory"), RuntimeError("Device busy"), "works"],
    ],
)
def test_a_network_fault_or_a_failed_restart_is_tried_again(tmp_path, outcomes):
    submit(job := make_job(tmp_path, prompts(1)), starting(list(outcomes)))
    assert_each_once(job, prompts(1))


@pytest.mark.usefixtures("virtual_clock")
@pytest.mark.parametrize(
    ("outcomes", "kind"),
    [
        ([Misconfigured("the cause")], Misconfigured),
        ([TryAgain("the cause")] * START_TRIES, BatchgenError),
        (["dies", *[Misconfigured("the cause")] * START_TRIES], BatchgenError),
    ],
)
def test_only_settings_that_have_never_worked_are_misconfigured(tmp_path, outcomes, kind):
    with pytest.raises(BatchgenError, match="the cause") as raised:
        submit(make_job(tmp_path, prompts(1)), starting(left := list(outcomes)))
    assert raised.type is kind and not left


def hub_error(status):
    reply = httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1/"))
    return errors.HfHubHTTPError(str(status), response=reply)


@pytest.mark.parametrize(
    ("cause", "is_transient"),
    [
        (hub_error(500), True),
        (httpx.ReadTimeout("timed out"), True),
        (hub_error(403), False),
        (httpx.ConnectError("no network"), False),
    ],
)
def test_a_hubs_fault_is_told_through_the_error_that_wraps_it(cause, is_transient):
    error = OSError("Cannot load the tokenizer.")
    error.__cause__ = cause
    assert hub_retries.is_transient(error) == is_transient


def test_a_stopped_server_has_left_no_worker_behind(tmp_path):
    worker = (
        "import os, pathlib, signal, sys; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
        "held = b'x' * (256 << 20); pathlib.Path(sys.argv[1], str(os.getpid())).touch(); "
        "signal.pause()"
    )
    script = '"$0" -c "$1" "$2" & wait'
    server = Server(["sh", "-c", script, sys.executable, worker, str(tmp_path), "{port}"])
    (mark,) = wait_for(lambda: list(tmp_path.iterdir()))
    process = psutil.Process(int(mark.name))
    asyncio.run(server.stop())
    assert not is_alive(process)
