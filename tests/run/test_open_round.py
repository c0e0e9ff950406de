"""A retry that finds an earlier retry unfinished."""

import pytest

import batchgen
from batchgen.engines import Misconfigured, TryAgain
from tests.support.in_process import Echo, retry, submit, typed
from tests.support.jobs import job_file, prompts, rows_of
from tests.support.server import WARM_UP, answer, prompt_of


class Failing(Echo):
    async def send(self, request):
        if prompt_of(request.body) != WARM_UP:
            raise TryAgain("no")
        return await super().send(request)


class Broken(Echo):
    async def send(self, request):
        raise Misconfigured("no")


def cut_the_first_try(body, tries):
    return answer(body, finish_reason="length" if tries == 1 else "stop")


def test_the_open_round_is_finished_and_the_new_one_selects_from_its_answers(tmp_path, server):
    engine = {"type": "openai", "base_url": server.url}
    path = job_file(tmp_path, prompts(2), engine=engine, retry={"max_attempts": 1})
    job = batchgen.load_job(path)
    submit(job, Failing)
    with pytest.raises(Misconfigured):
        retry(job, Broken)

    server.script = cut_the_first_try
    typed("retry", path, "--truncated")
    assert [(row["round"], row["finish_reason"]) for row in rows_of(job)] == [(2, "stop")] * 2
