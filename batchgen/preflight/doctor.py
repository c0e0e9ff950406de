"""Runs every check, and lets none stop the rest."""

from collections.abc import Iterator

from batchgen.engines.models import ModelFacts
from batchgen.errors import BatchgenError
from batchgen.preflight import findings, node
from batchgen.preflight.checks import Link, Preflight, check_writable, inspect_nodes
from batchgen.preflight.findings import Finding, NodeFacts
from batchgen.run.claim import existing_job
from batchgen.spec.job import EngineSpec, Job
from batchgen.state.output import Output
from batchgen.survey.fields import check_fields
from batchgen.survey.survey import Survey, survey_input


def examine(job: Job | None, session: Link, client_versions: dict[str, str]) -> Iterator[Finding]:
    own = node.inspect_node([])
    yield Finding("ok", "versions", ", ".join(f"{k} {v}" for k, v in own.versions.items()))
    yield from findings.check_versions(own, client_versions, "the submitter")
    if job is None:
        nodes = [own] if session.is_private else [one.facts for one in inspect_nodes(session, [])]
        for facts in nodes:
            yield from findings.check_versions(facts, own.versions)
            yield from _examine_machine(facts)
        return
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
    yield from Preflight(session, job).run(survey, state.model_revision if state else None)


def _examine_machine(facts: NodeFacts) -> Iterator[Finding]:
    gpus = ", ".join(f"{gpu.name} ({gpu.memory_bytes >> 30} GiB)" for gpu in facts.gpus)
    shared = f"{(facts.shared_memory_bytes or 0) >> 20:,} MiB of /dev/shm"
    yield Finding("ok", "machine", f"{facts.host} has {gpus or 'no GPU'} and {shared}")
    # With no job to go by, what would stop a tensor-parallel one is only a warning.
    spec = EngineSpec(tensor_parallel_size=2)
    reserved = 0 if facts.vllm_is_cpu_build else 2
    for finding in findings.check_vllm_node(spec, facts, ModelFacts(), reserved):
        yield Finding("warning", finding.check, finding.message)
