"""An error keeps its type on its way from a replica, or another process, to the caller."""

import pickle

import pytest

from batchgen import errors
from batchgen.errors import BatchgenError, Failure, StorageError
from batchgen.launch.commands import Outcome

TYPES = [t for t in vars(errors).values() if isinstance(t, type) and issubclass(t, BatchgenError)]


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_crosses_to_another_process(kind):
    inside = pickle.loads(pickle.dumps(Failure.of(ExceptionGroup("", [kind("why")])))).error()
    outcome = Outcome.model_validate_json(Outcome.of_error(inside).model_dump_json())
    outside = Failure(outcome.error, outcome.exit_code, outcome.error_type).error()
    assert (type(outside), str(outside), outside.exit_code) == (kind, "why", kind.exit_code)


def test_a_type_of_your_own_becomes_its_nearest_known_one():
    class Own(StorageError):
        pass

    assert type(Failure.of(Own("why")).error()) is StorageError
