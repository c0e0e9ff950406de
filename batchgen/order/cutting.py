"""Decides which of a window's records go into which task, and in what order."""

import bisect
import heapq
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from batchgen.order import ordering
from batchgen.order.duplicates import Duplicates, ExpectedAnswer, find_duplicates
from batchgen.order.keys import sort_text
from batchgen.records import Record
from batchgen.spec.job import OptimizeSpec

MAX_TASK_RECORDS = 2 * ordering.MAX_TASK_REQUESTS
MAX_TASK_BYTES = 16 << 20
# Each record counts for at least this much, so the limit in bytes also limits the records.
_MIN_RECORD_BYTES = MAX_TASK_BYTES // MAX_TASK_RECORDS
# A task's answers may take this many times MAX_TASK_BYTES.
_ROOM_FOR_ANSWERS = 4
# Tasks are mixed if the answers' share of the work differs by this much within a window.
_WORTH_MIXING = 0.3


class _Lineup(NamedTuple):
    """Holds a window's requests in sending order. Each list has an item for each request."""

    requests: list[Duplicates]
    shared: list[int]  # the blocks that it shares with the request before
    sizes: list[int]  # what it counts for against MAX_TASK_BYTES
    answer_costs: list[int]


def cut_tasks(records: list[Record], optimize: OptimizeSpec, size: int) -> list[list[Duplicates]]:
    """Returns tasks of about `size` requests, bounded in records, bytes and answers' bytes."""
    lineup = _line_up(records, optimize)
    mixed = _mixed_tasks(lineup, size) if optimize.order else None
    if mixed:
        return [[lineup.requests[index] for index in task] for task in mixed]
    spans = cut(lineup.shared, lineup.sizes, size)
    return [lineup.requests[span.start : span.stop] for span in spans]


def order_requests(
    requests: list[Duplicates], answers: list[ExpectedAnswer]
) -> list[ordering.Place]:
    bodies = [duplicates[0].body for duplicates in requests]
    costs = [answer.cost + len(body) for answer, body in zip(answers, bodies, strict=True)]
    return ordering.order(list(map(sort_text, bodies)), costs)


def _line_up(records: list[Record], optimize: OptimizeSpec) -> _Lineup:
    requests, answers = find_duplicates(records, optimize.deduplicate)
    if optimize.order:
        places = order_requests(requests, answers)
        shared = [blocks for _, blocks in places]
        requests = [requests[index] for index, _ in places]
        answers = [answers[index] for index, _ in places]
    else:
        shared = [0] * len(requests)
    min_size_of = {
        answer: max(_MIN_RECORD_BYTES, answer.size // _ROOM_FOR_ANSWERS) for answer in set(answers)
    }
    min_sizes = [min_size_of[answer] for answer in answers]
    lineup = _Lineup(requests, shared, min_sizes, [answer.cost for answer in answers])
    # Most jobs have no duplicates and only small records, so the minimum sizes are the true ones.
    has_duplicates = len(requests) < len(records)
    if not has_duplicates and _are_all_small(records):
        return lineup
    return _with_true_sizes(lineup)


def _are_all_small(records: list[Record]) -> bool:
    """Takes four bytes for each character, the most that the slower `Record.size` would."""
    return all(len(record.body) + 4 * len(record.input) <= _MIN_RECORD_BYTES for record in records)


def _with_true_sizes(lineup: _Lineup) -> _Lineup:
    """Raises each request's size to what its records take.

    Each duplicate becomes a row that holds the whole answer. So a request with too many duplicates
    for half a task is split, and is sent once for each batch of them.
    """
    sized = _Lineup([], [], [], [])
    for duplicates, blocks, min_size, cost in zip(*lineup, strict=True):
        record_size = max(min_size, *(record.size for record in duplicates))
        max_duplicates = max(1, MAX_TASK_BYTES // 2 // record_size)
        for start in range(0, len(duplicates), max_duplicates):
            batch = duplicates[start : start + max_duplicates]
            sized.requests.append(batch)
            sized.shared.append(blocks)
            sized.sizes.append(record_size * len(batch))
            sized.answer_costs.append(cost)
    return sized


def cut(
    shared: Sequence[int], sizes: Sequence[int], target: int, max_bytes: int = MAX_TASK_BYTES
) -> list[range]:
    """Cuts tasks of half to twice `target` requests, each where the least prefix is lost.

    A task is over `max_bytes` only if one request is.
    """
    tasks = []
    start = 0
    while start < len(shared):
        totals = list(itertools.accumulate(sizes[start : start + 2 * target]))
        fitting = max(1, bisect.bisect_right(totals, max_bytes))
        left = len(shared) - start
        if left <= fitting and left <= target * 3 // 2:  # the rest makes one task
            end = len(shared)
        else:
            ideal = min(target, fitting)
            shortest = (ideal + 1) // 2
            end = _best_end(shared, start + shortest, start + ideal, start + fitting)
        tasks.append(range(start, end))
        start = end
    return tasks


def _best_end(shared: Sequence[int], earliest: int, ideal: int, latest: int) -> int:
    """Returns the end that parts the shortest shared prefix. Of several, the nearest to `ideal`."""
    losses = list(shared[earliest : latest + 1])
    if latest == len(shared):
        losses.append(0)  # nothing is lost by a cut after the last request
    min_loss = min(losses)
    ends = [end for end, loss in enumerate(losses, earliest) if loss == min_loss]
    # Thousands may tie, so only the two on either side of the ideal are compared.
    above = bisect.bisect_left(ends, ideal)
    nearest = ends[max(0, above - 1) : above + 1]
    return min(nearest, key=lambda end: abs(end - ideal))


def _mixed_tasks(lineup: _Lineup, size: int) -> list[Sequence[int]] | None:
    """Makes each task of two halves: one with long answers, and one with long prompts.

    The engine's steps that only extend answers leave a GPU half idle. With mixed tasks it computes
    prompts in those steps. Returns indexes into the lineup, or None if the work is all alike.
    """
    lengths = [len(duplicates[0].body) for duplicates in lineup.requests]
    if not lengths:
        return None
    if min(lineup.answer_costs) * _WORTH_MIXING >= max(lengths):  # answers dominate everywhere
        return None
    shared_by_all = min(lineup.shared[1:], default=0)

    def answers_share(indexes: Sequence[int]) -> float:
        """Returns the share of these requests' work that goes to their answers."""
        answer_cost = sum(lineup.answer_costs[index] for index in indexes)
        prompt_bytes = sum(lengths[index] for index in indexes)
        cached_blocks = sum(max(shared_by_all, lineup.shared[index]) for index in indexes)
        prompt_cost = max(1, prompt_bytes - cached_blocks * ordering.CACHE_BLOCK_BYTES)
        return answer_cost / (answer_cost + prompt_cost)

    halves = cut(lineup.shared, lineup.sizes, (size + 1) // 2, MAX_TASK_BYTES // 2)
    halves.sort(key=answers_share, reverse=True)
    if answers_share(halves[0]) - answers_share(halves[-1]) < _WORTH_MIXING:
        return None
    middle = len(halves) // 2
    tasks = [_interleave(halves[n], halves[-1 - n]) for n in range(middle)]
    if len(halves) % 2:
        tasks.append(halves[middle])
    return sorted(tasks, key=answers_share, reverse=True)  # so that a job ends on short answers


def _interleave(first: range, second: range) -> Sequence[int]:
    """Spreads each half evenly over the whole task, and keeps its order."""
    merged = heapq.merge(_with_progress(first), _with_progress(second), key=operator.itemgetter(0))
    return [index for _, index in merged]


def _with_progress(half: range) -> list[tuple[float, int]]:
    """Pairs each index with the share of the half that comes before it."""
    return [(n / len(half), index) for n, index in enumerate(half)]
