import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchgen.prepare import ordering
from batchgen.prepare.tasks import cut_tasks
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
    assert sorted(place.item for place in places) == list(range(len(items)))
    shared = [
        ordering.shared_steps(bodies[a.item], bodies[b.item]) for a, b in itertools.pairwise(places)
    ]
    assert [place.shared for place in places] == [0, *shared]
    assert sum(shared) == sum(
        itertools.starmap(ordering.shared_steps, itertools.pairwise(sorted(bodies)))
    )
    tasks = ordering.cut([0, *shared], [1] * len(items), target)
    assert [n for task in tasks for n in task] == list(range(len(items)))
    assert all(0 < len(task) <= 2 * target for task in tasks)
