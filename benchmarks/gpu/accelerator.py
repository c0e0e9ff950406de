"""vLLM executors that log each step: one simulates an H100, and one runs the real model.

The simulated one has no worker and computes nothing. Everything above it is vLLM's own: the
scheduler, the cache, the grammars, the tokenizer and the serving code.

Both are set up through vLLM's `additional_config`; see `benchmarks.gpu.settings`.
"""

import fcntl
import json
import os
import time
from concurrent.futures import Future
from typing import Any

import torch
from vllm.v1.executor.abstract import Executor
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from benchmarks.gpu import answers
from benchmarks.gpu.settings import MODELS

# The host prepares a step while the device runs the last, so this much of its work is hidden.
_OVERLAP_S = 0.001


class _StepLog:
    """Writes a line of JSON for each step: its start, its length and its tokens.

    Two more counts follow: the tokens that it generates, and those that it computes again.
    """

    def __init__(self, path: str) -> None:
        self._file = open(path, "a", buffering=1)  # noqa: SIM115

    def add(self, start: float, seconds: float, tokens: int, made: int = 0, again: int = 0) -> None:
        self._file.write(json.dumps([start, seconds, tokens, made, again]) + "\n")


class _Device:
    """Lets the engines that are on one simulated device take turns on it."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT)

    def book(self, earliest: float, seconds: float) -> float:
        """Returns when the step starts."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        start = max(earliest, float(os.pread(self._file, 32, 0) or 0))
        os.pwrite(self._file, f"{start + seconds:32.6f}".encode(), 0)
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return start


class Real(UniProcExecutor):
    """Runs the model as vLLM would. A step's length is not known, and is logged as zero."""

    def _init_executor(self) -> None:
        super()._init_executor()
        self._log = _StepLog(self.vllm_config.additional_config["step_log"])

    def execute_model(self, step: Any, non_block: bool = False) -> Any:
        if step.total_num_scheduled_tokens:
            self._log.add(time.time(), 0, step.total_num_scheduled_tokens)
        return super().execute_model(step, non_block)


class Simulated(Executor):
    """Takes as long over a step as an H100 would, and answers from a hash of the request."""

    def _init_executor(self) -> None:
        options = self.vllm_config.additional_config
        self._model = MODELS[options["simulated_model"]]
        self._log = _StepLog(options["step_log"])
        self._pools = self.model_config.runner_type == "pooling"
        self._task, self._width = "embed" if self._pools else "generate", self._model.width
        if self.model_config.architecture.endswith("ForSequenceClassification"):
            self._task, self._width = "classify", self.model_config.hf_config.num_labels
        self._vocabulary = self.model_config.get_vocab_size()
        self._end_of_answer = getattr(self.model_config.hf_config, "eos_token_id", None)
        self._requests: dict[str, answers.Request] = {}
        self._due: dict[str, int | None] = {}  # the step's requests, with the seeds of their output
        self._busy_until = 0.0
        own = "" if options.get("shares_device") else f".{os.getpid()}"
        self._device = _Device(f"{options['step_log']}.device{own}")
        self._median_answer = options.get("median_answer")
        self._ends: dict[str, int] = {}  # the position at which each answer ends by itself
        self._reached: dict[str, int] = {}  # the furthest that each request has been computed
        self._ending: set[str] = set()
        self._again = 0

    def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """Answers what the engine asks of its workers as it starts."""
        if method in ("get_kv_cache_spec", "get_kv_cache_layer_configs"):
            return [{} if self._pools else {"layer": self._cache_layer(method)}]
        replies = {
            "get_supported_tasks": [(self._task,)],
            "get_supported_kv_cache_layouts": [["LBNHC"]],
            "determine_available_memory": [1 << 40],  # num_gpu_blocks_override sets the real size
            "add_lora": [True],
        }
        return replies.get(method, [])

    def check_health(self) -> None:
        pass

    def execute_model(self, step: Any, non_block: bool = False) -> Any:
        for id_ in step.finished_req_ids:
            self._requests.pop(id_, None)
        if not step.total_num_scheduled_tokens:
            return _given(EMPTY_MODEL_RUNNER_OUTPUT, non_block)
        self._wait(step.total_num_scheduled_tokens, self._advance(step))
        if not self._pools:
            return _given(None, non_block)  # the engine now asks for tokens, with its grammars
        output = self._empty_output()
        output.pooler_output = answers.vectors(list(self._due.values()), self._width)
        return _given(output, non_block)

    def sample_tokens(self, grammars: Any, non_block: bool = False) -> Any:
        masks = {}
        if grammars:
            ids = grammars.structured_output_request_ids
            masks = dict(zip(ids, grammars.grammar_bitmask, strict=False))
        output = self._empty_output()
        output.sampled_token_ids = [
            []
            if seed is None
            else [
                answers.token(seed, self._vocabulary, self._requests[id_].allowed, masks.get(id_))
            ]
            for id_, seed in self._due.items()
        ]
        for id_ in self._ending:
            output.sampled_token_ids[list(self._due).index(id_)] = [self._end_of_answer]
        requests = [self._requests[id_] for id_ in self._due]
        if any(request.wants_logprobs for request in requests):
            output.logprobs = answers.logprobs(output.sampled_token_ids, self._vocabulary, requests)
        for (id_, seed), request in zip(self._due.items(), requests, strict=True):
            if request.scored and seed is not None:
                output.prompt_logprobs_dict[id_] = answers.prompt_logprobs(request.scored)
        return _given(output, non_block)

    def _advance(self, step: Any) -> int:
        """Notes which requests are due an output. Returns the tokens of context that are read."""
        old = step.scheduled_cached_reqs
        computed = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        answered = dict(zip(old.req_ids, old.num_output_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            self._requests[new.req_id] = request = answers.Request.of(new)
            computed[new.req_id] = new.num_computed_tokens
            # A request that was preempted may come back as a new one, with its answer so far.
            answered[new.req_id] = max(0, len(new.prefill_token_ids or ()) - request.length)
            if self._median_answer:
                length = answers.natural_length(request.seed, self._median_answer)
                self._ends[new.req_id] = request.length + length
        self._due, self._ending, self._again, context = {}, set(), 0, 0
        for id_, tokens in step.num_scheduled_tokens.items():
            request, end = self._requests[id_], computed[id_] + tokens
            is_due = end >= request.length + answered[id_]
            self._due[id_] = hash((request.seed, end)) if is_due else None
            context += end
            if (reached := self._reached.get(id_, 0)) > computed[id_]:
                self._again += min(end, reached) - computed[id_]
            if end > reached:
                self._reached[id_] = end
            if self._ends and is_due and end >= self._ends[id_]:
                self._ending.add(id_)
        return context

    def _wait(self, tokens: int, context: int) -> None:
        seconds = self._model.step_seconds(tokens, context)
        time.sleep(max(0, self._busy_until - time.time()))
        start = self._device.book(time.time() - _OVERLAP_S, seconds)
        self._busy_until = start + seconds
        made = len(self._due) - list(self._due.values()).count(None)
        self._log.add(start, seconds, tokens, made, self._again)

    def _empty_output(self) -> Any:
        ids = list(self._due)
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # vLLM 0.32
            return ModelRunnerOutput(ids, {id_: n for n, id_ in enumerate(ids)})
        return ModelRunnerOutput(ids)

    def _cache_layer(self, asked: str) -> Any:
        shape = {"num_kv_heads": 1, "head_size": 64, "dtype": torch.bfloat16}
        shape["block_size"] = self.cache_config.block_size
        if asked == "get_kv_cache_spec":  # vLLM 0.32
            from vllm.v1.kv_cache_interface import FullAttentionSpec

            return FullAttentionSpec(**shape)
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        return FullAttentionManager.layer_config(AttentionSpec(**shape))


def _given(value: Any, as_future: bool) -> Any:
    if not as_future:
        return value
    future: Future[Any] = Future()
    future.set_result(value)
    return future
