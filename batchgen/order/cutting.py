"""Decides which of a window's records go into which task, and in what order."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from batchgen.order import ordering
from batchgen.order.duplicates import Answer, Duplicates, find_duplicates
from batchgen.order.keys import sort_text
from batchgen.records import Record
from batchgen.spec.job import OptimizeSpec

MAX_TASK_RECORDS = 2 * ordering.MAX_TASK_REQUESTS
# A task's answers may take this many times the bytes that its records may.
_ROOM_FOR_ANSWERS = 4
# Work is mixed where the answers' share of it differs by this much within a window.
_WORTH_MIXING = 0.3


class _Line(NamedTuple):
    """Holds a window's requests in sending order, as columns."""

    records: list[Duplicates]
    shared: list[int]  # steps in common with the request before
    loads: list[int]  # these count against a task's limit in bytes
    answer_costs: list[int]


def cut_tasks(records: list[Record], optimize: OptimizeSpec, size: int) -> list[list[Duplicates]]:
    """Returns tasks of about `size` requests, bounded in records, bytes and answers' bytes."""
    line = _in_sending_order(records, optimize)
    if optimize.order and (tasks := _mixed(line, size)):
        return [[line.records[at] for at in task] for task in tasks]
    spans = ordering.cut(line.shared, line.loads, size, ordering.MAX_TASK_BYTES)
    return [line.records[span.start : span.stop] for span in spans]


def order_requests(requests: list[Duplicates], answers: list[Answer]) -> list[ordering.Place]:
    bodies = [duplicates[0].body for duplicates in requests]
    costs = [answer.cost + len(body) for answer, body in zip(answers, bodies, strict=True)]
    return ordering.order(list(map(sort_text, bodies)), costs)


def _in_sending_order(records: list[Record], optimize: OptimizeSpec) -> _Line:
    requests, answers = find_duplicates(records, optimize.deduplicate)
    least = ordering.MAX_TASK_BYTES // MAX_TASK_RECORDS
    floors = {answer: max(least, answer.size // _ROOM_FOR_ANSWERS) for answer in set(answers)}
    if optimize.order:
        places = order_requests(requests, answers)
        shared = [steps for _, steps in places]
        requests = [requests[item] for item, _ in places]
        answers = [answers[item] for item, _ in places]
    else:
        shared = [0] * len(requests)
    costs = [answer.cost for answer in answers]
    each = list(map(floors.__getitem__, answers))
    # In most jobs no request has a copy, and none is large enough to weigh more than its floor.
    if len(requests) == len(records) and all(
        len(record.body) + 4 * len(record.input) <= least for record in records
    ):
        return _Line(requests, shared, each, costs)
    line = _Line([], [], [], [])
    for duplicates, steps, floor, cost in zip(requests, shared, each, costs, strict=True):
        # Each copy is a row that holds the whole answer, so very many are sent more than once.
        load = max(floor, *(record.size for record in duplicates))
        most = max(1, ordering.MAX_TASK_BYTES // 2 // load)
        for start in range(0, len(duplicates), most):
            line.records.append(some := duplicates[start : start + most])
            line.shared.append(steps)
            line.loads.append(load * len(some))
            line.answer_costs.append(cost)
    return line


def _mixed(line: _Line, size: int) -> list[Sequence[int]] | None:
    """Makes each task of two halves from opposite ends: long answers, and long prompts.

    A device then computes prompts in the steps that extend answers, which leave it half idle.
    Returns places in the line, or None if the work is all of one kind.
    """
    lengths = [len(duplicates[0].body) for duplicates in line.records]
    if not lengths or min(line.answer_costs) * _WORTH_MIXING >= max(lengths):
        return None
    everywhere = min(line.shared[1:], default=0)

    def answers_share(half: Sequence[int]) -> float:
        answers = sum(line.answer_costs[at] for at in half)
        prompts = sum(lengths[at] for at in half)
        cached = sum(max(everywhere, line.shared[at]) for at in half) * ordering.STEP_BYTES
        return answers / (answers + max(1, prompts - cached))

    halves = ordering.cut(line.shared, line.loads, (size + 1) // 2, ordering.MAX_TASK_BYTES // 2)
    halves.sort(key=answers_share, reverse=True)
    if answers_share(halves[0]) - answers_share(halves[-1]) < _WORTH_MIXING:
        return None
    pairs, odd = divmod(len(halves), 2)
    tasks = [_interleaved(halves[n], halves[-1 - n]) for n in range(pairs)]
    tasks += halves[pairs : pairs + odd]
    return sorted(tasks, key=answers_share, reverse=True)  # so that a job ends on short answers


def _interleaved(*halves: range) -> Sequence[int]:
    spread = ([(n / len(half), at) for n, at in enumerate(half)] for half in halves)
    return [at for _, at in heapq.merge(*spread, key=lambda pair: pair[0])]
