"""Loads the model files, and makes a batch's job of one."""

import sys
from collections.abc import Sequence
from pathlib import Path
from secrets import token_hex

from batchgen.engines.models import is_hub_id
from batchgen.errors import UsageError
from batchgen.render.renderer import Renderer
from batchgen.service.documents import Batch
from batchgen.spec import yamltext
from batchgen.spec.job import InputSpec, Job, OutputSpec, Tenant
from batchgen.spec.loading import load_job, parse_pairs
from batchgen.survey import request_mistakes

_KEEP_WARM_S = 600
# The keys that a model file may have in these sections. Its other sections are not restricted.
_ALLOWED_KEYS = {
    "input": {"media_paths", "storage_options"},
    "output": {"storage_options", "single_writer"},
    "request": {"task", "params", "system", "on_overflow", "json_schema", "regex", "choices"},
}


class Models:
    def __init__(
        self, files: Sequence[str], state: str, teams: set[str], overrides: Sequence[str] = ()
    ) -> None:
        loaded = [_load(file, state, overrides) for file in files]
        self.jobs = {job.model.name: job for job in loaded}
        self.state = _state_of(list(self.jobs.values()), state)
        self.by_name: dict[str, Job] = {}  # under every name that a request may use
        for job in loaded:
            for name in _names_of(job):
                if name in self.by_name:
                    raise UsageError("Two model files serve a model of the same name. Remove one.")
                self.by_name[name] = job
        self._has_several_teams = len(teams) > 1
        self._salt = token_hex(16)

    def job_of(self, batch: Batch, source: str) -> Job:
        """`source` is where the batch's input file is stored."""
        job = self.by_name.get(batch.model or "")
        if job is None:
            raise UsageError(f"The model {batch.model} is no longer served.")
        batch_file = InputSpec(path=[source], format="jsonl", id_column="custom_id", keep=[])
        options = self.state.storage_options | job.input.storage_options
        params = {key: value for key, value in job.request.params.items() if key != "cache_salt"}
        folder = f"{self.state.path}/batches/{batch.id}"
        sections = {
            "input": batch_file.model_copy(
                update={"media_paths": job.input.media_paths, "storage_options": options}
            ),
            "request": job.request.model_copy(update={"params": params}),
            "output": self.state.model_copy(update={"path": folder, "max_failed_fraction": 1}),
            "notify": None,
        }
        # All batches have the same window, so they expire in the order of their creation.
        deadline = batch.created_at_us
        tenant = Tenant(batch.team, deadline, self._cache_salt(job, batch.team))
        return job.model_copy(update=sections).for_tenant(tenant)

    def _cache_salt(self, job: Job, team: str) -> str | None:
        params = job.request.params
        if "cache_salt" in params and params["cache_salt"] is None:  # the operator turned it off
            return None
        # A server that is not vLLM may refuse the salt. With one team there is nothing to hide.
        if self._has_several_teams or job.engine.traits.speaks_vllm:
            return f"{self._salt}-{team}"
        return None


def _load(file: str, state: str, overrides: Sequence[str]) -> Job:
    _check_keys(file)
    settings = parse_pairs(overrides, "--set") | {"output.path": state}
    job = load_job(file, settings, needs_input=False)
    if job.cascade:
        raise UsageError(f"{file} has `cascade`, which the service cannot run. Remove it.")
    request_mistakes.check_settings(job)
    Renderer(job)  # raises for a mistake in `request`, which would otherwise fail every batch
    if job.engine.is_custom:
        sys.path += [str(Path(file).absolute().parent), str(Path.cwd())]
    if "keep_warm_s" in job.engine.model_fields_set:
        return job
    engine = job.engine.model_copy(update={"keep_warm_s": _KEEP_WARM_S})
    return job.model_copy(update={"engine": engine})


def _check_keys(file: str) -> None:
    written, _ = yamltext.read_file(Path(file))
    if not isinstance(written, dict):
        return  # `load_job` explains that
    for section, allowed in _ALLOWED_KEYS.items():
        value = written.get(section)
        if not value:
            continue
        keys = set(value) if isinstance(value, dict) else {"path"}  # as in `input: a.jsonl`
        if refused := keys - allowed:
            raise UsageError(
                f"{file} has {section}.{min(map(str, refused))}. A model file takes only "
                f"{', '.join(sorted(allowed))} there, since each batch brings its own requests."
            )


def _state_of(jobs: list[Job], state: str) -> OutputSpec:
    """Any of the files may say how to reach the state, and those that do must agree."""
    outputs = [job.output for job in jobs if job.output.model_fields_set != {"path"}]
    if not outputs:
        return jobs[0].output
    if any(output != outputs[0] for output in outputs):
        raise UsageError(f"The model files reach {state} in different ways. Give them one output.")
    return outputs[0]


def _names_of(job: Job) -> list[str]:
    """A model in a folder or a bucket also goes by its file's name."""
    names = [job.model.name]
    if not is_hub_id(job.model.name):
        names.append(job.name)
    names += job.model.adapters
    return list(dict.fromkeys(names))
