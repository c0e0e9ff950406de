"""A webhook often posts to a chat room, so it is told nothing that a record says."""

import json

import pytest

from batchgen import errors
from batchgen.engines import Engine, InvalidRecord
from batchgen.launch.commands import Outcome
from batchgen.launch.notify import notify
from tests.support.in_process import typed
from tests.support.jobs import job_file, make_job
from tests.support.server import WARM_UP, answer, prompt_of

PRIVATE = "the patient has measles"


class Quoting(Engine):
    async def send(self, request):
        if prompt_of(request.body) == WARM_UP:
            return answer(request.body)
        raise InvalidRecord(f"Cannot take: {prompt_of(request.body)}")


def test_a_limit_is_named_without_the_records_that_reached_it(tmp_path, webhook, monkeypatch):
    monkeypatch.setenv("HOOK", webhook.url)
    records = [{"prompt": f"{PRIVATE} {n}"} for n in range(50)]
    sections = {"limits": {"max_failed_records": 2}, "engine": {"max_concurrency": 1}}
    job = job_file(tmp_path, records, notify={"url_env": "HOOK"}, **sections)
    assert PRIVATE in typed("submit", job, engine=Quoting, code=1)
    (post,) = webhook.posts
    assert "limits.max_failed_records" in post["error"]
    assert PRIVATE not in json.dumps(post)


@pytest.mark.parametrize(
    "kind",
    [
        KeyError,
        errors.BatchgenError,
        errors.UsageError,
        errors.Misconfigured,
        errors.UnreadableFileError,
        errors.StorageError,
    ],
)
def test_no_other_message_is_passed_on(tmp_path, webhook, kind):
    notify(webhook.url, make_job(tmp_path), Outcome.of_error(kind(PRIVATE)))
    (post,) = webhook.posts
    assert post["error"] and post["error"] in post["text"]
    assert PRIVATE not in json.dumps(post)
