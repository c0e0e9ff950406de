"""What the simulated accelerator answers.

An answer is a function of the prompt's token ids, the adapter and the sampling parameters. Two
runners therefore agree only if they tokenize, set parameters and detokenize alike.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists

_MOST_LOGPROBS = 20
_VECTORS = 4093


class Request(NamedTuple):
    length: int
    seed: int
    wants_logprobs: bool
    allowed: list[int] | None

    @classmethod
    def of(cls, new: Any) -> "Request":
        adapter = new.lora_request and zlib.crc32(new.lora_request.lora_name.encode())
        settings: tuple[Any, ...] = (adapter or 0,)
        if sampling := new.sampling_params:
            settings += (
                *(sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p),
                *(sampling.presence_penalty, sampling.frequency_penalty),
                *(sampling.repetition_penalty, sampling.min_tokens, sampling.seed or 0),
                tuple((sampling.logit_bias or {}).items()),
                tuple(map(tuple, sampling.bad_words_token_ids or ())),
            )
        else:
            pooling = new.pooling_params
            settings += (pooling.dimensions or 0, bool(pooling.use_activation))
        ids = new.prompt_token_ids
        wants_logprobs = sampling is not None and sampling.logprobs is not None
        allowed = sampling and sampling.allowed_token_ids
        return cls(len(ids), hash((tuple(ids), settings)), wants_logprobs, allowed)


def token(seed: int, choices: Sequence[int], mask: np.ndarray | None) -> int:
    """Picks any of the choices, or one of those that a grammar's bit mask allows."""
    if mask is None:
        return choices[seed % len(choices)]
    words = mask.nonzero()[0]
    word = int(words[seed % len(words)])
    bits = int(mask[word])
    allowed = [bit for bit in range(32) if bits >> bit & 1]
    return min(32 * word + allowed[seed // len(words) % len(allowed)], choices[-1])


def logprobs(sampled: list[list[int]], vocabulary: int) -> Any:
    """Each row has the sampled token, and then the likeliest ones, of which it is the first."""
    ranks = np.maximum(0, np.arange(-1, _MOST_LOGPROBS))
    tokens = np.array([found[0] if found else 0 for found in sampled])[:, None]
    values = -(ranks + 1 + tokens % 7 / 8).astype(np.float32)
    return LogprobsLists((tokens + ranks) % vocabulary, values, np.ones(len(sampled), np.int64))


_noise = torch.rand(_VECTORS + 8192, generator=torch.Generator().manual_seed(0))


def vectors(seeds: list[int | None], width: int) -> list[torch.Tensor | None]:
    """Each vector is a stretch of one long row of noise, which its seed picks."""
    starts = torch.tensor([(seed or 0) % _VECTORS for seed in seeds])
    rows = _noise.unfold(0, width, 1)[starts].unbind()
    return [None if seed is None else row for seed, row in zip(seeds, rows, strict=True)]
