"""Spreads calls of a generator over Ray Data's tasks."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

from batchgen.errors import Failure
from batchgen.pool.context import Context
from batchgen.pool.execution import configure_ray_data, dataset_of


def flat_map(
    context: Context, function: Callable[..., Iterator[Any]], calls: list[Any]
) -> Iterator[Any]:
    """Calls the function with the job and each tuple of arguments, and yields what it yields."""
    if not calls:
        return
    configure_ray_data(is_private=context.is_private)
    dataset = dataset_of([pickle.dumps(arguments) for arguments in calls])
    results = dataset.map_batches(
        _call, fn_args=(context, function), batch_size=1, batch_format="pyarrow"
    )
    for row in results.iter_rows():
        value = pickle.loads(row["item"])
        if isinstance(value, Failure):
            raise value.error()
        yield value


def _call(
    batch: Any, context: Context, function: Callable[..., Iterator[Any]]
) -> Iterator[dict[str, Any]]:
    job = context.enter()
    try:
        arguments = pickle.loads(batch["item"][0].as_py())
        for value in function(job, *arguments):
            yield {"item": [pickle.dumps(value)]}
    except Exception as error:
        yield {"item": [pickle.dumps(Failure.of(error))]}
