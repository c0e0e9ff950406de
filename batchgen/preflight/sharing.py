"""Decides how many vLLM replicas share a GPU, and the cache that each gets.

vLLM's core is one Python thread. With a small model it is the limit, and the GPU is mostly idle.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from batchgen import jsontext
from batchgen.engines.models import ModelFacts
from batchgen.engines.vllm.settings import gpu_memory_share
from batchgen.order.draws import estimate_records
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import NO_INPUT, EngineSpec
from batchgen.survey.survey import Survey

_MAX_SHARERS = 4
# Each replica reads its own weights at every step, so larger ones fill the GPU's time.
_SMALL_WEIGHTS = 0.05
# A replica's CUDA context, graphs, activations and logits.
_RUNTIME_BYTES = 6 << 30
_MIN_CACHE_BYTES = 1 << 30
_OWN_MEMORY_ARGS = {"kv_cache_memory_bytes", "num_gpu_blocks_override", "speculative_config"}
# The core's time for a request, and for each token of its answer.
_REQUEST_S, _TOKEN_S = 0.0004, 0.00005
_USUAL_MAX_TOKENS = 512
# With shorter answers than this, a replica's own process needs a core beside vLLM's.
_LONG_ANSWER_TOKENS = 64
# Each further replica must have this much work to take over.
_START_S = 60.0
# The load is judged by the start of a few files.
_LOAD_FILES = 4
_LOAD_RECORDS = 32
_LOAD_BYTES = 1 << 20


@dataclass(frozen=True)
class Host:
    """Holds the least that any of the cluster's GPUs has."""

    gpus: int  # in the whole cluster
    gpu_bytes: int
    cores_per_gpu: float


@dataclass(frozen=True)
class Load:
    records: float
    answer_tokens: float  # the mean


def load_of(survey: Survey) -> Load:
    """Goes by the files' sizes and their first records. A service's work has no end."""
    job = survey.job
    if job.input.path == [NO_INPUT]:
        limit = KINDS[job.request.kind].answer_tokens(job.request.fields())
        return Load(math.inf, _USUAL_MAX_TOKENS // 2 if limit is None else limit)
    limits = []
    for file in survey.spread(_LOAD_FILES):
        for surveyed in survey.head(file, _LOAD_RECORDS, _LOAD_BYTES):
            record = surveyed.rendered
            if record.body:
                limit = None
                if kind := KINDS.get(record.kind):  # a program's requests are not known
                    limit = kind.answer_tokens(jsontext.parse(record.body.decode()))
                limits.append(_USUAL_MAX_TOKENS // 2 if limit is None else limit)
    records = estimate_records(survey) if limits else 0
    if sample := survey.job.input.sample:
        records = min(records, sample.count or records * (sample.fraction or 1))
    return Load(records, sum(min(n, _USUAL_MAX_TOKENS) for n in limits) / max(1, len(limits)))


def settled(
    spec: EngineSpec, model: ModelFacts, host: Host, load: Callable[[], Load]
) -> EngineSpec:
    """Returns the section with `auto` decided, and with a shared GPU's cache stated in bytes.

    Else vLLM would measure the free memory while the other replicas serve.
    """
    if spec.args.keys() & _OWN_MEMORY_ARGS or not model.loaded_bytes:
        return spec
    if spec.replicas_per_gpu == "auto" and _may_share(spec, model, host):
        spec = _among(spec, _sharers(spec, model, host, load()))
    if spec.sharers == 1 or (cache := _cache_bytes(spec, model, host)) < _MIN_CACHE_BYTES:
        return spec
    return spec.model_copy(update={"args": spec.args | {"kv_cache_memory_bytes": cache}})


def _may_share(spec: EngineSpec, model: ModelFacts, host: Host) -> bool:
    """A job that says how many replicas it wants means that many GPUs."""
    is_small = model.loaded_bytes <= _SMALL_WEIGHTS * host.gpu_bytes
    is_text = not model.config.keys() & {"vision_config", "audio_config", "num_mel_bins"}
    is_free = not (spec.replicas or spec.resources or spec.max_concurrency)
    return is_small and is_text and is_free and spec.parallel_size == 1


def _sharers(spec: EngineSpec, model: ModelFacts, host: Host, load: Load) -> int:
    cores_each = 1 if load.answer_tokens >= _LONG_ANSWER_TOKENS else 2
    work_s = load.records * (_REQUEST_S + load.answer_tokens * _TOKEN_S) / host.gpus
    most = int(min(_MAX_SHARERS, host.cores_per_gpu / cores_each, 1 + work_s / _START_S))
    needed = max(_MIN_CACHE_BYTES, _context_bytes(spec, model))
    fitting = (n for n in range(most, 1, -1) if _cache_bytes(_among(spec, n), model, host) > needed)
    return next(fitting, 1)


def _among(spec: EngineSpec, sharers: int) -> EngineSpec:
    return spec.model_copy(update={"replicas_per_gpu": sharers})


def _cache_bytes(spec: EngineSpec, model: ModelFacts, host: Host) -> int:
    return int(host.gpu_bytes * gpu_memory_share(spec)) - model.loaded_bytes - _RUNTIME_BYTES


def _context_bytes(spec: EngineSpec, model: ModelFacts) -> float:
    """Returns the cache that the longest request needs. With less, vLLM shortens the context."""
    config, length = model.config, spec.args.get("max_model_len")
    length = length if isinstance(length, int) and length > 0 else model.max_length
    try:
        heads = config["num_attention_heads"]
        width = config.get("head_dim") or config["hidden_size"] // heads
        layer = 2 * 2 * width * (config.get("num_key_value_heads") or heads)
        return float(1.1 * layer * config["num_hidden_layers"] * length)
    except (KeyError, TypeError):
        return float("inf")
