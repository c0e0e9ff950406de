"""Shares an engine's places among the jobs that want them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# Of a team's places, this share is spread over all its jobs, so that a small one is not starved.
_FOR_ALL = 0.25


class Wish(NamedTuple):
    team: Hashable
    deadline: float
    places: int


def shares(places: int, wishes: Sequence[Wish]) -> list[float]:
    """Teams get equal shares. In a team, the earliest deadline goes first. Nothing is left over."""
    teams: dict[Hashable, list[int]] = defaultdict(list)
    for at in sorted(range(len(wishes)), key=lambda at: wishes[at].deadline):
        teams[wishes[at].team].append(at)
    wanted = [[float(wishes[at].places) for at in members] for members in teams.values()]
    given = [0.0] * len(wishes)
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
