"""The simulated models, and the arguments that put vLLM on an accelerator that logs its steps."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgen.engines.models import ModelFacts
from batchgen.preflight import sharing
from batchgen.spec.job import EngineSpec, Job
from batchgen.survey.survey import survey_input

# What an H100 sustains in bfloat16, and what a step costs it however small.
_FLOPS, _BYTES_PER_S, _STEP_S = 550e12, 2.7e12, 0.0005
_BLOCK_TOKENS = 16
_GPU_BYTES = 80 << 30


@dataclass(frozen=True)
class Model:
    parameters: float  # outside the embedding table
    weight_bytes: float
    cache_bytes_per_token: int
    cache_tokens: int  # that fit beside the weights in 80 GB
    width: int

    def step_seconds(self, tokens: int, context: int) -> float:
        """A step multiplies or reads the weights, whichever is slower, and reads the cache."""
        layers = max(2 * self.parameters * tokens / _FLOPS, self.weight_bytes / _BYTES_PER_S)
        return _STEP_S + layers + context * self.cache_bytes_per_token / _BYTES_PER_S


MODELS = {
    "8B": Model(7.0e9, 15e9, 131_072, 430_000, 4096),
    "8B in 24 GB": Model(7.0e9, 15e9, 131_072, 50_000, 4096),  # an H100's speed, and less cache
    "1B": Model(0.97e9, 2.5e9, 32_768, 2_000_000, 2048),
    "110M": Model(85e6, 0.17e9, 0, 0, 768),
}


def simulated_arguments(model: str, step_log: Path, **options: Any) -> dict[str, Any]:
    """The batch sizes are those that vLLM picks for an H100."""
    arguments = {
        "distributed_executor_backend": "benchmarks.gpu.accelerator.Simulated",
        "additional_config": {"simulated_model": model, "step_log": str(step_log)} | options,
        "enforce_eager": True,
        "max_num_seqs": 1024,
        "max_num_batched_tokens": 16384,
        "block_size": _BLOCK_TOKENS,
    }
    blocks = MODELS[model].cache_tokens // _BLOCK_TOKENS
    return arguments | ({"num_gpu_blocks_override": blocks} if blocks else {})


def with_sharing(job: Job, model: str) -> dict[str, Any]:
    """Returns the job's `engine` as batchgen would settle it on a host with this simulated H100.

    The choice is batchgen's own. Only what it would learn from NVML and the hub is made up.
    """
    size, arguments = MODELS[model], dict(job.engine.args)
    config = {"num_attention_heads": 1, "head_dim": size.cache_bytes_per_token // 4 or 1}
    config |= {"num_hidden_layers": 1, "max_position_embeddings": 131_072}
    spec = sharing.decide_sharing(
        EngineSpec(),
        ModelFacts(None, config, int(size.weight_bytes)),
        sharing.Host(1, _GPU_BYTES, os.cpu_count() or 1),
        lambda: sharing.load_of(survey_input(job)),
    )
    if spec.sharers > 1 and size.cache_tokens:
        tokens = spec.args["kv_cache_memory_bytes"] // size.cache_bytes_per_token
        arguments["num_gpu_blocks_override"] = tokens // _BLOCK_TOKENS
    arguments["additional_config"] = arguments["additional_config"] | {"shares_device": True}
    return {"replicas": spec.sharers, "args": arguments}


def real_arguments(step_log: Path) -> dict[str, Any]:
    return {
        "distributed_executor_backend": "benchmarks.gpu.accelerator.Real",
        "additional_config": {"step_log": str(step_log)},
    }
