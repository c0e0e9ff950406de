"""A program's process that leaks is replaced, and no record suffers."""

import pytest

from batchgen.programs import leaks
from tests.programs.support import Engines, program_job
from tests.support.in_process import submit
from tests.support.jobs import prompts, rows_of

LEAKING = """
kept = []

async def main(record, model):
    kept.append(LEAK)
    await model.chat(record["prompt"])
    return str(os.getpid())
"""


@pytest.mark.parametrize(
    ("leak", "is_replaced"),
    [("None", False), ("b'x' * (1 << 20)", True), ("[open(os.devnull) for _ in range(30)]", True)],
)
def test_only_a_process_that_leaks_is_replaced(tmp_path, monkeypatch, leak, is_replaced):
    monkeypatch.setattr(leaks, "MAX_GROWTH_BYTES", 64 << 20)
    source = LEAKING.replace("LEAK", leak)
    job = program_job(tmp_path, source, prompts(120), engine={"max_concurrency": 2})
    assert submit(job, Engines()).records.ok == 120
    assert (len({row["text"] for row in rows_of(job)}) > 1) == is_replaced
