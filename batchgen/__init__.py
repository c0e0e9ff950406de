"""Run a language model over millions of prompts, each exactly once."""

import importlib
from typing import TYPE_CHECKING, Any

from batchgen.version import __version__

if TYPE_CHECKING:
    from batchgen.api import (
        cancel,
        compare,
        export,
        list_jobs,
        plan,
        read_results,
        retry,
        status,
        submit,
        wait,
    )
    from batchgen.errors import BatchgenError, OutputBusyError, UsageError
    from batchgen.planning.report import PlanReport
    from batchgen.programs.model import Model, Reply, RequestError
    from batchgen.programs.scripted import ScriptedModel
    from batchgen.results.summary import Summary
    from batchgen.spec.job import Job
    from batchgen.spec.loading import load_job

__all__ = [
    "BatchgenError",
    "Job",
    "Model",
    "OutputBusyError",
    "PlanReport",
    "Reply",
    "RequestError",
    "ScriptedModel",
    "Summary",
    "UsageError",
    "__version__",
    "cancel",
    "compare",
    "export",
    "list_jobs",
    "load_job",
    "plan",
    "read_results",
    "retry",
    "status",
    "submit",
    "wait",
]
_HOMES = dict.fromkeys(("Model", "Reply", "RequestError"), "programs.model")
_HOMES["ScriptedModel"] = "programs.scripted"


def __getattr__(name: str) -> Any:
    """Names are imported on first use, so that `batchgen --help` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'batchgen' has no attribute {name!r}")
    home = _HOMES.get(name) or ("errors" if name.endswith("Error") else "api")
    return getattr(importlib.import_module(f"batchgen.{home}"), name)
