"""Exports all the names that an engine of your own needs."""

from batchgen.engines.base import (
    Engine,
    EngineConfig,
    EngineDied,
    Misconfigured,
    SlowDown,
    TryAgain,
)
from batchgen.records import ErrorCode, InvalidRecord, Request

__all__ = [
    "Engine",
    "EngineConfig",
    "EngineDied",
    "ErrorCode",
    "InvalidRecord",
    "Misconfigured",
    "Request",
    "SlowDown",
    "TryAgain",
]
