"""A server is not given `engine.args`, so only those that batchgen itself reads are taken."""

from unittest import mock

import pytest

from batchgen.survey import request_mistakes
from tests.support.in_process import submit, typed
from tests.support.jobs import assert_each_once, job_file, make_job, prompts, write_jsonl

SERVER = {"type": "openai", "base_url": "http://127.0.0.1:9/v1"}
ARGS = {"args": {"dtype": "half", "max_model_len": 512}}


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"engine": SERVER | ARGS}, "engine"),
        ({"engine": {"type": "openai", "command": ["sh", "{port}"]} | ARGS}, "engine"),
        ({"engine": {"type": "sagemaker", "endpoint_name": "e"} | ARGS}, "engine"),
        ({"cascade": {"model": "small", "engine": SERVER | ARGS}}, "cascade.engine"),
    ],
)
def test_args_that_would_do_nothing_are_refused(tmp_path, sections, key):
    request = {"prompt": "{{ prompt }}", "choices": ["a", "b"]}
    printed = typed("submit", job_file(tmp_path, prompts(1), request=request, **sections), code=2)
    assert f"{key}.args.dtype would do nothing" in printed
    assert not (tmp_path / "out").exists()


def test_args_that_count_tokens_are_taken(tmp_path, server):
    args = {"max_model_len": 512, "tokenizer": "a/b"}
    engine = SERVER | {"base_url": server.url, "args": args}
    assert submit(make_job(tmp_path, prompts(1), engine=engine), None).records.ok == 1


def test_a_job_that_began_with_such_args_goes_on(tmp_path, server):
    job = make_job(tmp_path, prompts(2), engine=SERVER | {"base_url": server.url} | ARGS)
    with mock.patch.object(request_mistakes, "check_settings"):  # as an earlier release began it
        submit(job, None)
    write_jsonl(tmp_path / "in" / "b.jsonl", prompts(2, "q"))
    submit(job, None)
    assert_each_once(job, prompts(2) + prompts(2, "q"))
