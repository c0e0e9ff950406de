"""Which calls of `model.run` count as the same."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import pathlib
import random
import re
import sys
import threading

import numpy as np
import pyarrow as pa
import pydantic
import pytest

from batchgen.programs.run_keys import GlobalNames, run_key

FIRST, SECOND = object(), object()


@dataclasses.dataclass
class Quiet:
    value: object = dataclasses.field(repr=False)

    def get(self):
        return self.value


class Checked(pydantic.BaseModel):
    value: int


SHARED = Quiet(threading.Event())


def key(function, *args):
    return run_key(function, args, GlobalNames([sys.modules[__name__]]))


def long_array(n):
    array = np.zeros(5000)
    array[2500] = n
    return array


def cycle(n):
    items = [n]
    items.append(items)
    return items


def of_local_class(n):
    @dataclasses.dataclass
    class Local:
        names: list = dataclasses.field(default_factory=list)

        @property
        def value(self):
            return n

    return Local()


@pytest.mark.parametrize(
    "make",
    [
        Quiet,
        long_array,
        cycle,
        of_local_class,
        lambda n: Checked(value=n),
        lambda n: pa.table({"a": long_array(n)}),
        lambda n: {Quiet(n).get, "a"},
        lambda n: f"<object at 0x{n}>",
        lambda n: 10**5000 + n,
        lambda n: "\ud83d" * n,
        lambda n: [1, 1.0][n - 1],
        lambda n: [1, True][n - 1],
        lambda n: [FIRST, SECOND][n - 1],
        lambda n: [[["a"], "b"], [["a", "b"]]][n - 1],
        lambda n: dict.fromkeys(["ab", "ba"][n - 1]),
        lambda n: collections.defaultdict(list, a=n),
        lambda n: collections.deque([n]),
        lambda n: collections.namedtuple("Pair", "a b")(n, n),
        lambda n: enum.Enum("Colour", "red blue")(n),
        lambda n: datetime.date(2026, 1, n),
        lambda n: decimal.Decimal(n),
        lambda n: pathlib.Path(str(n)),
        lambda n: re.compile("a" * 300 + str(n)),
    ],
)
def test_arguments_count_by_their_content(make):
    assert key(len, make(1)) == key(len, make(1)) != key(len, make(2))


def test_the_order_in_which_a_set_was_filled_does_not_count():
    assert list({0, 8}) != list({8, 0})
    assert key(len, {0, 8}) == key(len, {8, 0})


def holding_locks(n):
    locks = threading.Lock(), asyncio.Semaphore()
    return lambda: (locks, n)


@pytest.mark.parametrize(
    "make",
    [
        holding_locks,
        lambda n: lambda: n,
        lambda n: lambda *, value=Quiet(n): value,  # noqa: B008
        lambda n: [lambda: "a", lambda: "b"][n - 1],
        lambda n: [min, max][n - 1],
        lambda n: [np.sin, np.cos][n - 1],
        lambda n: [str.upper, str.lower][n - 1],
        lambda n: Quiet(n).get,
        lambda n: {"a": n}.get,
        lambda n: functools.partial(len, Quiet(n)),
        lambda n: functools.cache(lambda: n),
    ],
)
def test_functions_count_by_their_code_and_what_they_hold(make):
    assert key(make(1)) == key(make(1)) != key(make(2))


def test_a_method_of_a_global_counts_by_its_name():
    methods = random.random, random.choice, SHARED.get
    before = [key(method) for method in methods]
    random.random()
    SHARED.value.set()
    assert [key(method) for method in methods] == before


@pytest.mark.parametrize(
    "value", [threading.Lock(), Quiet(threading.Lock()), (n for n in "a"), object(), sys.__stdin__]
)
def test_what_has_no_content_is_refused(value):
    with pytest.raises(TypeError, match="argument 2 is or holds"):
        key(len, "fine", value)
