"""Shares an engine's capacity, which is a number of requests in flight, among the jobs on it."""

import heapq
import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# This much of a team's share is spread over all its jobs, so that a small one is not starved.
_SPREAD_OVER_ALL = 0.25
_DECIMALS = 6  # so that a share of 2.9999999 is not rounded down to 2


class Demand(NamedTuple):
    team: Hashable
    deadline: float
    wanted: int  # how many requests the job would like to have in flight
    in_flight: int = 0


def whole_shares(capacity: int, demands: Sequence[Demand]) -> list[int]:
    """Rounds each job's share down. Capacity that is still free after that is drawn by lot."""
    if len(demands) < 2:
        return [capacity] * len(demands)
    exact = [round(share, _DECIMALS) for share in shares(capacity, demands)]
    whole = [int(share) for share in exact]
    free = capacity
    tickets = {}
    for job, demand in enumerate(demands):
        free -= max(demand.in_flight, min(demand.wanted, whole[job]))
        could_use_one_more = demand.in_flight <= whole[job] < demand.wanted
        if could_use_one_more:
            tickets[job] = random.random() * (exact[job] - whole[job])
    for job in heapq.nlargest(free, tickets, key=lambda job: tickets[job]):
        whole[job] += 1
    return whole


def shares(capacity: int, demands: Sequence[Demand]) -> list[float]:
    """Teams get equal shares. What nobody wants is spread over all jobs, so none is left over."""
    by_deadline = sorted(range(len(demands)), key=lambda job: demands[job].deadline)
    jobs_by_team: dict[Hashable, list[int]] = defaultdict(list)
    for job in by_deadline:
        jobs_by_team[demands[job].team].append(job)
    teams = list(jobs_by_team.values())

    wanted = [float(demand.wanted) for demand in demands]
    team_wants = [sum(wanted[job] for job in jobs) for jobs in teams]
    team_shares = _evenly(capacity, team_wants)

    given = [0.0] * len(demands)
    for jobs, team_share in zip(teams, team_shares, strict=True):
        job_shares = _within_team(team_share, [wanted[job] for job in jobs])
        for job, share in zip(jobs, job_shares, strict=True):
            given[job] = share
    spare = (capacity - sum(given)) / len(given)
    return [share + spare for share in given]


def _within_team(amount: float, wants: list[float]) -> list[float]:
    """Every job gets a little, and the rest goes to the earliest deadlines, which come first."""
    minimums = _evenly(amount * _SPREAD_OVER_ALL, wants)
    left = amount - sum(minimums)
    given = []
    for want, minimum in zip(wants, minimums, strict=True):
        extra = min(left, want - minimum)
        given.append(minimum + extra)
        left -= extra
    return given


def _evenly(amount: float, wants: list[float]) -> list[float]:
    """Gives equal parts, except that what one does not want goes to the others."""
    given = [0.0] * len(wants)
    smallest_first = sorted(range(len(wants)), key=lambda index: wants[index])
    unserved = len(wants)
    for index in smallest_first:
        given[index] = min(wants[index], amount / unserved)
        amount -= given[index]
        unserved -= 1
    return given
