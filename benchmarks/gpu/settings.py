"""The simulated models, and the arguments that put vLLM on an accelerator that logs its steps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

# What an H100 sustains in bfloat16, and what a step costs it however small.
_FLOPS, _BYTES_PER_S, _STEP_S = 550e12, 2.7e12, 0.0005
_BLOCK_TOKENS = 16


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
    "1B": Model(0.97e9, 2.5e9, 32_768, 2_000_000, 2048),
    "110M": Model(85e6, 0.17e9, 0, 0, 768),
}


def simulated_arguments(model: str, step_log: Path) -> dict[str, Any]:
    """The batch sizes are those that vLLM picks for an H100."""
    arguments = {
        "distributed_executor_backend": "benchmarks.gpu.accelerator.Simulated",
        "additional_config": {"simulated_model": model, "step_log": str(step_log)},
        "enforce_eager": True,
        "max_num_seqs": 1024,
        "max_num_batched_tokens": 16384,
        "block_size": _BLOCK_TOKENS,
        "watermark": 0,  # vLLM's default; on a CPU, batchgen's own is higher
    }
    blocks = MODELS[model].cache_tokens // _BLOCK_TOKENS
    return arguments | ({"num_gpu_blocks_override": blocks} if blocks else {})


def real_arguments(step_log: Path) -> dict[str, Any]:
    return {
        "distributed_executor_backend": "benchmarks.gpu.accelerator.Real",
        "additional_config": {"step_log": str(step_log)},
    }
