"""Runs `batchgen serve` in this process, which becomes the Ray driver."""

import importlib.util
import logging
import os
from typing import NoReturn, TextIO

from batchgen import signals
from batchgen.cli.text import plain
from batchgen.errors import Failure, UsageError, missing_extra
from batchgen.launch import logs
from batchgen.launch.session import Session
from batchgen.secrets import redact


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(redact(super().format(record)))


def serve(
    files: tuple[str, ...],
    state: str,
    host: str,
    port: int,
    address: str | None,
    overrides: tuple[str, ...],
) -> NoReturn:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise missing_extra("batchgen serve", "serve")
    if address and "://" in address:
        raise UsageError("serve takes --address HOST:6379 or auto. Run it on one of Ray's nodes.")
    from batchgen.service.engines import RayEngines
    from batchgen.service.models import Models
    from batchgen.service.serving import Service, bind

    service = Service(files, state, overrides)
    listener = bind(host, port)
    signals.install()
    out, err, log = logs.divert("serve")
    _log_to(err)
    session = Session(address, "serve", needs_nodes=False)
    exit_code = 0

    def connect(models: Models) -> RayEngines:
        engines = RayEngines(session, models)
        for warning in engines.warnings:
            print(f"Warning: {plain(warning)}", file=err)
        return engines

    def ready() -> None:
        is_ipv6 = ":" in host
        url_host = f"[{host}]" if is_ipv6 else host
        if service.keys.generated_key:
            print(f"API key, until the service stops: {service.keys.generated_key}", file=out)
        print(f"Serving at http://{url_host}:{listener.getsockname()[1]}/v1", file=out)
        print(f"Log: {log}", file=err)

    try:
        service.run(listener, connect, ready, signals.check)
    except (Exception, KeyboardInterrupt) as error:
        if not signals.received:
            failure = Failure.of(error)
            exit_code = failure.exit_code
            print(f"Error: {plain(failure.message)}", file=err)
    finally:
        signals.ignore()
        try:
            session.close()
        finally:
            os._exit(exit_code)  # Ray's threads would hold up a normal exit for seconds


def _log_to(stream: TextIO) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_PlainFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("batchgen.service")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
