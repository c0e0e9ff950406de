"""Finds the class for `engine.type`, and imports it only where it runs."""

import importlib.util
import pkgutil
from pathlib import Path

from batchgen.engines.base import Engine, EngineConfig
from batchgen.errors import UsageError, describe


def build_engine(config: EngineConfig) -> Engine:
    name = config.engine.type
    traits = config.engine.traits
    if traits.before_import:
        pkgutil.resolve_name(traits.before_import)(config)
    try:
        kind = pkgutil.resolve_name(traits.engine_class)
    except (ImportError, AttributeError) as error:
        raise _not_found(name, describe(error)) from None
    if not (isinstance(kind, type) and issubclass(kind, Engine)):
        raise UsageError(f"The engine {name} must be a subclass of batchgen.engines.Engine.")
    return kind(config)


def find_module(name: str) -> Path:
    """Finds the top-level package or module of a user's engine, without importing it."""
    top = name.partition(":")[0].partition(".")[0]
    if not (spec := importlib.util.find_spec(top) if top else None):
        raise _not_found(name, f"there is no module `{top}`")
    return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))


def _not_found(name: str, cause: str) -> UsageError:
    return UsageError(
        f"Cannot load the engine {name}: {cause}.\n"
        "Install it on every node, or put its module beside the job file."
    )
