"""What a plain record costs a replica, counted in Python calls, which needs no clock."""

import sys

import pytest

from batchgen.engines import Engine
from batchgen.order import ordering
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts

RECORDS = 3000
MAX_CALLS_PER_RECORD = 12
REPLY = {
    "choices": [{"message": {"role": "assistant", "content": "Yes"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 3, "completion_tokens": 1},
}


@pytest.mark.parametrize("limits", [{}, {"max_tokens": 10**9}])
def test_a_record_takes_few_calls_in_the_engines_loop(tmp_path, monkeypatch, limits):
    monkeypatch.setattr(ordering, "task_size", lambda *_: RECORDS)
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call"

    class Counted(Engine):
        """It starts and stops on the loop's thread, which is the one that is watched."""

        async def start(self):
            sys.setprofile(count)

        async def send(self, request):
            return REPLY

        async def stop(self):
            sys.setprofile(None)

    assert submit(make_job(tmp_path, prompts(RECORDS), limits=limits), Counted).exit_code == 0
    assert 1 < calls / RECORDS < MAX_CALLS_PER_RECORD
