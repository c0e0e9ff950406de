"""The `sagemaker` engine, through boto's real client, against a local InvokeEndpoint."""

import asyncio

import pytest

from batchgen.engines import ErrorCode, InvalidRecord, Misconfigured, Request, SlowDown, TryAgain
from batchgen.errors import UsageError
from tests.support.dialects import SageMaker, aws_error, engine_for
from tests.support.jobs import make_job
from tests.support.shared_engine import running


@pytest.fixture
def section(server, monkeypatch):
    return engine_for(SageMaker(), server, monkeypatch)


@pytest.fixture
def ask(section, tmp_path):
    def ask(prompt="Rhine", **changes):
        with running(make_job(tmp_path, engine=section | changes)) as engine:
            return asyncio.run(engine.send(Request("completion", {"model": "m", "prompt": prompt})))

    return ask


def test_a_request_is_signed_for_the_region(ask, server):
    assert ask(region="eu-west-1")["choices"][0]["text"] == "re: Rhine"
    assert "/eu-west-1/sagemaker/aws4_request" in server.headers["Authorization"]


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (429, "ModelNotReadyException", SlowDown),
        (400, "ThrottlingException", SlowDown),
        (503, "ServiceUnavailable", TryAgain),
        (500, "InternalFailure", TryAgain),
        (400, "ValidationError", Misconfigured),
        (403, "AccessDeniedException", Misconfigured),
    ],
)
def test_an_error_is_understood_and_boto_does_not_retry_it(ask, server, status, code, kind):
    server.script = lambda body, tries: aws_error(status, code, "the reason")
    with pytest.raises(kind, match=f"{code}: the reason"):
        ask()
    assert server.seen["Rhine"] == 1


def test_a_container_that_ran_out_of_time_is_a_timeout(ask, server):
    server.script = lambda body, tries: aws_error(424, "ModelError", "late", OriginalStatusCode=0)
    with pytest.raises(TryAgain) as raised:
        ask()
    assert raised.value.code == ErrorCode.TIMEOUT


def test_a_body_over_the_limit_is_not_sent(ask, server):
    with pytest.raises(InvalidRecord, match="6 MiB"):
        ask("x" * (6 << 20))
    assert not server.seen


def test_no_region(ask):
    with pytest.raises(UsageError, match=r"engine\.region"):
        ask(region=None)


def test_no_credentials(ask, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(Misconfigured, match="No AWS credentials"):
        ask()
