"""Starts the service, and keeps it going until it is stopped or loses its state."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import uvicorn
from fastapi import FastAPI

from batchgen.errors import BatchgenError, NoSpaceError, OutputBusyError, StorageError, UsageError
from batchgen.run.claim import require_conditional_writes
from batchgen.run.heartbeat import Heartbeat
from batchgen.service.batch_driver import BatchDriver
from batchgen.service.engines import Engines
from batchgen.service.keys import Keys
from batchgen.service.models import Models
from batchgen.service.reserve import Reserve
from batchgen.service.routes import build_app
from batchgen.service.store import Store
from batchgen.service.webhooks import Webhooks
from batchgen.state.lease import Lease, latest_holder
from batchgen.state.output import Output

_POLL_INTERVAL_S = 0.5
_SAVE_S = 10.0  # how long the runs get to save their answers when the service stops
_KEEP_ALIVE_S = 75

log = logging.getLogger(__name__)


class Service:
    def __init__(self, files: Sequence[str], state: str, overrides: Sequence[str] = ()) -> None:
        """Makes the checks that need nothing to be started."""
        self.keys = Keys()
        self.models = Models(files, state, self.keys.teams, overrides)
        self._webhooks = Webhooks(self.models.by_name)

    def run(
        self,
        listener: socket.socket,
        connect: Callable[[Models], Engines],
        ready: Callable[[], None],
        check: Callable[[], None],
    ) -> None:
        """Calls `ready` once clients can connect, and runs until `check` raises."""
        with self._holding_state() as heartbeat:
            engines = connect(self.models)
            store = Store(self.models.state)
            batch_driver = BatchDriver(store, self.models, engines, self._webhooks)
            app = build_app(self.keys, self.models, store, batch_driver)
            server = _start_server(app, listener)
            stopping = threading.Event()
            housekeeping = threading.Thread(
                target=_keep_tidy, args=(store, engines, self.keys.teams, stopping), daemon=True
            )
            housekeeping.start()
            ready()
            try:
                while True:
                    check()
                    with suppress(NoSpaceError):  # clients must still be able to delete files
                        heartbeat.raise_if_ended()
                    batch_driver.advance()
                    batch_driver.changed.wait(_POLL_INTERVAL_S)
            finally:
                server.should_exit = True
                stopping.set()
                batch_driver.stop(_SAVE_S)

    @contextmanager
    def _holding_state(self) -> Iterator[Heartbeat]:
        state = Output.open(self.models.state)
        _require_own_folder(state)
        try:
            held = _acquire_lease(state)
        except OutputBusyError:
            raise _held_by_another_service(state) from None
        with Heartbeat(state, held, "service") as heartbeat:
            job = next(iter(self.models.jobs.values()))
            require_conditional_writes(job.model_copy(update={"output": self.models.state}), held)
            yield heartbeat


def bind(host: str, port: int) -> socket.socket:
    """Nothing can connect until it listens, which is once the service is ready."""
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = candidates[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port."
        ) from None
    return listener


def _start_server(app: FastAPI, listener: socket.socket) -> uvicorn.Server:
    config = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_keep_alive=_KEEP_ALIVE_S
    )
    server = uvicorn.Server(config)
    listener.listen(config.backlog)
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    return server


def _require_own_folder(state: Output) -> None:
    """Accepts an empty folder, or a service's: one with `_state` that holds no job."""
    names = {name for name in state.storage.children(state.url) if not name.startswith(".")}
    has_other_files = "_state" not in names and bool(names - {"lost+found"})
    if state.read_job() or has_other_files:
        raise UsageError(f"{state.url} holds other files. Give --state a new or empty folder.")


def _acquire_lease(state: Output) -> Lease:
    """Makes room for it if the disk is full."""
    Reserve(state).release_spare()
    try:
        return Lease.acquire(state)
    except NoSpaceError:
        # A lease is written only once the last holder is gone, so these files are nobody's.
        state.clear(state.scratch)
        return Lease.acquire(state)


def _held_by_another_service(state: Output) -> OutputBusyError:
    holder = latest_holder(state)
    process = f" (process {holder.pid} on {holder.host})" if holder else ""
    return OutputBusyError(
        f"Another service holds {state.url}{process}.\nStop it, or choose another --state."
    )


def _keep_tidy(store: Store, engines: Engines, teams: set[str], stopping: threading.Event) -> None:
    """Releases idle engines and removes expired files, until the service stops."""
    with suppress(StorageError):
        for team in teams:  # so that the first page of a list is as quick as any
            store.ended.ids(team)
    while not stopping.wait(_POLL_INTERVAL_S):
        try:
            engines.tidy()
            store.remove_expired_files()
        except BatchgenError as error:
            log.warning("%s", error)
