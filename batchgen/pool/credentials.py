"""Picks those of this process's variables that a command needs on another machine."""

import os
import re
from collections.abc import Iterator
from typing import Any

from batchgen import secrets
from batchgen.spec.job import Job
from batchgen.spec.paths import HUB
from batchgen.storage import aws_keys

_AWS_SETTINGS = ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.:-]+")
_ONLY_LOOK = ("plan", "preview")


def uses_output(job: Job, command: str) -> bool:
    """A command that only looks reads nothing there but the commits of what is on the hub."""
    on_hub = _HUB_ID.fullmatch(job.model.name) or any(p.startswith(HUB) for p in job.input.path)
    return command not in _ONLY_LOOK or bool(on_hub)


def expansions_in(*jobs: Job) -> dict[str, str]:
    """Returns what these jobs' `${NAME}`s stood for. This process may have loaded other jobs."""
    if not (known := secrets.expansions()):
        return {}
    written = str([secrets.as_written(job.model_dump(exclude_unset=True)) for job in jobs])
    return {name: value for name, value in known.items() if f"${{{name}}}" in written}


def for_driver(job: Job, command: str) -> dict[str, str]:
    """Only the driver tells the webhook."""
    webhook = [job.notify.url_env] if job.notify and command not in _ONLY_LOOK else []
    return for_workers(job, command) | _values(webhook)


def for_workers(job: Job, command: str) -> dict[str, str]:
    engine, runs_engine = job.engine, command != "plan"
    # There is no telling what a user's own engine or program reaches.
    may_use_any = runs_engine and (engine.is_custom or bool(job.request.program))
    logins = _aws_logins(job, command)
    if may_use_any or (runs_engine and engine.traits.uses_aws):
        logins.append({})
    names = list(_AWS_SETTINGS if logins else ())
    if any(not aws_keys.has_login(options) for options in logins):
        names += aws_keys.NAMES
    if may_use_any or _reads_hub(job, runs_engine):
        names += _HUB_VARIABLES
    if runs_engine:
        names += filter(None, (engine.api_key_env, *engine.headers_env.values()))
    return _values(names)


def _aws_logins(job: Job, command: str) -> list[dict[str, Any]]:
    """Returns the storage options for each place on S3 that the command opens."""
    source = job.input
    read = [*source.path, job.model.name]
    places = [(path, source.storage_options) for path in read]
    if command == "plan":
        places.append((str(job.engine.args.get("tokenizer")), source.storage_options))
    else:
        fetched = [*source.media_paths, *job.model.adapters.values()]
        places += [(path, source.storage_options) for path in fetched]
        places += [(word, {}) for word in words_in([job.engine.args, job.engine.command])]
    if uses_output(job, command):
        places.append((job.output.path, job.output.storage_options))
    return [options for path, options in places if "s3://" in path]


def _reads_hub(job: Job, runs_engine: bool) -> bool:
    engine, name = job.engine, job.model.name
    if any(path.startswith(HUB) for path in job.input.path) or (runs_engine and engine.command):
        return True
    if engine.traits.loads_model or job.input.chunk:
        if "/" not in name:  # an id with no owner, such as gpt2
            return True
    elif runs_engine and job.request.task != "classify":
        return False  # the server has the model, and nothing here needs its tokenizer or labels
    return any(map(_HUB_ID.fullmatch, words_in([name, job.model.adapters, engine.args])))


def words_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from words_in(inner)
    elif isinstance(value, str):
        yield from value.split('"')  # vLLM takes some arguments as JSON text


def _values(names: list[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}
