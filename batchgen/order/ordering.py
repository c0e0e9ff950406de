"""Orders a window's requests for the prefix cache, and cuts them into tasks.

Requests are compared as the bytes of their bodies, so this needs no tokenizer and works in any
script. Any depth-first walk of their prefix tree suits the cache equally well; the one taken
here visits the branch with the longest work first, so that a job does not end on it.
"""

import bisect
import itertools
import math
import operator
from collections.abc import Sequence

# Prefixes are measured in steps of about one cache block.
STEP_BYTES = 64
MIN_TASK_REQUESTS = 16
MAX_TASK_REQUESTS = 8192
MAX_TASK_BYTES = 16 << 20
# A GPU answers this many short requests in under a second, and a task costs the host some 50 ms.
_FULL_BATCH = 1024
_MIN_TASKS_PER_REPLICA = 8
# With this many each, replicas end within half a per cent of each other. More only cost time.
_MAX_TASKS_PER_REPLICA = 256


# These are plain tuples, since a window makes a few for each of its requests.
Place = tuple[int, int]  # an item, and the steps that it has in common with the one before it
_Branch = tuple[int, list[Place]]  # with the cost of its longest work


def order(bodies: Sequence[bytes], costs: Sequence[int]) -> list[Place]:
    if not bodies:
        return []
    indexes = sorted(range(len(bodies)), key=bodies.__getitem__)
    # The path from the root to the current request: each fork's depth, and its finished branches.
    forks: list[tuple[int, list[_Branch]]] = []
    in_order = [bodies[index] for index in indexes]
    depths = [*map(shared_steps, in_order, in_order[1:]), -1]
    for index, depth in zip(indexes, depths, strict=True):
        branch = (costs[index], [(index, 0)])
        while forks and forks[-1][0] > depth:
            fork_depth, branches = forks.pop()
            branch = _join([*branches, branch], fork_depth)
        if forks and forks[-1][0] == depth:
            forks[-1][1].append(branch)
        else:
            forks.append((depth, [branch]))
    return branch[1]


def _join(branches: list[_Branch], depth: int) -> _Branch:
    branches.sort(key=operator.itemgetter(0), reverse=True)
    joined = branches[0][1]
    for _, places in branches[1:]:
        if depth:
            places[0] = (places[0][0], depth)
        joined += places
    return branches[0]


def shared_steps(a: bytes, b: bytes) -> int:
    low, high = 0, min(len(a), len(b)) // STEP_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        span = slice(low * STEP_BYTES, middle * STEP_BYTES)
        low, high = (middle, high) if a[span] == b[span] else (low, middle - 1)
    return low


def task_size(records: float, replicas: int = 1) -> int:
    """Small jobs spread over replicas, and large ones leave few files."""
    spread = min(MAX_TASK_REQUESTS // 2, int(records) // (_MAX_TASKS_PER_REPLICA * replicas))
    size = max(math.isqrt(int(records)), spread)
    return max(MIN_TASK_REQUESTS, min(MAX_TASK_REQUESTS, size))


def batch_task_size(records: float, replicas: int) -> int:
    """Returns a task size of up to one of vLLM's batches, as far as every replica gets several."""
    return min(_FULL_BATCH, int(records) // (_MIN_TASKS_PER_REPLICA * replicas))


def cut(
    shared: Sequence[int], sizes: Sequence[int], target: int, max_bytes: int = MAX_TASK_BYTES
) -> list[range]:
    """Cuts tasks of half to twice `target` items, each where the least prefix is lost.

    A task is over `max_bytes` only if one item is.
    """
    tasks, start = [], 0
    while start < len(shared):
        totals = list(itertools.accumulate(sizes[start : start + 2 * target]))
        end = start + max(1, bisect.bisect_right(totals, max_bytes))
        if len(shared) - start > target * 3 // 2 or end < len(shared):
            ideal = start + min(target, end - start)
            first = (start + ideal + 1) // 2
            losses = [*shared[first : end + 1], 0][: end + 1 - first]  # nothing is lost at the end
            least = min(losses)
            choices = [at for at, loss in enumerate(losses, first) if loss == least]
            nearest = bisect.bisect_left(choices, ideal)
            end = min(choices[max(0, nearest - 1) : nearest + 1], key=lambda at: abs(at - ideal))
        tasks.append(range(start, end))
        start = end
    return tasks
