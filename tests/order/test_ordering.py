import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from batchgen import jsontext
from batchgen.order import keys, ordering
from batchgen.order.cutting import cut, cut_tasks
from batchgen.records import Record
from batchgen.spec.job import OptimizeSpec


def record(row, text, model="m", **params):
    messages = [{"role": "system", "content": "Be kind. " * 300}, {"role": "user", "content": text}]
    body = json.dumps(
        {"model": model, "messages": messages, **params}, ensure_ascii=False, separators=(",", ":")
    )
    return Record(str(row), "f", row, "{}", "chat", body.encode())


def rows(tasks):
    return [[unit[0].row for unit in task] for task in tasks]


@pytest.mark.parametrize("word", ["document ", "文書です", "مستند "])
def test_a_document_behind_a_long_system_prompt_stays_in_one_task(word):
    records = [
        record(n, f"{n // 8} {word * 60} question {n}", max_tokens=n % 5 + 1) for n in range(192)
    ]
    random.Random(0).shuffle(records)
    tasks = rows(cut_tasks(records, OptimizeSpec(), 20))
    documents = [
        document for task in tasks for document, _ in itertools.groupby(n // 8 for n in task)
    ]
    assert sorted(documents) == list(range(24))
    assert len(tasks) >= 8


def test_one_prefix_shared_by_all_still_spreads():
    tasks = cut_tasks(
        [record(n, f"q{n}") for n in range(300)], OptimizeSpec(), ordering.task_size(300)
    )
    assert len(tasks) >= 12


def test_long_work_goes_first_unless_ordering_is_off():
    records = [record(n, f"{n} unrelated {'x' * 100}", max_tokens=n + 1) for n in range(5)]
    assert rows(cut_tasks(records, OptimizeSpec(), 16)) == [[4, 3, 2, 1, 0]]
    assert rows(cut_tasks(records, OptimizeSpec(order=False), 16)) == [[0, 1, 2, 3, 4]]


def test_adapters_are_not_interleaved():
    records = [record(n, f"q{n}", "ab"[n % 2], max_tokens=n + 1) for n in range(40)]
    order = [n % 2 for task in rows(cut_tasks(records, OptimizeSpec(), 16)) for n in task]
    assert len(list(itertools.groupby(order))) == 2


@pytest.mark.parametrize(("replicas", "size"), [(1, 1024), (8, 312), (64, 39)])
def test_vllms_tasks_hold_a_batch_as_far_as_each_replica_gets_several(replicas, size):
    assert ordering.batch_task_size(20_000, replicas) == size


@pytest.mark.parametrize(("replicas", "size"), [(1, 3906), (2, 1953), (64, 1000)])
def test_few_replicas_get_larger_tasks_as_far_as_each_still_gets_hundreds(replicas, size):
    assert ordering.task_size(1_000_000, replicas) == size


def test_a_huge_job_leaves_few_files():
    assert 100_000_000 / ordering.task_size(100_000_000) < 20_000


blocks = st.lists(st.sampled_from([b"a" * 64, b"b" * 64, b"c" * 64]), max_size=5).map(b"".join)


@given(st.lists(st.tuples(blocks, st.integers(0, 9)), min_size=1, max_size=60), st.integers(1, 9))
def test_ordering_shares_as_much_as_sorting_and_cutting_loses_nothing(items, target):
    bodies, costs = zip(*items, strict=True)
    places = ordering.order(bodies, costs)
    assert sorted(item for item, _ in places) == list(range(len(items)))
    shared = [
        ordering.shared_blocks(bodies[a], bodies[b])
        for (a, _), (b, _) in itertools.pairwise(places)
    ]
    assert [count for _, count in places] == [0, *shared]
    assert sum(shared) == sum(
        itertools.starmap(ordering.shared_blocks, itertools.pairwise(sorted(bodies)))
    )
    tasks = cut([0, *shared], [1] * len(items), target)
    assert [n for task in tasks for n in task] == list(range(len(items)))
    assert all(0 < len(task) <= 2 * target for task in tasks)


def chat(row, content, **params):
    body = {"model": "m", "messages": [{"role": "user", "content": content}], **params}
    return Record(str(row), "f", row, "{}", "chat", jsontext.encode(body))


def runs_of(values):
    return len(list(itertools.groupby(values)))


@pytest.mark.parametrize("question_first", [False, True])
def test_records_that_share_an_image_stay_together(question_first):
    def asking(n):
        parts = [
            {"type": "image_url", "image_url": {"url": f"/{n % 10}.png"}},
            {"type": "text", "text": f"{n}?"},
        ]
        return chat(n, parts[::-1] if question_first else parts, max_tokens=n % 7 + 1)

    records = list(map(asking, range(60)))
    assert (
        runs_of(n % 10 for task in rows(cut_tasks(records, OptimizeSpec(), 16)) for n in task) == 10
    )
    assert runs_of(r.row % 10 for r in sorted(records, key=lambda r: keys.sort_key(r.body))) == 10


@pytest.mark.parametrize("system_bytes", [0, 4100, 100_000])
def test_keys_bring_a_document_together_behind_a_system_prompt_of_any_length(system_bytes):
    records = [
        chat(n, f"{'s' * system_bytes}{f'document {n % 50} ' * 80}question {n}") for n in range(400)
    ]
    in_order = sorted((keys.sort_key(record.body), record.row) for record in records)
    assert runs_of(row % 50 for _, row in in_order) == 50
    assert len(in_order[0][0]) < max(64, len(records[0].body) / 50)


@given(blocks, blocks, blocks)
def test_keys_say_how_much_two_bodies_share(common, a, b):
    a, b = (b'{"model":"m","' + common + own for own in (a, b))
    shared = keys.prefix_length(keys.shared_marks(keys.sort_key(a), keys.sort_key(b)))
    assert shared == 64 * ordering.shared_blocks(keys.sort_text(a), keys.sort_text(b))


def test_a_task_mixes_long_prompts_with_long_answers_and_keeps_documents_whole():
    reading = [chat(n, f"{n // 4} {'page ' * 2000}{n}", max_tokens=4) for n in range(128)]
    writing = [chat(n, f"story {n}", max_tokens=900) for n in range(128, 256)]
    tasks = rows(cut_tasks(reading + writing, OptimizeSpec(), 32))
    assert sorted(n for task in tasks for n in task) == list(range(256))
    assert all(2 <= sum(n < 128 for n in task[:8]) <= 6 for task in tasks[1:])
    assert sum(len({n // 4 for n in task if n < 128}) for task in tasks) == 32


@pytest.mark.parametrize(
    ("kind", "body", "kept", "max_records"),
    [
        ("chat", {"messages": [], "temperature": 0, "max_tokens": 1}, 0, 16_384),
        ("embedding", {"input": "a"}, 0, 4096),  # 64 MiB of 4,096-wide vectors
        ("chat", {"messages": [], "temperature": 0, "max_tokens": 4096, "n": 8}, 0, 256),
        ("embedding", {"input": "a", "dimensions": 8}, 1 << 20, 16),
    ],
)
def test_a_task_of_identical_records_is_bounded(kind, body, kept, max_records):
    one = Record("", "f", 0, "x" * kept, kind, jsontext.encode({"model": "m"} | body))
    tasks = cut_tasks([replace(one, row=n) for n in range(40_000)], OptimizeSpec(), 300)
    sizes = [sum(map(len, task)) for task in tasks]
    assert sum(sizes) == 40_000 and max_records / 4 < max(sizes) <= max_records
    assert sum(map(len, tasks)) <= 3 * 40_000 / max_records  # they are still merged
