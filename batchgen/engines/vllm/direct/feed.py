"""Hands requests to vLLM's core, and takes their outputs before AsyncLLM would handle each token.

This is the only code that goes below AsyncLLM's own methods. The outputs of requests that came
through vLLM's serving code go on to AsyncLLM as usual.
"""

import asyncio
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
import zmq
from vllm.v1.engine import FinishReason

_SEND_MORE = int(zmq.SNDMORE)
_ANSWERED = (FinishReason.STOP, FinishReason.LENGTH, FinishReason.REPETITION)


@dataclass(slots=True)
class Sequence:
    """Holds what the engine has given for one request."""

    ended: "asyncio.Future[bool]"  # its result is whether the request was answered
    watcher: Any = None  # sees tokens as they come, and ends the answer at a stop string or label
    tokens: list[int] = field(default_factory=list)
    prefill: Any = None  # vLLM's counts of the prompt's cached tokens
    finish_reason: Any = None
    stop_reason: int | str | None = None
    vector: Any = None  # a NumPy array, unless the engine's output is not one finite vector
    logprobs: Any = None  # of its last token
    prompt_logprobs: Any = None


class Feed:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._core = llm.engine_core
        self._running: dict[str, Sequence] = {}
        self.steps = 0
        self._socket: Any = zmq.Socket.shadow(self._core.input_socket)
        self._sent: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sent.set_result(None)
        # Both directions of the core's client are routed through this object.
        self._core._send_input_message = self._send
        self._next_outputs = self._core.get_output_async
        self._core.get_output_async = self._take_own_outputs
        llm._run_output_handler()
        llm.output_handler.add_done_callback(self._fail_all)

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
        """Stops AsyncLLM's output handler, which would log the core's end as an error."""
        self._llm.output_handler.cancel()

    def _send(self, frames: tuple[Any, ...], engine: bytes) -> "asyncio.Future[None]":
        """The socket's queue has no bound, so a send never waits, and needs no new future."""
        self._core.ensure_alive()
        for frame in (engine, *frames[:-1]):
            self._socket.send(frame, _SEND_MORE)
        self._socket.send(frames[-1])
        return self._sent

    async def _take_own_outputs(self) -> Any:
        """Returns the core's next step, without the outputs of the requests that `run` has sent."""
        step = await self._next_outputs()
        running = self._running
        others = []
        to_abort = []  # requests that a watcher has ended, and the core has not
        pooled = []
        for output in step.outputs:
            sequence = running.get(output.request_id)
            if sequence is None:
                others.append(output)
                continue
            sequence.tokens += output.new_token_ids
            sequence.prefill = sequence.prefill or output.prefill_stats
            finish_reason = output.finish_reason
            stop_reason = output.stop_reason
            if sequence.watcher:
                has_stopped = finish_reason == FinishReason.STOP
                stop_text = sequence.watcher.update(output.new_token_ids, has_stopped)
                if stop_text:
                    if finish_reason is None:
                        to_abort.append(output.request_id)
                    finish_reason = FinishReason.STOP
                    stop_reason = stop_text
            if finish_reason is not None:
                del running[output.request_id]
                sequence.finish_reason = finish_reason
                sequence.stop_reason = stop_reason
                sequence.logprobs = output.new_logprobs
                sequence.prompt_logprobs = output.new_prompt_logprobs_tensors
                if output.pooling_output is not None:
                    pooled.append((sequence, output.pooling_output))
                if not sequence.ended.done():
                    sequence.ended.set_result(finish_reason in _ANSWERED)
        _set_vectors(pooled)
        if len(others) < len(step.outputs):
            self.steps += 1
        step.outputs = others
        await self._core.abort_requests_async(to_abort)
        return step

    def _fail_all(self, _: object) -> None:
        """Runs when AsyncLLM's output handler ends, after which no output will come."""
        while self._running:
            _, sequence = self._running.popitem()
            if not sequence.ended.done():
                sequence.ended.set_result(False)


def _set_vectors(pooled: list[tuple[Sequence, Any]]) -> None:
    """Gives each sequence its vector, if that is finite. A step's are converted all at once."""
    for shape, alike in groupby(pooled, lambda pair: pair[1].shape):
        if len(shape) == 1:
            sequences, tensors = zip(*alike, strict=True)
            rows = torch.stack(tensors).float().numpy()
            is_finite = np.isfinite(rows).all(axis=1)
            (finite_rows,) = is_finite.nonzero()
            for index in finite_rows.tolist():
                sequences[index].vector = rows[index]
