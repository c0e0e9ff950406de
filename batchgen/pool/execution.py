"""Sets Ray Data up, and runs a dataset on a thread from which it can be stopped."""

import threading
from typing import Any

import ray
from ray.data._internal.execution.execution_callback import ExecutionCallback

from batchgen.pool.private_ray_patches import without_data_services

_STOP_POLL_S = 0.5

_this_thread = threading.local()  # on an Execution's thread, it has that one's `executors`


def configure_ray_data(*, is_private: bool = False) -> None:
    if is_private:
        without_data_services()
    settings = ray.data.DataContext.get_current()
    settings.enable_progress_bars = False
    settings.print_on_execution_start = False
    # A block holds one row, so that each is handed on as soon as it exists.
    settings.target_max_block_size = 1
    settings.target_min_block_size = 1
    settings._max_num_blocks_in_streaming_gen_buffer = 64
    # A replica's call lasts the whole run, so it is no hang; the scheduler watches the replicas.
    settings.execution_no_progress_timeout_s = -1
    settings.max_consecutive_actor_init_deaths = 5
    settings.custom_execution_callback_classes = [_NoteExecutor]


def dataset_of(values: list[Any]) -> Any:
    """Returns a dataset with one block for each value, which is in the column `item`."""
    return ray.data.from_items(values, override_num_blocks=len(values))


class _NoteExecutor(ExecutionCallback):  # type: ignore[misc]
    """Ray Data has no public way to end an execution, and shows its executor only to callbacks."""

    def before_execution_starts(self, executor: Any) -> None:
        getattr(_this_thread, "executors", []).append(executor)


class Execution:
    def __init__(self, dataset: Any) -> None:
        self.error: BaseException | None = None
        self._executors: list[Any] = []
        self._thread = threading.Thread(target=self._run, args=(dataset,), daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def stop(self, after_s: float = 0) -> None:
        """Waits up to `after_s` for the end, and then kills its tasks and actors, frozen or not."""
        self._thread.join(after_s)
        while self.is_running:  # the executor may not have started yet
            for executor in self._executors:
                executor.shutdown(force=True)
            self._thread.join(_STOP_POLL_S)

    def _run(self, dataset: Any) -> None:
        _this_thread.executors = self._executors
        try:
            for _ in dataset.iter_internal_ref_bundles():
                pass
        except BaseException as error:
            self.error = error
