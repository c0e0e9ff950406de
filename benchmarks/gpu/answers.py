"""What the simulated accelerator answers.

An answer is a function of the prompt's token ids, the adapter and the sampling parameters. Two
runners therefore agree only if they tokenize, set parameters and detokenize alike.
"""

import math
import random
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

_MIN_LOGPROBS = 20
_VECTORS = 4093


class Request(NamedTuple):
    length: int
    seed: int
    wants_logprobs: bool
    allowed: list[int] | None
    candidates: list[int] | None  # whose log-probabilities it asks for
    scored: list[int] | None  # its prompt, if it asks for that one's
    prompt_seed: int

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
            settings += (zlib.crc32(repr(pooling.extra_kwargs or None).encode()),)  # a pair's joint
        ids = new.prompt_token_ids
        wants_logprobs = sampling is not None and sampling.num_logprobs is not None
        allowed = sampling and sampling.allowed_token_ids
        candidates = sampling and sampling.logprob_token_ids
        scored = ids if sampling and sampling.prompt_logprobs is not None else None
        own = hash(tuple(ids)) if candidates else 0
        return cls(
            len(ids), hash((tuple(ids), settings)), wants_logprobs, allowed, candidates, scored, own
        )


def natural_length(seed: int, median: int) -> int:
    """Returns where an answer ends by itself: heavy-tailed, and not to be told from its prompt."""
    return max(8, round(random.Random(seed).lognormvariate(math.log(median), 0.8)))


def token(seed: int, vocabulary: int, allowed: list[int] | None, mask: np.ndarray | None) -> int:
    """Picks any token, or one that is allowed. A list and an equal bit mask give the same one.

    A mask may allow most of the vocabulary, so one of its 32-bit words is picked first.
    """
    if mask is not None:
        words = mask.nonzero()[0]
        word = int(words[seed % len(words)])
        bits = int(mask[word])
        tokens = [32 * word + bit for bit in range(32) if bits >> bit & 1]
    elif allowed:
        words = sorted({one // 32 for one in allowed})
        word = words[seed % len(words)]
        tokens = sorted(one for one in allowed if one // 32 == word)
    else:
        return seed % vocabulary
    return min(tokens[seed // len(words) % len(tokens)], vocabulary - 1)


def logprobs(sampled: list[list[int]], vocabulary: int, requests: list[Request]) -> Any:
    """Each row has the sampled token, and then the likeliest ones, of which it is the first."""
    width = max(_MIN_LOGPROBS, *(len(request.candidates or ()) for request in requests))
    ranks = np.maximum(0, np.arange(-1, width))
    tokens = np.array([found[0] if found else 0 for found in sampled])[:, None]
    values = -(ranks + 1 + tokens % 7 / 8).astype(np.float32)
    ids = (tokens + ranks) % vocabulary
    for row, request in enumerate(requests):
        if request.candidates:
            columns = slice(1, len(request.candidates) + 1)
            ids[row, columns] = request.candidates
            values[row, columns] = _peaked(request.prompt_seed, request.candidates)
    return LogprobsLists(ids, values, np.ones(len(sampled), np.int64))


def _peaked(seed: int, candidates: list[int]) -> list[float]:
    """One candidate has 0.9. Each next one is 12 to 400 times less likely, by the prompt."""
    gap = 2.5 + seed % 8 / 2
    ranked = sorted(candidates, key=lambda candidate: hash((seed, candidate)))
    values = {candidate: -0.1 - gap * rank for rank, candidate in enumerate(ranked)}
    return [values[candidate] for candidate in candidates]


def prompt_logprobs(prompt: list[int]) -> Any:
    ids = torch.tensor(prompt[1:])[:, None]
    return LogprobsTensors(ids, -1 - ids % 7 / 8, torch.ones(len(ids), dtype=torch.int64))


_noise = torch.rand(_VECTORS + 8192, generator=torch.Generator().manual_seed(0))


def vectors(seeds: list[int | None], width: int) -> list[torch.Tensor | None]:
    """Each vector is a stretch of one long row of noise, which its seed picks."""
    starts = torch.tensor([(seed or 0) % _VECTORS for seed in seeds])
    rows = _noise.unfold(0, width, 1)[starts].unbind()
    return [None if seed is None else row for seed, row in zip(seeds, rows, strict=True)]
