"""The real `plan`, with no Ray to fall back on."""

from types import SimpleNamespace
from unittest import mock

from batchgen.launch.commands import Command
from batchgen.launch.execute import execute
from batchgen.planning import reading
from batchgen.planning.report import PlanReport


def plan(job):
    with mock.patch.object(reading, "SMALL_INPUT_BYTES", float("inf")):
        outcome = execute(Command(name="plan", job=job), SimpleNamespace(context=None), print, None)
    assert outcome.result, outcome.error
    return PlanReport.model_validate(outcome.result)
