"""Hands requests to vLLM's core, and takes their outputs before AsyncLLM would handle each token.

This is the only code that goes below AsyncLLM's own methods. Other requests pass as usual.
"""

import asyncio
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
import zmq
from vllm.v1.engine import FinishReason

_MORE = int(zmq.SNDMORE)
_ANSWERED = (FinishReason.STOP, FinishReason.LENGTH, FinishReason.REPETITION)


@dataclass(slots=True)
class Sequence:
    """Holds what the engine has given for one request."""

    ended: "asyncio.Future[bool]"
    watcher: Any = None  # sees tokens as they come, and ends the answer at a stop string or label
    tokens: list[int] = field(default_factory=list)
    prefill: Any = None
    finish_reason: Any = None
    stop_reason: int | str | None = None
    vector: Any = None  # a NumPy array, unless the engine's output is not one finite vector
    logprobs: Any = None  # of its last token
    prompt_logprobs: Any = None


class Feed:
    def __init__(self, llm: Any) -> None:
        self._llm, self._core = llm, llm.engine_core
        self._running: dict[str, Sequence] = {}
        self.steps = 0
        self._socket: Any = zmq.Socket.shadow(self._core.input_socket)
        self._sent: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sent.set_result(None)
        self._core._send_input_message = self._send
        self._next_outputs = self._core.get_output_async
        self._core.get_output_async = self._take_own_outputs
        llm._run_output_handler()
        llm.output_handler.add_done_callback(self._give_up)

    async def run(self, request: Any, watcher: Any = None) -> Sequence | None:
        """Returns None if the engine died, or ended the request with an error."""
        if self._llm.errored:
            return None
        sequence = Sequence(asyncio.get_running_loop().create_future(), watcher)
        self._running[request.request_id] = sequence
        try:
            await self._core.add_request_async(request)
            return sequence if await sequence.ended else None
        finally:
            if self._running.pop(request.request_id, None):
                await self._core.abort_requests_async([request.request_id])

    def close(self) -> None:
        """Spares the log an error about the core's end."""
        self._llm.output_handler.cancel()

    def _send(self, frames: tuple[Any, ...], engine: bytes) -> "asyncio.Future[None]":
        """The socket's queue has no bound, so a send never waits, and needs no new future."""
        self._core.ensure_alive()
        for frame in (engine, *frames[:-1]):
            self._socket.send(frame, _MORE)
        self._socket.send(frames[-1])
        return self._sent

    async def _take_own_outputs(self) -> Any:
        step = await self._next_outputs()
        running, others, stopped, pooled = self._running, [], [], []
        for output in step.outputs:
            if (sequence := running.get(output.request_id)) is None:
                others.append(output)
                continue
            sequence.tokens += output.new_token_ids
            sequence.prefill = sequence.prefill or output.prefill_stats
            reason, stop = output.finish_reason, output.stop_reason
            if sequence.watcher:
                found = sequence.watcher.update(output.new_token_ids, reason == FinishReason.STOP)
                if found:
                    stopped += [output.request_id] * (reason is None)
                    reason, stop = FinishReason.STOP, found
            if reason is not None:
                del running[output.request_id]
                sequence.finish_reason, sequence.stop_reason = reason, stop
                sequence.logprobs = output.new_logprobs
                sequence.prompt_logprobs = output.new_prompt_logprobs_tensors
                if output.pooling_output is not None:
                    pooled.append((sequence, output.pooling_output))
                if not sequence.ended.done():
                    sequence.ended.set_result(reason in _ANSWERED)
        _set_vectors(pooled)
        self.steps += len(others) < len(step.outputs)
        step.outputs = others
        await self._core.abort_requests_async(stopped)
        return step

    def _give_up(self, _: object) -> None:
        while self._running:
            _, sequence = self._running.popitem()
            if not sequence.ended.done():
                sequence.ended.set_result(False)


def _set_vectors(pooled: list[tuple[Sequence, Any]]) -> None:
    """Converts and checks a step's tensors together."""
    for shape, alike in groupby(pooled, lambda pair: pair[1].shape):
        if len(shape) == 1:
            sequences, tensors = zip(*alike, strict=True)
            rows = torch.stack(tensors).float().numpy()
            for at in np.isfinite(rows).all(axis=1).nonzero()[0].tolist():
                sequences[at].vector = rows[at]
