import pytest

from batchgen.replica.shares import Demand, shares
from batchgen.service import queueing
from batchgen.service.queueing import Entry, ModelRotation, to_start


@pytest.mark.parametrize(
    ("demands", "given"),
    [
        ([("a", 1, 999), ("b", 2, 999), ("b", 3, 999)], [32, 28, 4]),
        ([("a", 2, 999), ("a", 1, 999)], [8, 56]),
        ([("a", 1, 4), ("b", 2, 999)], [4, 60]),
        ([("a", 1, 4), ("b", 2, 0)], [34, 30]),  # either may have more in a moment
    ],
)
def test_shares(demands, given):
    assert shares(64, [Demand(*demand) for demand in demands]) == given


def test_the_earliest_start_first_and_large_ones_leave_places_for_small_ones():
    large = [Entry(f"{n:02}", "a", "m", 5000) for n in range(30)]
    small, other = Entry("98", "a", "m", 5), Entry("99", "b", "m", 5000)
    assert to_start([other, small, *large[::-1]], []) == [*large[:4], small, other]
    assert to_start([small], [small] * queueing.MAX_RUNNING) == []


def test_a_model_waits_for_the_end_of_a_time_slice_or_of_the_work():
    rotation = ModelRotation(lambda names: len(set(names) - {"cpu"}) < 2)
    slice_s = queueing.TIME_SLICE_S
    assert rotation.active_models(["a", "b", "c", "cpu"], 0) == {"a", "cpu"}
    assert rotation.active_models(["a", "b", "c", "cpu"], slice_s - 1) == {"a", "cpu"}
    assert rotation.active_models(["a", "b", "c", "cpu"], slice_s) == {"b", "cpu"}
    assert rotation.active_models(["a", "c"], slice_s + 1) == {"c"}
    assert rotation.active_models(["a", "c"], 3 * slice_s) == {"a"}
