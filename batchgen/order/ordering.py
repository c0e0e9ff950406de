"""Orders a window's requests for the prefix cache, and says how many a task should hold.

Requests are compared as the bytes of their bodies, so this needs no tokenizer and works in any
script. Any depth-first walk of their prefix tree suits the cache equally well; the one taken
here visits the branch with the longest work first, so that a job does not end on it.
"""

import math
import operator
from collections.abc import Sequence

# Shared prefixes are measured in blocks of this size, about one block of the engine's cache.
CACHE_BLOCK_BYTES = 64
MIN_TASK_REQUESTS = 16
MAX_TASK_REQUESTS = 8192
# A GPU answers this many short requests in under a second, and a task costs the host some 50 ms.
_FULL_BATCH = 1024
_MIN_TASKS_PER_REPLICA = 8
# With this many each, replicas end within half a per cent of each other. More only cost time.
_MAX_TASKS_PER_REPLICA = 256


# These are plain tuples for speed, since a window makes a few for each of its requests.
Place = tuple[int, int]  # a body's index, and the blocks that it shares with the body before it
_Branch = tuple[int, list[Place]]  # the cost of its longest work, and its bodies in order
_Fork = tuple[int, list[_Branch]]  # its depth in blocks, and its finished branches
_by_cost = operator.itemgetter(0)


def order(bodies: Sequence[bytes], costs: Sequence[int]) -> list[Place]:
    """Returns a place for each body, in sending order."""
    if not bodies:
        return []
    indexes = sorted(range(len(bodies)), key=bodies.__getitem__)
    in_order = [bodies[index] for index in indexes]
    # How much each body shares with the next. The last one's -1 closes every fork.
    depths = list(map(shared_blocks, in_order, in_order[1:]))
    depths.append(-1)

    forks: list[_Fork] = []  # on the path from the root to the current body
    for index, depth in zip(indexes, depths, strict=True):
        branch = (costs[index], [(index, 0)])
        while forks and forks[-1][0] > depth:  # no later body is under this fork
            fork_depth, branches = forks.pop()
            branch = _join([*branches, branch], fork_depth)
        if forks and forks[-1][0] == depth:
            _, siblings = forks[-1]
            siblings.append(branch)
        else:
            forks.append((depth, [branch]))
    _, places = branch
    return places


def _join(branches: list[_Branch], depth: int) -> _Branch:
    """Joins the branches of a fork into one, with the longest work first."""
    branches.sort(key=_by_cost, reverse=True)
    longest = branches[0]
    _, joined = longest
    for _, places in branches[1:]:
        if depth:  # the branch's first body shares the fork's prefix with the one before it
            index, _ = places[0]
            places[0] = (index, depth)
        joined += places
    return longest


def shared_blocks(a: bytes, b: bytes) -> int:
    """Returns how many whole blocks the two begin with alike, by a binary search."""
    low = 0
    high = min(len(a), len(b)) // CACHE_BLOCK_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        span = slice(low * CACHE_BLOCK_BYTES, middle * CACHE_BLOCK_BYTES)
        if a[span] == b[span]:
            low = middle
        else:
            high = middle - 1
    return low


def task_size(records: float, replicas: int = 1) -> int:
    """Returns the requests per task. Small jobs spread over replicas; large ones make few files."""
    balanced = int(records) // (_MAX_TASKS_PER_REPLICA * replicas)
    balanced = min(balanced, MAX_TASK_REQUESTS // 2)
    size = max(math.isqrt(int(records)), balanced)
    return max(MIN_TASK_REQUESTS, min(MAX_TASK_REQUESTS, size))


def batch_task_size(records: float, replicas: int) -> int:
    """Returns the size of a full vLLM batch, or less so that each replica gets several tasks."""
    return min(_FULL_BATCH, int(records) // (_MIN_TASKS_PER_REPLICA * replicas))
