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
_READ_ONLY_COMMANDS = ("plan", "preview")


def uses_output(job: Job, command: str) -> bool:
    """Tells whether the command opens the job's output folder.

    `plan` and `preview` do so only to find the pinned commit of a model or an input on the hub.
    """
    if command not in _READ_ONLY_COMMANDS:
        return True
    return bool(_HUB_ID.fullmatch(job.model.name)) or _has_input_on_hub(job)


def expansions_in(*jobs: Job) -> dict[str, str]:
    """Returns what these jobs' `${NAME}`s stood for. This process may have loaded other jobs."""
    expansions = secrets.expansions()
    if not expansions:
        return {}
    written = str([secrets.as_written(job.model_dump(exclude_unset=True)) for job in jobs])
    return {name: value for name, value in expansions.items() if f"${{{name}}}" in written}


def for_driver(job: Job, command: str) -> dict[str, str]:
    """Returns the workers' variables, and the webhook's address, which only the driver needs."""
    variables = for_workers(job, command)
    if job.notify and command not in _READ_ONLY_COMMANDS:
        variables |= _values([job.notify.url_env])
    return variables


def for_workers(job: Job, command: str) -> dict[str, str]:
    engine = job.engine
    runs_engine = command != "plan"
    # There is no telling what a user's own engine or program reaches.
    runs_user_code = runs_engine and (engine.is_custom or bool(job.request.program))
    s3_options = _s3_options(job, command)
    if runs_user_code or (runs_engine and engine.traits.uses_aws):
        s3_options.append({})  # these have no storage options, and so go by the variables
    names: list[str] = []
    if s3_options:
        names += _AWS_SETTINGS
    if any(not aws_keys.has_login(options) for options in s3_options):
        names += aws_keys.NAMES
    if runs_user_code or _reads_hub(job, runs_engine):
        names += _HUB_VARIABLES
    if runs_engine:
        if engine.api_key_env:
            names.append(engine.api_key_env)
        names += engine.headers_env.values()
    return _values(names)


def _s3_options(job: Job, command: str) -> list[dict[str, Any]]:
    """Returns the storage options for each place on S3 that the command opens."""
    paths = [*job.input.path, job.model.name]
    if command == "plan":
        paths.append(str(job.engine.args.get("tokenizer")))
    else:
        paths += [*job.input.media_paths, *job.model.adapters.values()]
    places = [(path, job.input.storage_options) for path in paths]
    if command != "plan":
        places += [(text, {}) for text in strings_in([job.engine.args, job.engine.command])]
    if uses_output(job, command):
        places.append((job.output.path, job.output.storage_options))
    return [options for path, options in places if "s3://" in path]


def _has_input_on_hub(job: Job) -> bool:
    return any(path.startswith(HUB) for path in job.input.path)


def _reads_hub(job: Job, runs_engine: bool) -> bool:
    engine = job.engine
    if _has_input_on_hub(job) or (runs_engine and engine.command):
        return True
    if engine.traits.loads_model or job.input.chunk:
        if "/" not in job.model.name:  # an id with no owner, such as gpt2
            return True
    elif runs_engine and job.request.task != "classify":
        return False  # the server has the model, and nothing here needs its tokenizer or labels
    texts = strings_in([job.model.name, job.model.adapters, engine.args])
    return any(_HUB_ID.fullmatch(text) for text in texts)


def strings_in(value: object) -> Iterator[str]:
    """Yields the strings in nested lists and in dictionaries' values."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from strings_in(item)
    elif isinstance(value, str):
        yield from value.split('"')  # vLLM takes some arguments as JSON text


def _values(names: list[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}
