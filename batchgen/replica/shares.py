"""Shares an engine's places among the jobs that want them."""

import heapq
import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# Of a team's places, this share is spread over all its jobs, so that a small one is not starved.
_FOR_ALL = 0.25


class Demand(NamedTuple):
    team: Hashable
    deadline: float
    places: int
    in_flight: int = 0


def whole_shares(places: int, demands: Sequence[Demand]) -> list[int]:
    """Rounds each share down. Places that are free beyond that are drawn by lot."""
    if len(demands) < 2:
        return [places] * len(demands)
    exact = [round(share, 6) for share in shares(places, demands)]
    given = [int(share) for share in exact]
    free = places
    tickets = {}
    for at, demand in enumerate(demands):
        free -= max(demand.in_flight, min(demand.places, given[at]))
        if demand.in_flight <= given[at] < demand.places:
            tickets[at] = random.random() * (exact[at] - given[at])
    for at in heapq.nlargest(free, tickets, key=tickets.__getitem__):
        given[at] += 1
    return given


def shares(places: int, demands: Sequence[Demand]) -> list[float]:
    """Teams get equal shares. In a team, the earliest deadline goes first. Nothing is left over."""
    teams: dict[Hashable, list[int]] = defaultdict(list)
    for at in sorted(range(len(demands)), key=lambda at: demands[at].deadline):
        teams[demands[at].team].append(at)
    wanted = [[float(demands[at].places) for at in members] for members in teams.values()]
    given = [0.0] * len(demands)
    of_teams = _evenly(places, list(map(sum, wanted)))
    for members, wants, left in zip(teams.values(), wanted, of_teams, strict=True):
        least = _evenly(left * _FOR_ALL, wants)
        left -= sum(least)
        for at, want, own in zip(members, wants, least, strict=True):
            given[at] = own + (more := min(left, want - own))
            left -= more
    spare = (places - sum(given)) / len(given)
    return [one + spare for one in given]


def _evenly(amount: float, wants: list[float]) -> list[float]:
    """What one does not want goes to the others."""
    given = [0.0] * len(wants)
    for done, at in enumerate(sorted(range(len(wants)), key=wants.__getitem__)):
        given[at] = min(wants[at], amount / (len(wants) - done))
        amount -= given[at]
    return given
