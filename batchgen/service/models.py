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
from batchgen.survey import slips

_KEEP_WARM_S = 600
_ALLOWED = {
    "input": {"media_paths", "storage_options"},
    "output": {"storage_options", "single_writer"},
    "request": {"task", "params", "system", "on_overflow", "json_schema", "regex", "choices"},
}


class Models:
    def __init__(
        self, files: Sequence[str], state: str, teams: set[str], overrides: Sequence[str] = ()
    ) -> None:
        self.jobs = {job.model.name: job for job in (_load(f, state, overrides) for f in files)}
        self.state = _state_of(list(self.jobs.values()), state)
        self.by_name = {name: job for job in self.jobs.values() for name in _names_of(job)}
        if len(self.jobs) < len(files) or len(self.by_name) < sum(
            len(_names_of(job)) for job in self.jobs.values()
        ):
            raise UsageError("Two model files serve a model of the same name. Remove one.")
        self._has_teams, self._salt = len(teams) > 1, token_hex(16)

    def job_of(self, batch: Batch, source: str) -> Job:
        if (job := self.by_name.get(batch.model or "")) is None:
            raise UsageError(f"The model {batch.model} is no longer served.")
        # A server that is not vLLM may refuse the salt. With one team there is nothing to hide.
        is_salted = self._has_teams or job.engine.traits.speaks_vllm
        is_salted &= job.request.params.get("cache_salt", "") is not None
        params = {k: v for k, v in job.request.params.items() if k != "cache_salt"}
        reading = InputSpec(path=[source], format="jsonl", id_column="custom_id", keep=[])
        options = self.state.storage_options | job.input.storage_options
        folder = f"{self.state.path}/batches/{batch.id}"
        sections = {
            "input": reading.model_copy(
                update={"media_paths": job.input.media_paths, "storage_options": options}
            ),
            "request": job.request.model_copy(update={"params": params}),
            "output": self.state.model_copy(update={"path": folder, "max_failed_fraction": 1}),
            "notify": None,
        }
        salt = f"{self._salt}-{batch.team}" if is_salted else None
        # A batch's id is in the order of its creation, and so of its expiry.
        tenant = Tenant(batch.team, int(batch.id[-28:-14], 16), salt)
        return job.model_copy(update=sections).for_tenant(tenant)


def _load(file: str, state: str, overrides: Sequence[str]) -> Job:
    written, _ = yamltext.read_file(Path(file))
    for section, allowed in _ALLOWED.items():
        given = written.get(section) if isinstance(written, dict) else None
        keys = set(given) if isinstance(given, dict) else {"path"} if given else set()
        if others := keys - allowed:
            raise UsageError(
                f"{file} has {section}.{min(map(str, others))}. A model file takes only "
                f"{', '.join(sorted(allowed))} there, since each batch brings its own requests."
            )
    settings = parse_pairs(overrides, "--set") | {"output.path": state}
    job = load_job(file, settings, needs_input=False)
    slips.check_settings(job)
    Renderer(job)
    if job.engine.is_custom:
        sys.path += [str(Path(file).absolute().parent), str(Path.cwd())]
    if "keep_warm_s" in job.engine.model_fields_set:
        return job
    engine = job.engine.model_copy(update={"keep_warm_s": _KEEP_WARM_S})
    return job.model_copy(update={"engine": engine})


def _state_of(jobs: list[Job], state: str) -> OutputSpec:
    """Any of the files may say how to reach the state."""
    given = [job.output for job in jobs if job.output.model_fields_set != {"path"}]
    if any(one != given[0] for one in given):
        raise UsageError(f"The model files reach {state} in different ways. Give them one output.")
    return given[0] if given else jobs[0].output


def _names_of(job: Job) -> list[str]:
    """A model in a folder or a bucket also goes by its file's name."""
    own = [] if is_hub_id(job.model.name) else [job.name]
    return list(dict.fromkeys([job.model.name, *own, *job.model.adapters]))
