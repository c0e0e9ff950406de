"""Decides which of a window's records go into which task, and in what order."""

import heapq
from typing import NamedTuple

from batchgen.prepare import ordering
from batchgen.prepare.duplicates import Answer, Duplicates, find_duplicates
from batchgen.prepare.keys import sort_text
from batchgen.records import Record
from batchgen.spec.job import OptimizeSpec

MAX_TASK_RECORDS = 2 * ordering.MAX_TASK_REQUESTS
# A task's answers may take this many times the bytes that its records may.
_ROOM_FOR_ANSWERS = 4
# Work is mixed where the answers' share of it differs by this much within a window.
_WORTH_MIXING = 0.3


class _Request(NamedTuple):
    records: Duplicates
    shared: int  # steps in common with the request before it
    load: int  # counts against a task's limit in bytes
    answer_cost: int


def cut_tasks(records: list[Record], optimize: OptimizeSpec, size: int) -> list[list[Duplicates]]:
    """Returns tasks of about `size` requests, bounded in records, bytes and answers' bytes."""
    requests = _in_sending_order(records, optimize)
    tasks = _mixed(requests, size) if optimize.order else None
    tasks = tasks or _cut(requests, size, ordering.MAX_TASK_BYTES)
    return [[request.records for request in task] for task in tasks]


def order_requests(requests: list[Duplicates], answers: list[Answer]) -> list[ordering.Place]:
    bodies = [duplicates[0].body for duplicates in requests]
    costs = [answer.cost + len(body) for answer, body in zip(answers, bodies, strict=True)]
    return ordering.order(list(map(sort_text, bodies)), costs)


def _in_sending_order(records: list[Record], optimize: OptimizeSpec) -> list[_Request]:
    requests, answers = find_duplicates(records, optimize.deduplicate)
    places = (
        order_requests(requests, answers)
        if optimize.order
        else [ordering.Place(item, 0) for item in range(len(requests))]
    )
    least = ordering.MAX_TASK_BYTES // MAX_TASK_RECORDS
    found = []
    for item, shared in places:
        duplicates, answer = requests[item], answers[item]
        each = max(least, answer.size // _ROOM_FOR_ANSWERS)
        if len(duplicates) == 1:
            found.append(_Request(duplicates, shared, max(each, duplicates[0].size), answer.cost))
            continue
        # Each copy is a row that holds the whole answer, so very many are sent more than once.
        each = max(each, max(record.size for record in duplicates))
        most = max(1, ordering.MAX_TASK_BYTES // 2 // each)
        for start in range(0, len(duplicates), most):
            some = duplicates[start : start + most]
            found.append(_Request(some, shared, each * len(some), answer.cost))
    return found


def _cut(requests: list[_Request], size: int, most_bytes: int) -> list[list[_Request]]:
    shared, loads = [r.shared for r in requests], [r.load for r in requests]
    return [requests[at.start : at.stop] for at in ordering.cut(shared, loads, size, most_bytes)]


def _mixed(requests: list[_Request], size: int) -> list[list[_Request]] | None:
    """Makes each task of two halves from opposite ends: long answers, and long prompts.

    A device then computes prompts in the steps that extend answers, which leave it half idle.
    Returns None if the work is all of one kind.
    """
    longest_prompt = max((len(request.records[0].body) for request in requests), default=0)
    if all(request.answer_cost * _WORTH_MIXING >= longest_prompt for request in requests):
        return None
    everywhere = min((request.shared for request in requests[1:]), default=0)

    def answers_share(half: list[_Request]) -> float:
        answers = sum(request.answer_cost for request in half)
        prompts = sum(len(request.records[0].body) for request in half)
        cached = sum(max(everywhere, request.shared) for request in half) * ordering.STEP_BYTES
        return answers / (answers + max(1, prompts - cached))

    halves = _cut(requests, (size + 1) // 2, ordering.MAX_TASK_BYTES // 2)
    halves.sort(key=answers_share, reverse=True)
    if answers_share(halves[0]) - answers_share(halves[-1]) < _WORTH_MIXING:
        return None
    pairs, odd = divmod(len(halves), 2)
    tasks = [_interleaved(halves[n], halves[-1 - n]) for n in range(pairs)]
    tasks += halves[pairs : pairs + odd]
    return sorted(tasks, key=answers_share, reverse=True)  # so that a job ends on short answers


def _interleaved(*halves: list[_Request]) -> list[_Request]:
    spread = ([(n / len(half), request) for n, request in enumerate(half)] for half in halves)
    return [request for _, request in heapq.merge(*spread, key=lambda pair: pair[0])]
