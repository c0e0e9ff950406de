"""Makes the checks that run before every job, and that `doctor` shows. It fetches no weights."""

import os
import pkgutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol

from batchgen.engines import models
from batchgen.engines.registry import find_module
from batchgen.errors import BatchgenError, StorageError, missing_extra
from batchgen.pool.placement import Capacity, Growth, Placement, Resources, fits, place
from batchgen.preflight import findings, sharing
from batchgen.preflight.abilities import check_task
from batchgen.preflight.findings import MARKER_PREFIX, Finding, NodeFacts
from batchgen.preflight.node import inspect_node, versions
from batchgen.render.chunking import commit_to_pin
from batchgen.spec.job import Job
from batchgen.spec.paths import is_local
from batchgen.state.documents import InputFile
from batchgen.state.output import Output
from batchgen.storage import aws_keys
from batchgen.survey.survey import Survey

_NODE_TIMEOUT_S = 180
_MAX_INPUT_PATHS = 3  # that each node is asked to look for


class Cluster(Protocol):
    def live_nodes(self) -> dict[str, Resources]: ...


class Connector(Protocol):
    """Leads to the cluster. A private one is a Ray on this machine alone."""

    @property
    def is_private(self) -> bool: ...

    @property
    def shares_environment(self) -> bool:
        """Tells whether the nodes have this process's Python and variables, as Slurm's do."""

    def connect(self) -> Cluster: ...


class ThisMachine:
    """Stands for the cluster in the checks of a job that may need no Ray."""

    is_private = True
    shares_environment = True

    def connect(self) -> Cluster:
        return self

    def live_nodes(self) -> dict[str, Resources]:
        return {"this": {"CPU": os.cpu_count() or 1}}


class Node(NamedTuple):
    id: str
    resources: Resources
    facts: NodeFacts


class Preflight:
    """Its attributes hold what the checks have found, once `run` has ended."""

    def __init__(self, connector: Connector, job: Job) -> None:
        self._connector = connector
        self._job = job
        self._growth: Growth | None = []  # what an autoscaler may add
        self._vllm_is_cpu_build = False
        self.model = models.ModelFacts()
        self.placement = Placement(1, {})
        self.engine = job.engine  # with `auto` decided
        self.versions = versions()

    def run(self, survey: Survey, model_revision: str | None) -> Iterator[Finding]:
        """The quickest checks come first, and Ray is started last."""
        job = self._job
        traits = job.engine.traits
        runs_here = self._connector.shares_environment
        try:
            if runs_here:
                _check_engine_settings(job)
            if traits.loads_model:
                self.model = models.look_up(job, model_revision)
                yield from findings.check_model(job, self.model)
                check_task(survey, self.model)
                if runs_here:
                    _check_audio(job)
            else:
                self.model = models.ModelFacts(model_revision or commit_to_pin(job))
        except BatchgenError as error:
            yield Finding.of("model" if traits.loads_model else "engine", error)
        if traits.speaks_vllm and runs_here and "vllm" not in self.versions:
            # This reports that vLLM is not installed, for which Ray need not start.
            yield from findings.check_vllm_node(job.engine, inspect_node([]), self.model, gpus=0)
            return
        try:
            yield from self._check_cluster(survey)
        except BatchgenError as error:
            yield Finding.of("cluster", error)

    def _check_cluster(self, survey: Survey) -> Iterator[Finding]:
        job = self._job
        nodes = self._inspect_cluster(survey)
        yield from findings.check_aws_keys([node.facts for node in nodes])
        for node in nodes:
            yield from findings.check_versions(node.facts, self.versions)
            yield from findings.check_shared_paths(node.facts)

        self._vllm_is_cpu_build = _has_only_cpu_builds(nodes)
        if not self._connector.is_private:
            from batchgen.pool import autoscaler

            self._growth = autoscaler.growth()
        if job.engine.traits.manages_gpus:
            self._decide_sharing(survey, nodes)
            yield from self._check_vllm_nodes(nodes)
        else:
            self.versions.pop("vllm", None)
            self.placement = self._place(nodes)
        yield _placement_finding(self.placement)

    def _inspect_cluster(self, survey: Survey) -> list[Node]:
        with ExitStack() as cleanup:
            shared_paths = []
            if not self._connector.is_private:
                shared_paths = _local_paths(self._job, survey.files, cleanup)
            return inspect_nodes(self._connector, shared_paths, _uses_session_keys(self._job))

    def _decide_sharing(self, survey: Survey, nodes: list[Node]) -> None:
        spec = self._job.engine
        if spec.device == "cpu":
            return
        if host := _host_of(nodes):
            self.engine = sharing.decide_sharing(
                spec, self.model, host, partial(sharing.load_of, survey)
            )

    def _place(self, nodes: list[Node]) -> Placement:
        capacity = Capacity([node.resources for node in nodes], self._growth)
        on_cpu = self._vllm_is_cpu_build
        placement = place(self.engine, capacity, vllm_is_cpu_build=on_cpu)
        if self.engine.sharers == self._job.engine.sharers:
            return placement
        # `auto` has chosen to share GPUs. The job's own settings are kept to fall back on.
        unshared = place(self._job.engine, capacity, vllm_is_cpu_build=on_cpu)
        return replace(placement, unshared=unshared)

    def _check_vllm_nodes(self, nodes: list[Node]) -> Iterator[Finding]:
        """A node that cannot run a replica stops the job only if no other can."""
        try:
            self.placement = self._place(nodes)
        except BatchgenError:
            # Ray counts no GPU whose driver is broken, so that may be the real cause.
            for node in nodes:
                if node.facts.has_nvidia_device and not node.facts.driver_cuda:
                    yield from findings.check_vllm_node(self.engine, node.facts, self.model, gpus=1)
            raise

        needed = dict(self.placement.resources)
        if self.placement.spans_nodes:
            needed["GPU"] = 1
        candidates = [node for node in nodes if fits(needed, node.resources)]
        findings_of = {
            node.id: findings.check_vllm_node(
                self.engine, node.facts, self.model, self.placement.gpus
            )
            for node in candidates
        }
        unfit = tuple(node.id for node in candidates if _has_error(findings_of[node.id]))
        if 0 < len(unfit) < len(candidates):
            usable = [node for node in nodes if node.id not in unfit]
            with suppress(BatchgenError):
                self.placement = replace(self._place(usable), unfit=unfit)

        for node in candidates:
            if node.id not in unfit:
                self.versions |= node.facts.versions
            for finding in findings_of[node.id]:
                if finding.level == "error" and self.placement.unfit:
                    message = f"No replica will run on {node.facts.host}. {finding.message}"
                    yield Finding("warning", finding.check, message)
                else:
                    yield finding


def _has_error(node_findings: list[Finding]) -> bool:
    return any(finding.level == "error" for finding in node_findings)


def _has_only_cpu_builds(nodes: list[Node]) -> bool:
    with_vllm = [node.facts for node in nodes if "vllm" in node.facts.versions]
    return bool(with_vllm) and all(facts.vllm_is_cpu_build for facts in with_vllm)


def _placement_finding(placement: Placement) -> Finding:
    if placement.warning:
        return Finding("warning", "cluster", placement.warning)
    message = f"Replicas: {placement.replicas}"
    if placement.resources:
        message += f", each with {placement.resources_text}"
    return Finding("ok", "cluster", message)


def _host_of(nodes: list[Node]) -> sharing.Host | None:
    """Returns None unless the memory of every GPU is known."""
    gpu_nodes = [node for node in nodes if node.resources.get("GPU")]
    if not gpu_nodes or not all(node.facts.gpus for node in gpu_nodes):
        return None
    memories = [gpu.memory_bytes for node in gpu_nodes for gpu in node.facts.gpus]
    cores_per_gpu = [node.resources.get("CPU", 0) / node.resources["GPU"] for node in gpu_nodes]
    return sharing.Host(
        gpus=int(sum(node.resources["GPU"] for node in gpu_nodes)),
        gpu_bytes=min(memories),
        cores_per_gpu=min(cores_per_gpu),
    )


def inspect_nodes(
    connector: Connector, paths: list[str], with_aws_keys: bool = False
) -> list[Node]:
    """`paths` are local ones that every node should see."""
    resources_of = connector.connect().live_nodes()
    if connector.is_private:
        return [
            Node(node_id, resources, inspect_node([], with_aws_keys))
            for node_id, resources in resources_of.items()
        ]
    from batchgen.pool import cluster

    inspections = {
        node_id: cluster.submit(
            inspect_node,
            paths,
            with_aws_keys,
            num_cpus=0,
            scheduling_strategy=cluster.on_node(node_id),
        )
        for node_id in resources_of
    }
    nodes = []
    for node_id, inspection in inspections.items():
        try:
            facts = cluster.result(inspection, _NODE_TIMEOUT_S)
        except BatchgenError:
            if node_id in cluster.live_nodes():  # a node that has just gone is simply left out
                raise
        else:
            nodes.append(Node(node_id, resources_of[node_id], facts))
    return nodes


def check_writable(output: Output) -> None:
    """Leaves nothing behind, as `doctor` must. A run has no need of it: it writes the lease."""
    if is_local(output.url):
        with _marker_folder(output.url):
            return
    probe = f"{output.url}/{MARKER_PREFIX}{uuid.uuid4().hex}"
    output.storage.put(probe, b"")
    output.storage.delete(probe)


def _check_audio(job: Job) -> None:
    """vLLM's GPU build brings torchcodec, but its CPU build has nothing that reads audio."""
    if job.request.task != "transcription":
        return
    if not (find_spec("torchcodec") or find_spec("av")):
        raise missing_extra("Reading a recording", "audio")


def _check_engine_settings(job: Job) -> None:
    """It reads this machine's variables and files, so the engine must be going to run here."""
    spec = job.engine
    if spec.traits.check_settings:
        check_settings = pkgutil.resolve_name(spec.traits.check_settings)
        check_settings(spec)
    if spec.is_custom:
        find_module(spec.type)


def _uses_session_keys(job: Job) -> bool:
    """Tells whether the job reaches AWS with the temporary keys in this process's variables."""
    places = [(path, job.input.storage_options) for path in (*job.input.path, job.model.name)]
    places.append((job.output.path, job.output.storage_options))
    uses_default_keys_on_s3 = any(
        path.startswith("s3://") and not options.keys() & {"key", "profile", "anon"}
        for path, options in places
    )
    return aws_keys.uses_session_keys() and (uses_default_keys_on_s3 or job.engine.traits.uses_aws)


def _local_paths(job: Job, files: list[InputFile], cleanup: ExitStack) -> list[str]:
    """Returns a few paths that a node sees only if it shares the driver's input and output."""
    paths = [file.url for file in files if is_local(file.url)][:_MAX_INPUT_PATHS]
    if is_local(job.output.path):
        marker = cleanup.enter_context(_marker_folder(job.output.path))
        paths.append(marker)
    return paths


def _marker_folder(path: str) -> "tempfile.TemporaryDirectory[str]":
    """Makes a short-lived folder at or above `path`. A node that sees it shares that disk."""
    folder = next(place for place in (Path(path), *Path(path).parents) if place.exists())
    try:
        return tempfile.TemporaryDirectory(prefix=MARKER_PREFIX, dir=folder)
    except OSError as error:
        raise StorageError(f"Cannot write in {folder}: {error.strerror}.") from None
