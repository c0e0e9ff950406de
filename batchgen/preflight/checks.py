"""Makes the checks that run before every job, and that `doctor` shows. It fetches no weights."""

import os
import pkgutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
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
from batchgen.preflight import findings, node, sharing
from batchgen.preflight.abilities import check_task
from batchgen.preflight.findings import Finding, NodeFacts
from batchgen.render.chunking import commit_to_pin
from batchgen.spec.job import Job
from batchgen.spec.paths import is_local
from batchgen.state.documents import InputFile
from batchgen.state.output import Output
from batchgen.storage import aws_keys
from batchgen.survey.survey import Survey

_NODE_TIMEOUT_S = 180


class Cluster(Protocol):
    def live_nodes(self) -> dict[str, Resources]: ...


class Link(Protocol):
    @property
    def is_private(self) -> bool: ...

    def connect(self) -> Cluster: ...


class ThisMachine:
    """Stands for the cluster in the checks of a job that may need no Ray."""

    is_private = True

    def connect(self) -> Cluster:
        return self

    def live_nodes(self) -> dict[str, Resources]:
        return {"this": {"CPU": os.cpu_count() or 1}}


class Node(NamedTuple):
    id: str
    resources: Resources
    facts: NodeFacts


class Preflight:
    def __init__(self, link: Link, job: Job) -> None:
        self._link, self._job = link, job
        self.model = models.ModelFacts()
        self.placement = Placement(1, {})
        self.engine = job.engine  # with what the checks have settled
        self.versions = node.versions()

    def run(self, survey: Survey, model_revision: str | None) -> Iterator[Finding]:
        """The quickest checks come first, and Ray is started last."""
        job = self._job
        loads_model = job.engine.traits.loads_model
        try:
            _check_engine_settings(job, self._link.is_private)
            if loads_model:
                self.model = models.look_up(job, model_revision)
                yield from findings.check_model(job, self.model)
                check_task(survey, self.model)
                if self._link.is_private:
                    _check_audio(job)
            else:
                self.model = models.ModelFacts(model_revision or commit_to_pin(job))
        except BatchgenError as error:
            yield Finding.of("model" if loads_model else "engine", error)
        if job.engine.traits.speaks_vllm and self._link.is_private and "vllm" not in self.versions:
            yield from findings.check_vllm_node(job.engine, node.inspect_node([]), self.model, 0)
            return
        try:
            yield from self._check_cluster(survey)
        except BatchgenError as error:
            yield Finding.of("cluster", error)

    def _check_cluster(self, survey: Survey) -> Iterator[Finding]:
        job = self._job
        with ExitStack() as cleanup:
            shared = [] if self._link.is_private else _local_paths(job, survey.files, cleanup)
            nodes = inspect_nodes(self._link, shared, _uses_session_keys(job))
        yield from findings.check_aws_keys([one.facts for one in nodes])
        with_vllm = [one.facts for one in nodes if "vllm" in one.facts.versions]
        on_cpu = bool(with_vllm) and all(facts.vllm_is_cpu_build for facts in with_vllm)
        for one in nodes:
            yield from findings.check_versions(one.facts, self.versions)
            yield from findings.check_shared_paths(one.facts)
        growth: Growth | None = []
        if not self._link.is_private:
            from batchgen.pool import autoscaler

            growth = autoscaler.growth()

        def placed(usable: list[Node]) -> Placement:
            capacity = Capacity([one.resources for one in usable], growth)
            placement = place(self.engine, capacity, vllm_is_cpu_build=on_cpu)
            if self.engine.sharers == job.engine.sharers:
                return placement
            unshared = place(job.engine, capacity, vllm_is_cpu_build=on_cpu)
            return replace(placement, unshared=unshared)

        if job.engine.traits.manages_gpus:
            if job.engine.device != "cpu" and (host := _host_of(nodes)):
                load = partial(sharing.load_of, survey)
                self.engine = sharing.settled(job.engine, self.model, host, load)
            yield from self._check_vllm_nodes(nodes, placed)
        else:
            self.versions.pop("vllm", None)
            self.placement = placed(nodes)
        placement = self.placement
        each = f", each with {placement.wanted}" if placement.resources else ""
        room = placement.warning or f"Replicas: {placement.replicas}{each}"
        yield Finding("warning" if placement.warning else "ok", "cluster", room)

    def _check_vllm_nodes(
        self, nodes: list[Node], placed: Callable[[list[Node]], Placement]
    ) -> Iterator[Finding]:
        """A node that cannot run a replica stops the job only if no other can."""
        spec = self.engine
        try:
            self.placement = whole = placed(nodes)
        except BatchgenError:  # Ray counts no GPU whose driver is broken, and that is the cause
            for facts in (one.facts for one in nodes):
                if facts.has_nvidia_device and not facts.driver_cuda:
                    yield from findings.check_vllm_node(spec, facts, self.model, 1)
            raise
        least = whole.resources | ({"GPU": 1} if whole.spans_nodes else {})
        found = {
            one.id: findings.check_vllm_node(spec, one.facts, self.model, whole.gpus)
            for one in nodes
            if fits(least, one.resources)
        }
        unfit = tuple(id_ for id_ in found if any(f.level == "error" for f in found[id_]))
        usable = [one for one in nodes if one.id not in unfit]
        if 0 < len(unfit) < len(found):
            with suppress(BatchgenError):
                self.placement = replace(placed(usable), unfit=unfit)
        for one in nodes:
            if one.id in found and one.id not in unfit:
                self.versions |= one.facts.versions
            for finding in found.get(one.id, ()):
                if finding.level == "error" and self.placement.unfit:
                    message = f"No replica will run on {one.facts.host}. {finding.message}"
                    yield Finding("warning", finding.check, message)
                else:
                    yield finding


def _host_of(nodes: list[Node]) -> sharing.Host | None:
    """Returns None unless the memory of every GPU is known."""
    holders = [one for one in nodes if one.resources.get("GPU")]
    if not holders or not all(one.facts.gpus for one in holders):
        return None
    return sharing.Host(
        int(sum(one.resources["GPU"] for one in holders)),
        min(gpu.memory_bytes for one in holders for gpu in one.facts.gpus),
        min(one.resources.get("CPU", 0) / one.resources["GPU"] for one in holders),
    )


def inspect_nodes(link: Link, paths: list[str], with_aws_keys: bool = False) -> list[Node]:
    nodes = link.connect().live_nodes()
    if link.is_private:
        return [
            Node(name, resources, node.inspect_node([], with_aws_keys))
            for name, resources in nodes.items()
        ]
    from batchgen.pool import cluster

    pending = {
        name: cluster.submit(
            node.inspect_node,
            paths,
            with_aws_keys,
            num_cpus=0,
            scheduling_strategy=cluster.on_node(name),
        )
        for name in nodes
    }
    inspected = []
    for name, facts in pending.items():
        try:
            inspected.append(Node(name, nodes[name], cluster.result(facts, _NODE_TIMEOUT_S)))
        except BatchgenError:
            if name in cluster.live_nodes():  # one that has just vanished is no mistake
                raise
    return inspected


def check_writable(output: Output) -> None:
    """A run learns this from taking the lease; `doctor` must leave nothing behind."""
    if is_local(output.url):
        with _marker_folder(output.url):
            return
    probe = f"{output.url}/.batchgen-{uuid.uuid4().hex}"
    output.storage.put(probe, b"")
    output.storage.delete(probe)


def _check_audio(job: Job) -> None:
    """vLLM's GPU build brings torchcodec, and its CPU build nothing."""
    if job.request.task == "transcription" and not any(map(find_spec, ("torchcodec", "av"))):
        raise missing_extra("Reading a recording", "audio")


def _check_engine_settings(job: Job, runs_here: bool) -> None:
    spec = job.engine
    if spec.traits.check_settings and runs_here:
        pkgutil.resolve_name(spec.traits.check_settings)(spec)
    if spec.is_custom and runs_here:
        find_module(spec.type)


def _uses_session_keys(job: Job) -> bool:
    places = [(path, job.input.storage_options) for path in (*job.input.path, job.model.name)]
    on_s3 = any(
        path.startswith("s3://") and not options.keys() & {"key", "profile", "anon"}
        for path, options in (*places, (job.output.path, job.output.storage_options))
    )
    return aws_keys.uses_session_keys() and (on_s3 or job.engine.traits.uses_aws)


def _local_paths(job: Job, files: list[InputFile], cleanup: ExitStack) -> list[str]:
    paths = [file.url for file in files if is_local(file.url)][:3]
    if is_local(job.output.path):
        paths.append(cleanup.enter_context(_marker_folder(job.output.path)))
    return paths


def _marker_folder(path: str) -> "tempfile.TemporaryDirectory[str]":
    """Makes a short-lived folder at or above `path`. A node that sees it shares that disk."""
    folder = next(place for place in (Path(path), *Path(path).parents) if place.exists())
    try:
        return tempfile.TemporaryDirectory(prefix=".batchgen-", dir=folder)
    except OSError as error:
        raise StorageError(f"Cannot write in {folder}: {error.strerror}.") from None
