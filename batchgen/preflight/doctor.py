"""Runs every check, and lets none stop the rest."""

from collections.abc import Iterator
from dataclasses import replace

from batchgen.engines.models import ModelFacts
from batchgen.errors import BatchgenError
from batchgen.preflight import findings
from batchgen.preflight.checks import Connector, Preflight, check_writable, inspect_nodes
from batchgen.preflight.findings import Finding, NodeFacts
from batchgen.preflight.node import inspect_node
from batchgen.run.cheap_model import cheap_task
from batchgen.run.claim import existing_job
from batchgen.spec.job import EngineSpec, Job
from batchgen.state.output import Output
from batchgen.survey.fields import check_fields
from batchgen.survey.survey import Survey, survey_input


def examine(
    job: Job | None, session: Connector, client_versions: dict[str, str]
) -> Iterator[Finding]:
    """Checks the job, or with no job the machines."""
    here = inspect_node([])
    versions = ", ".join(f"{name} {version}" for name, version in here.versions.items())
    yield Finding("ok", "versions", versions)
    yield from findings.check_versions(here, client_versions, "the submitter")
    if job is not None:
        yield from _examine_job(job, session)
        return
    machines = [here]
    if not session.is_private:
        machines = [node.facts for node in inspect_nodes(session, [])]
    for facts in machines:
        yield from findings.check_versions(facts, here.versions)
        yield from _examine_machine(facts)


def _examine_job(job: Job, session: Connector) -> Iterator[Finding]:
    survey = Survey(job, [])
    state = None
    try:
        survey = survey_input(job)
        check_fields(survey)
        size = sum(file.size for file in survey.files)
        yield Finding("ok", "input", f"Files: {len(survey.files):,}, with {size:,} bytes")
    except BatchgenError as error:
        yield Finding.of("input", error)
    try:
        output = Output.open(job.output)
        state = existing_job(job, output)
        check_writable(output)
        yield Finding("ok", "output", f"{output.url} can be written")
    except BatchgenError as error:
        yield Finding.of("output", error)
    model_revision = state.model_revision if state else None
    yield from Preflight(session, job).run(survey, model_revision)
    if job.cascade:
        yield from _examine_cheap_model(job, survey, session)


def _examine_cheap_model(job: Job, survey: Survey, session: Connector) -> Iterator[Finding]:
    try:
        task = cheap_task(job)
    except BatchgenError as error:
        yield Finding.of("cascade", error)
        return
    cheap_job = job.cheap_job(task)
    yield Finding("ok", "cascade", f"{cheap_job.model.name} is used for its {task} task")
    for finding in Preflight(session, cheap_job).run(Survey(cheap_job, survey.files), None):
        yield replace(finding, check="cascade")


def _examine_machine(facts: NodeFacts) -> Iterator[Finding]:
    gpus = ", ".join(f"{gpu.name} ({gpu.memory_bytes >> 30} GiB)" for gpu in facts.gpus)
    shared_memory = f"{(facts.shared_memory_bytes or 0) >> 20:,} MiB of /dev/shm"
    yield Finding("ok", "machine", f"{facts.host} has {gpus or 'no GPU'} and {shared_memory}")
    # With no job to go by, what would stop a tensor-parallel one is only a warning.
    spec = EngineSpec(tensor_parallel_size=2)
    reserved_gpus = 0 if facts.vllm_is_cpu_build else 2
    for finding in findings.check_vllm_node(spec, facts, ModelFacts(), reserved_gpus):
        yield Finding("warning", finding.check, finding.message)
