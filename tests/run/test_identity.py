"""What makes two requests, two readings of a file or two engines the same."""

from batchgen.engines import Engine
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of
from tests.support.server import answer


def test_equal_bodies_of_different_kinds_are_different_requests(tmp_path):
    class Both(Engine):
        async def send(self, request):
            if request.kind == "classify":
                return {"data": [{"index": 0, "label": "spam", "probs": [0.25, 0.75]}]}
            return answer(request.body)

    urls = ["/v1/embeddings", "/classify", "/v1/embeddings"]
    job = make_job(tmp_path, [{"url": url, "body": {"input": "win"}} for url in urls])
    submit(job, Both)
    assert [(r["embedding"], r["text"], r["deduplicated"]) for r in rows_of(job)] == [
        ([3, 0.5], None, False),
        (None, "spam", False),
        ([3, 0.5], None, True),
    ]
