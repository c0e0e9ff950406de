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
        engine_class = pkgutil.resolve_name(traits.engine_class)
    except (ImportError, AttributeError) as error:
        raise _not_found(name, describe(error)) from None
    if not (isinstance(engine_class, type) and issubclass(engine_class, Engine)):
        raise UsageError(f"The engine {name} must be a subclass of batchgen.engines.Engine.")
    return engine_class(config)


def find_module(name: str) -> Path:
    """Finds the top-level package or module of a user's engine, without importing it."""
    module = name.partition(":")[0]
    top_level = module.partition(".")[0]
    spec = importlib.util.find_spec(top_level) if top_level else None
    if not spec:
        raise _not_found(name, f"there is no module `{top_level}`")
    package_folders = list(spec.submodule_search_locations or ())
    if package_folders:
        return Path(package_folders[0])
    return Path(spec.origin or "")


def _not_found(name: str, cause: str) -> UsageError:
    return UsageError(
        f"Cannot load the engine {name}: {cause}.\n"
        "Install it on every node, or put its module beside the job file."
    )
