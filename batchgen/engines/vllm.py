"""vLLM in this process: its own OpenAI serving objects, over one AsyncLLM."""

import argparse
import asyncio
import dataclasses
import json
import os
from typing import Any, NoReturn

import msgspec
import pydantic
from starlette.datastructures import State
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.run_batch import make_arg_parser
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.entrypoints.pooling.embed.protocol import EmbeddingRequest
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from batchgen.engines import models, vllm_settings
from batchgen.engines.base import Engine, EngineConfig, EngineDied, Misconfigured
from batchgen.engines.processes import OutputTail
from batchgen.engines.replies import classify
from batchgen.errors import BatchgenError, UsageError, describe, suggest
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Request

_REQUEST_TYPES = {
    "chat": pydantic.TypeAdapter(ChatCompletionRequest),
    "completion": pydantic.TypeAdapter(CompletionRequest),
    "embedding": pydantic.TypeAdapter(EmbeddingRequest),
}


class _OpenEndedCompletion(CompletionRequest):  # type: ignore[misc]
    """Its `max_tokens` is a ceiling, which a long prompt may eat into."""

    def build_tok_params(self, model_config: Any) -> Any:
        return dataclasses.replace(super().build_tok_params(model_config), max_output_tokens=0)


class _Activity(StatLoggerBase):  # type: ignore[misc]
    """Hears of every engine step."""

    def __init__(self) -> None:
        self.steps = self.running = 0
        self._cache_usage = 0.0

    def record(self, scheduler_stats: Any, iteration_stats: Any, *args: Any, **kwargs: Any) -> None:
        # A chunk of a long prompt gives no output, but it does fill the cache.
        usage = scheduler_stats.kv_cache_usage if scheduler_stats else self._cache_usage
        self.steps += iteration_stats is not None or usage != self._cache_usage
        self._cache_usage = usage
        if scheduler_stats:
            self.running = scheduler_stats.num_running_reqs

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine(Engine):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._llm: Any = None
        self._activity = _Activity()
        self._output = OutputTail()

    async def start(self) -> None:
        state = State()
        try:
            args = await asyncio.to_thread(self._load)
            await init_app_state(self._llm, state, args, await self._llm.get_supported_tasks())
        except BatchgenError:
            raise
        except Exception as error:
            await asyncio.sleep(0.2)  # for its processes' last lines to be read
            cause = f"\n  {describe(error)}"
            if "root cause" in cause:
                cause = self._output.cause() or cause
            # Two replicas on one node picked the same port; the next try picks anew.
            kind = EngineDied if "address already in use" in cause.lower() else Misconfigured
            raise kind(f"vLLM did not start:{cause}\n{vllm_settings.advice(cause)}") from None
        chat = getattr(state, "openai_serving_chat", None)
        completion = getattr(state, "openai_serving_completion", None)
        self._handlers = {
            "chat": chat and chat.create_chat_completion,
            "completion": completion and completion.create_completion,
            "embedding": getattr(state, "serving_embedding", None),
        }

    async def send(self, request: Request) -> JsonObject:
        if not (handler := self._handlers[request.kind]):
            able = " or ".join(kind for kind, found in self._handlers.items() if found)
            raise InvalidRecord(f"This model cannot do the {request.kind} task, only {able}.")
        try:
            reply = await handler(self._validate(request))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise InvalidRecord(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        except Exception as error:
            reply = create_error_response(error)
        if problem := getattr(reply, "error", None):
            if self._llm.errored:
                raise EngineDied(f"vLLM's engine died.{self._output.cause()}")
            raise classify(problem.code, problem.message, problem.type)
        if isinstance(reply, pydantic.BaseModel):
            return reply.model_dump(mode="json")
        if not hasattr(reply, "body"):
            raise InvalidRecord("Answers that are streamed as bytes are not supported.")
        return dict(msgspec.json.decode(reply.body))

    async def stop(self) -> None:
        if self._llm:
            await asyncio.to_thread(self._llm.shutdown, 0)

    def capacity(self) -> int:
        """Whatever runs now, and a full batch waiting behind it."""
        wanted = self._activity.running + int(self._llm.scheduler_config.max_num_seqs)
        return min(wanted, self.config.engine.max_concurrency or wanted)

    def progress(self) -> int:
        return self._activity.steps

    def _validate(self, request: Request) -> Any:
        if request.kind == "completion" and request.body.get("max_tokens") is None:
            # vLLM would read even a null as 16.
            ceiling = {"max_tokens": self._llm.model_config.max_model_len}
            return _OpenEndedCompletion.model_validate(request.body | ceiling)
        return _REQUEST_TYPES[request.kind].validate_python(request.body)

    def _load(self) -> argparse.Namespace:
        job = self.config.job
        if devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
            # Replicas that compile into one folder at the same time spoil each other's files.
            root = models.cache_folder() / f"vllm-gpu-{devices.partition(',')[0]}"
            os.environ.setdefault("VLLM_CACHE_ROOT", str(root))
        with self._output.inherited():
            model = models.local_copy(job.model.name, job)
            args = _parse(
                vllm_settings.engine_arguments(self.config, model, current_platform.is_cpu())
            )
            if current_platform.is_cpu() and args.enforce_eager:
                # Else the first sampled request stops the engine while it compiles C++.
                os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
            args.lora_modules = [
                LoRAModulePath(name, models.local_copy(path, job))
                for name, path in job.model.adapters.items()
            ]
            # This context gives vLLM's batch sizes for throughput, not its server's for latency.
            context = UsageContext.LLM_CLASS
            self._llm = AsyncLLM.from_vllm_config(
                AsyncEngineArgs.from_cli_args(args).create_engine_config(context),
                usage_context=context,
                stat_loggers=[lambda *_, **__: self._activity],
                disable_log_stats=True,
            )
        return args


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"engine.args: {message}")


def _parse(arguments: dict[str, Any]) -> argparse.Namespace:
    """Through vLLM's own parser, so that values mean what they mean to `vllm serve`."""
    parser = make_arg_parser(_Parser())
    actions = {action.dest: action for action in parser._actions}
    words, switches = ["-i", "unused", "-o", "unused"], {}
    for name, value in arguments.items():
        if name not in actions:
            raise UsageError(f"engine.args.{name} is not a vLLM argument.{suggest(name, actions)}")
        if actions[name].nargs == 0:
            switches[name] = str(value).lower() in ("true", "yes", "on", "1")
        elif value is not None:
            several = isinstance(value, list) and actions[name].nargs in ("+", "*")
            items = value if several else [value]
            words.append(f"--{name.replace('_', '-')}")
            words += [item if isinstance(item, str) else json.dumps(item) for item in items]
    args: argparse.Namespace = parser.parse_args(words)
    vars(args).update(switches)
    return args
