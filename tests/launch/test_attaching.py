"""Which commands count as the same Ray job."""

import pytest

from batchgen.launch.commands import Command
from batchgen.launch.jobs_api import settings_digest
from tests.support.jobs import make_job


@pytest.mark.parametrize(
    ("given", "is_same"),
    [
        ({"path": "monday", "storage_options": {"key": "renewed"}}, True),
        ({"path": "tuesday"}, False),
        ({"path": "monday", "format": "csv"}, False),
    ],
)
def test_a_command_with_other_input_does_not_attach_to_a_running_job(tmp_path, given, is_same):
    running = Command(name="submit", job=make_job(tmp_path, input="monday"))
    submitted = Command(name="submit", job=make_job(tmp_path, input=given))
    assert (settings_digest(running) == settings_digest(submitted)) == is_same
