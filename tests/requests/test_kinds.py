"""What holds for every kind of request, and for one that is added."""

import array

import pytest

from batchgen.records import Request, Result
from batchgen.requests.base import Kind
from batchgen.requests.kinds import KINDS
from tests.support.in_process import Echo, row_of, submit
from tests.support.jobs import make_job, rows_of
from tests.support.server import answer


@pytest.mark.parametrize("name", ["chat", "completion", "embedding"])
def test_a_kind_reads_the_answer_to_each_of_its_probes(name):
    """The other kinds' probes go to real models, in `tests/engines/test_scores.py`."""
    kind = KINDS[name]
    for probe in kind.probes({}):
        body = probe | {"model": "m"}
        result = row_of(Request(kind.name, body), answer(body))
        assert result.text == "re: Hi" or array.array("f", result.embedding).tolist() == [2, 0.5]


@pytest.mark.parametrize(("name", "keeps_end"), [("chat", 1), ("completion", 1), ("embedding", 0)])
def test_a_prompt_is_shortened_until_little_is_left(name, keeps_end):
    kind = KINDS[name]
    body = kind.build(f"First {'word ' * 100}last", {}, None, [])
    while kind.shorten(body):
        pass
    assert len(str(body)) < 80 and "First" in str(body) and ("last" in str(body)) == keeps_end


def test_a_new_kind_needs_nothing_but_its_object(tmp_path, monkeypatch):
    class Count(Kind):
        name, endpoint, prompt_key = "count", "/count", "words"

        def read_answer(self, result: Result, body, response):
            result.text = str(response["count"])
            return result

    class Counting(Echo):
        async def send(self, request):
            return {"count": len(request.body["words"].split())}

    monkeypatch.setitem(KINDS, "count", Count())
    submit(job := make_job(tmp_path, [{"url": "/v1/count", "body": {"words": "a b c"}}]), Counting)
    assert rows_of(job)[0]["text"] == "3"
