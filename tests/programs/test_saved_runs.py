"""What a resumed program is given for its calls of `model.run`."""

import asyncio
import json

import pytest

import batchgen
from batchgen.replica import publisher
from tests.programs.support import Engines, program_job
from tests.support.in_process import submit
from tests.support.jobs import prompts, rows_of
from tests.support.server import answer, prompt_of


class Interrupted(batchgen.BatchgenError):
    pass


@pytest.fixture(autouse=True)
def quick_journal(monkeypatch):
    monkeypatch.setattr(publisher, "JOURNAL_INTERVAL_S", 0.01)


def with_seed(body):
    return answer(body, f"{prompt_of(body)} {body.get('seed')}")


def run_until_last_request(job, folder):
    """Stops the job at the request `last`, and leaves the file `resumed` for the program to see."""

    async def reply(body):
        if prompt_of(body) == "last":
            await asyncio.sleep(0)
            raise Interrupted("stop")
        return with_seed(body)

    with pytest.raises(batchgen.BatchgenError, match="stop"):
        submit(job, Engines(reply))
    (folder / "resumed").touch()


def test_branches_that_come_in_another_order_get_their_own_results(tmp_path):
    source = """
    import numpy
    HERE = os.path.dirname(__file__)

    class Box:
        def __init__(self, value):
            self.value = value

    def look(value):
        with open(f"{HERE}/ran", "a") as file:
            print("once", file=file)
        if isinstance(value, (set, list)):
            return min(value)
        return value.value if isinstance(value, Box) else int(value.sum())

    async def main(record, model):
        long = numpy.zeros((2, 5000))
        long[1, 2500] = 7
        words = set("abcdefghijklmnop")
        values = [Box("x"), Box("y"), long[0], long[1], words, list(words)]
        order = range(6)[:: -1 if os.path.exists(f"{HERE}/resumed") else 1]
        found = {n: await model.run(look, values[n]) for n in order}
        await model.chat("last")
        return [found[n] for n in range(6)]
    """
    job = program_job(tmp_path, source, prompts(1))
    run_until_last_request(job, tmp_path)
    submit(job, Engines())
    assert json.loads(rows_of(job)[0]["text"]) == ["x", "y", 0, 7, "a", "a"]
    assert len((tmp_path / "ran").read_text().splitlines()) == 6


NESTED = """
    HERE = os.path.dirname(__file__)

    async def draw(model):
        return (await model.chat("draw")).text

    async def main(record, model):
        async def two(ends):
            found = [await model.run(draw, model), await model.run(draw, model)]
            if ends and not os.path.exists(f"{HERE}/resumed"):
                await model.chat("last")
            return found

        first = await model.run(two, False)
        second = await model.run(two, True)
        return [*first, *second, *([await draw(model)] if record["more"] else [])]
"""


@pytest.mark.parametrize("more", [False, True])
def test_requests_inside_a_saved_call_keep_their_counts_and_their_draws(tmp_path, more):
    job = program_job(tmp_path, NESTED, [{"more": more}], params={"seed": 10})
    run_until_last_request(job, tmp_path)
    submit(job, after := Engines(with_seed))
    (row,) = rows_of(job)
    draws = [f"draw {10 + n}" for n in range(4 + more)]
    assert json.loads(row["text"]) == draws
    assert after.sent == ["draw"] * more
    assert (row["prompt_tokens"], row["completion_tokens"]) == (3 * len(draws), 2 * len(draws))
    turns = [{"role": "user", "content": "draw"}, {"role": "assistant", "content": draws[-1]}]
    assert json.loads(row["response"]) == {"calls": len(draws), "messages": turns}


def test_a_call_that_has_no_key_fails_its_record_and_says_so(tmp_path):
    source = """
    import sqlite3
    DATABASE = sqlite3.connect(":memory:", check_same_thread=False)

    async def main(record, model):
        if record["id"] == "p0":
            return await model.run(sum, (n for n in range(3)))
        return await model.run(DATABASE.commit)
    """
    submit(job := program_job(tmp_path, source, prompts(2)), Engines())
    failed, fine = rows_of(job)
    assert (failed["error_code"], fine["status"]) == ("program_error", "ok")
    assert "mine.py:7: TypeError: model.run cannot make a key" in failed["error_message"]
    assert "argument 1 is or holds a `generator`" in failed["error_message"]
