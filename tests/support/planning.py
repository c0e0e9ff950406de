"""The real `plan`, with its readers in this process in place of Ray."""

from types import SimpleNamespace
from unittest import mock

from batchgen.launch.commands import Command
from batchgen.launch.execute import execute
from batchgen.planning import reading
from batchgen.planning.report import PlanReport
from batchgen.pool.context import Context


def _here(context, function, calls):
    return (found for call in calls for found in function(context.job, *call))


def plan(job):
    with mock.patch.multiple(reading, _on_cluster=_here, configure_ray_data=lambda **_: None):
        session = SimpleNamespace(context=Context)
        outcome = execute(Command(name="plan", job=job), session, print, None)
    assert outcome.result, outcome.error
    return PlanReport.model_validate(outcome.result)
