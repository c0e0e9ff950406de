"""What a client finds in a batch's files, counts and usage."""

import base64
import struct

import pytest

from batchgen.engines import InvalidRecord, Misconfigured, TryAgain
from batchgen.records import ErrorCode
from batchgen.service.documents import Batch, File, new_id
from batchgen.service.store import Store
from batchgen.spec.job import OutputSpec
from tests.programs.support import Engines
from tests.service.support import CHAT, client, holding, line, lines, model_file, serving
from tests.support.in_process import Echo, typed
from tests.support.server import answer, prompt_of

EMBEDDINGS = "/v1/embeddings"


def test_a_refusal_is_an_http_response_and_what_got_none_is_an_error(tmp_path):
    failures = {
        "refused": InvalidRecord("temperature must be at most 2"),
        "long": InvalidRecord("too long", ErrorCode.CONTEXT_LENGTH),
        "broken": TryAgain("out of order"),
        "slow": TryAgain("no reply", code=ErrorCode.TIMEOUT),
    }

    def reply(body):
        raise failures[prompt_of(body)]

    file = model_file(tmp_path, retry={"max_attempts": 1})
    with serving(tmp_path, file, engine=Engines(reply)) as port:
        mine = client(port)
        batch = mine.until(mine.create(map(line, failures)))
        refused, long, broken, slow = mine.read(batch.error_file_id)
    assert [one["response"]["status_code"] for one in (refused, long, broken)] == [400, 400, 500]
    assert [one["error"] for one in (refused, long, broken)] == [None] * 3
    assert refused["response"]["request_id"]
    assert refused["response"]["body"]["error"] == {
        "message": "temperature must be at most 2",
        "type": "invalid_request_error",
        "param": None,
        "code": "bad_request",
    }
    assert (slow["response"], slow["error"]["code"]) == (None, "timeout")


def test_the_status_of_a_batch_with_failures_says_to_send_a_new_batch(tmp_path):
    def reply(body):
        if prompt_of(body) == "refused":
            raise InvalidRecord("temperature must be at most 2")
        response = answer(body)
        if prompt_of(body) == "cut":
            response["choices"][0]["finish_reason"] = "length"
        return response

    statuses = {}
    with serving(tmp_path, engine=Engines(reply)) as port:
        mine = client(port)
        for prompt in ("refused", "cut", "fine"):
            batch = mine.until(mine.create([line(prompt)]))
            statuses[prompt] = typed("status", tmp_path / "state/batches" / batch.id)
    assert "in a new batch" in statuses["refused"]
    assert "in a new batch" in statuses["cut"]
    assert "in a new batch" not in statuses["fine"]
    assert not any("batchgen retry" in status for status in statuses.values())


def embedding_line(id_, **body):
    return line(id_) | {"url": EMBEDDINGS, "body": {"model": "m"} | body}


def encoded(data):
    return base64.b64encode(data).decode()


def test_vectors_are_base64_for_the_requests_that_asked(tmp_path):
    requests = [
        embedding_line("one", input="abc", encoding_format="base64"),
        embedding_line("floats", input="abc"),
        embedding_line("two", input=["a", "bb"], encoding_format="base64"),
    ]
    with serving(tmp_path) as port:
        mine = client(port)
        found = mine.read(mine.until(mine.create(requests, EMBEDDINGS)).output_file_id)
    vectors = [[item["embedding"] for item in one["response"]["body"]["data"]] for one in found]
    assert vectors == [
        [encoded(struct.pack("<2f", 3, 0.5))],
        [[3, 0.5]],
        [encoded(struct.pack("<2f", 1, 0.5)), encoded(struct.pack("<2f", 2, 0.5))],
    ]


def test_a_vector_in_a_smaller_type_comes_back_as_the_engine_gave_it(tmp_path):
    given = encoded(b"\x3c\x01\xb9\x42")
    names = ["float32", "float16", "bfloat16", "fp8_e5m2", "fp8_e4m3"]
    requests = [
        embedding_line(
            f"{name} {order}",
            input="a",
            encoding_format="base64",
            embed_dtype=name,
            endianness=order,
        )
        for name in names
        for order in ("big", "little")
    ]
    engines = Engines(lambda body: {"data": [{"index": 0, "embedding": given}]})
    with serving(tmp_path, engine=engines) as port:
        mine = client(port)
        found = mine.read(mine.until(mine.create(requests, EMBEDDINGS)).output_file_id)
    assert [one["response"]["body"]["data"][0]["embedding"] for one in found] == [given] * 10


def test_reasoning_tokens_are_summed_once_for_each_request_that_was_sent(tmp_path):
    details = {"completion_tokens_details": {"reasoning_tokens": 7}}
    usage = {"prompt_tokens": 3, "completion_tokens": 9} | details
    requests = [*lines(2, temperature=0), line("duplicate", "p0", temperature=0)]
    with serving(tmp_path, engine=Engines(lambda body: answer(body) | {"usage": usage})) as port:
        mine = client(port)
        used = mine.until(mine.create(requests)).usage
    assert (used.output_tokens, used.output_tokens_details.reasoning_tokens) == (18, 14)


def test_counts_do_not_fall_at_a_restart(tmp_path):
    engines = holding(lambda prompt: prompt[-1] == "7")
    with serving(tmp_path, engine=engines) as port:
        mine = client(port)
        before = mine.until(mine.create(lines(40)), lambda b: b.request_counts.completed == 36)
    with serving(tmp_path, engine=engines) as port:
        after = client(port).batches.retrieve(before.id)
    assert (after.request_counts, after.usage) == (before.request_counts, before.usage)


def test_a_batch_outlasts_a_start_that_fails(tmp_path):
    failures = [Misconfigured("The GPU's memory is still taken.")] * 2

    def engine(config):
        if failures:
            raise failures.pop()
        return Echo(config)

    with serving(tmp_path, engine=engine) as port:
        mine = client(port)
        batch = mine.until(mine.create(lines(2)))
    assert (batch.status, batch.request_counts.completed, failures) == ("completed", 2, [])


@pytest.fixture
def killed_while_ending(tmp_path):
    """Returns a store and its batch, whose output file was stored and has expired."""
    store = Store(OutputSpec(path=str(tmp_path / "state")))
    batch = Batch(new_id("batch_"), "ads", CHAT, new_id("file-"), 0, 1, 9, status="in_progress")
    store.save(batch)
    store.storage.put(store.job_output(batch.id).part_url("a"), b"answers")
    (content := tmp_path / "content").write_bytes(b"answers")
    store.add_file("ads", File(batch.result_ids[0], 7, 0, "", "batch_output", 1, batch.id), content)
    return store, batch


def test_an_expiry_removes_no_answers_until_the_batch_has_ended(killed_while_ending):
    store, batch = killed_while_ending
    part = store.job_output(batch.id).part_url("a")
    store.remove_expired_files()
    assert store.storage.stat(part)
    batch.reach("completed")
    store.save(batch)
    store.remove_expired_files()
    assert not store.storage.stat(part)
