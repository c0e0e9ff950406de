"""Decides how many vLLM replicas share a GPU, and the cache that each gets.

vLLM's core is one Python thread. With a small model it is the limit, and the GPU is mostly idle.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from batchgen import jsontext
from batchgen.engines.models import ModelFacts
from batchgen.engines.vllm.settings import gpu_memory_share
from batchgen.order.sampling import estimate_records
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import NO_INPUT, EngineSpec
from batchgen.survey.survey import Survey

_MAX_SHARERS = 4
# A model is small if its weights take at most this share of a GPU's memory. Each replica reads its
# own weights at every step, so larger ones fill the GPU's time.
_MAX_WEIGHTS_SHARE = 0.05
# A replica's CUDA context, graphs, activations and logits.
_RUNTIME_BYTES = 6 << 30
_MIN_CACHE_BYTES = 1 << 30
_CACHE_MARGIN = 1.1  # over what one request of the full context needs
# With any of these, the user's own settings decide how the memory is used.
_MEMORY_ARGS = {"kv_cache_memory_bytes", "num_gpu_blocks_override", "speculative_config"}
# The core's time for a request, and for each token of its answer.
_REQUEST_S = 0.0004
_TOKEN_S = 0.00005
# An answer is taken to be as long as its `max_tokens`, up to the first of these. With no
# `max_tokens`, it is taken to have the second.
_MAX_ANSWER_TOKENS = 512
_DEFAULT_ANSWER_TOKENS = 256
# With shorter answers than this, a replica's own process needs a core beside vLLM's.
_LONG_ANSWER_TOKENS = 64
# Each further replica must have this much work to take over.
_MIN_WORK_S = 60.0
# The load is judged by the start of a few files.
_LOAD_FILES = 4
_LOAD_RECORDS = 32
_LOAD_BYTES = 1 << 20


@dataclass(frozen=True)
class Host:
    """Describes the cluster's GPUs. Where they differ, it has the smallest memory and cores."""

    gpus: int  # in the whole cluster
    gpu_bytes: int
    cores_per_gpu: float


@dataclass(frozen=True)
class Load:
    records: float
    answer_tokens: float  # the mean


def load_of(survey: Survey) -> Load:
    """Estimates the job's work from the files' sizes and their first records."""
    job = survey.job
    if job.input.path == [NO_INPUT]:  # a service, whose work has no end
        limit = KINDS[job.request.kind].answer_tokens(job.request.fields())
        return Load(math.inf, _DEFAULT_ANSWER_TOKENS if limit is None else limit)
    lengths = []
    for file in survey.spread(_LOAD_FILES):
        for surveyed in survey.head(file, _LOAD_RECORDS, _LOAD_BYTES):
            record = surveyed.rendered
            if record.body:
                lengths.append(_answer_tokens(record.kind, record.body))
    if not lengths:
        return Load(records=0, answer_tokens=0)
    records = estimate_records(survey)
    if sample := job.input.sample:
        sampled = sample.count or records * (sample.fraction or 1)
        records = min(records, sampled)
    return Load(records, sum(lengths) / len(lengths))


def _answer_tokens(kind_name: str, body: bytes) -> int:
    kind = KINDS.get(kind_name)
    if kind is None:  # a program, whose requests are not known
        return _DEFAULT_ANSWER_TOKENS
    limit = kind.answer_tokens(jsontext.parse(body.decode()))
    if limit is None:
        return _DEFAULT_ANSWER_TOKENS
    return min(limit, _MAX_ANSWER_TOKENS)


def decide_sharing(
    spec: EngineSpec, model: ModelFacts, host: Host, load: Callable[[], Load]
) -> EngineSpec:
    """Returns the `engine` section with `replicas_per_gpu: auto` decided.

    On a shared GPU it also states the cache's size in bytes. Otherwise vLLM would measure the free
    memory while the other replicas serve.
    """
    if spec.args.keys() & _MEMORY_ARGS or not model.loaded_bytes:
        return spec
    if spec.replicas_per_gpu == "auto" and _may_share(spec, model, host):
        spec = _with_sharers(spec, _best_sharers(spec, model, host, load()))
    if spec.sharers == 1:
        return spec
    cache_bytes = _cache_bytes(spec, model, host)
    if cache_bytes < _MIN_CACHE_BYTES:
        return spec
    return spec.model_copy(update={"args": spec.args | {"kv_cache_memory_bytes": cache_bytes}})


def _may_share(spec: EngineSpec, model: ModelFacts, host: Host) -> bool:
    is_small = model.loaded_bytes <= _MAX_WEIGHTS_SHARE * host.gpu_bytes
    is_text_only = not model.config.keys() & {"vision_config", "audio_config", "num_mel_bins"}
    # A job that says how many replicas it wants, or how large, means whole GPUs.
    is_sized_by_user = spec.replicas or spec.resources or spec.max_concurrency
    return is_small and is_text_only and not is_sized_by_user and spec.parallel_size == 1


def _best_sharers(spec: EngineSpec, model: ModelFacts, host: Host, load: Load) -> int:
    """Returns the most replicas on one GPU for which there are cores, work and memory."""
    cores_each = 1 if load.answer_tokens >= _LONG_ANSWER_TOKENS else 2
    max_by_cores = host.cores_per_gpu / cores_each
    record_s = _REQUEST_S + load.answer_tokens * _TOKEN_S
    work_per_gpu_s = load.records * record_s / host.gpus
    max_by_work = 1 + work_per_gpu_s / _MIN_WORK_S
    max_sharers = int(min(_MAX_SHARERS, max_by_cores, max_by_work))
    needed_bytes = max(_MIN_CACHE_BYTES, _context_bytes(spec, model))
    for sharers in range(max_sharers, 1, -1):
        if _cache_bytes(_with_sharers(spec, sharers), model, host) > needed_bytes:
            return sharers
    return 1


def _with_sharers(spec: EngineSpec, sharers: int) -> EngineSpec:
    return spec.model_copy(update={"replicas_per_gpu": sharers})


def _cache_bytes(spec: EngineSpec, model: ModelFacts, host: Host) -> int:
    return int(host.gpu_bytes * gpu_memory_share(spec)) - model.loaded_bytes - _RUNTIME_BYTES


def _context_bytes(spec: EngineSpec, model: ModelFacts) -> float:
    """Returns the cache that the longest request needs, or infinity if that is not known.

    With a smaller cache, vLLM would shorten the context.
    """
    config = model.config
    length = spec.args.get("max_model_len")
    if not (isinstance(length, int) and length > 0):
        length = model.max_length
    try:
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim") or config["hidden_size"] // heads
        cached_heads = config.get("num_key_value_heads") or heads
        # For each token, a layer holds a key and a value for each head, in numbers of two bytes.
        layer_bytes = 2 * 2 * head_width * cached_heads
        return float(_CACHE_MARGIN * layer_bytes * config["num_hidden_layers"] * length)
    except (KeyError, TypeError):
        return math.inf
