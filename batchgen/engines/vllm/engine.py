"""Runs one AsyncLLM in this process, fed by the direct path or by vLLM's own serving code."""

import argparse
import asyncio
import json
import logging
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import psutil
from starlette.datastructures import State
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.run_batch import make_arg_parser
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from batchgen.engines import hub_retries, models
from batchgen.engines.base import Engine, EngineConfig, EngineDied, Misconfigured, TryAgain
from batchgen.engines.output_tail import OutputTail
from batchgen.engines.vllm import launch as vllm_launch
from batchgen.engines.vllm import settings as vllm_settings
from batchgen.engines.vllm.admission import Admission, claim_of
from batchgen.engines.vllm.serving import Serving
from batchgen.errors import BatchgenError, UsageError, describe, suggest
from batchgen.jsontext import JsonObject
from batchgen.processes import end_processes
from batchgen.records import Request

if TYPE_CHECKING:
    from batchgen.engines.vllm.direct.path import DirectPath

# How long a dead process's last lines may take to be read.
_LAST_LINES_S = 0.2

log = logging.getLogger(__name__)


class _Activity(StatLoggerBase):  # type: ignore[misc]
    """Keeps the counts of one data-parallel rank. vLLM calls `record` after each step."""

    def __init__(self) -> None:
        self.steps = 0
        self.running = 0
        self.waiting = 0
        self.recomputed_tokens = 0
        self.admission: Admission | None = None
        self._cache_usage = 0.0

    def record(self, scheduler_stats: Any, iteration_stats: Any, *args: Any, **kwargs: Any) -> None:
        usage = scheduler_stats.kv_cache_usage if scheduler_stats else self._cache_usage
        # A chunk of a long prompt gives no output, but it does fill the cache.
        if iteration_stats is not None or usage != self._cache_usage:
            self.steps += 1
        self._cache_usage = usage
        if scheduler_stats:
            self.running = scheduler_stats.num_running_reqs
            self.waiting = scheduler_stats.num_waiting_reqs
            cache = scheduler_stats.prefix_cache_stats
            self.recomputed_tokens += cache.preempted_queries - cache.preempted_hits
            if self.admission:
                self.admission.note_step(self.running, usage)

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine(Engine):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._llm: Any = None
        self._ranks = [_Activity() for _ in range(config.engine.data_parallel_size)]
        self._output = OutputTail()
        self._direct: DirectPath | None = None
        self._admission: Admission | None = None
        self._processes: list[psutil.Process] = []

    async def start(self) -> None:
        state = State()
        try:
            args = await asyncio.to_thread(self._load)
            await init_app_state(self._llm, state, args, await self._llm.get_supported_tasks())
        except BatchgenError:
            raise
        except Exception as error:
            await asyncio.sleep(_LAST_LINES_S)
            raise self._start_error(error) from None
        self._batch_size = int(self._llm.scheduler_config.max_num_seqs)
        self._serving = Serving(state, self._llm.model_config.max_model_len)
        cache_tokens = self.cache_tokens()
        if cache_tokens and len(self._ranks) == 1:
            self._admission = Admission(cache_tokens, self._batch_size)
            self._ranks[0].admission = self._admission
        if self.config.job.optimize.direct and vllm_settings.is_known_release():
            self._open_direct_path()

    async def send(self, request: Request) -> JsonObject:
        admission = self._admission
        claim = None
        if admission:
            claim = claim_of(request, self._llm.model_config.max_model_len)
        try:
            if admission and claim:
                await admission.enter(claim)
            response = None
            if self._direct:
                response = await self._direct.send(request)
            if not response:
                response = await self._serving.send(request)
            if request.kind == "classify":
                response["labels"] = models.labels_in(vars(self._llm.model_config.hf_config))
            return response
        except Exception:
            if self._llm.errored:
                await asyncio.sleep(_LAST_LINES_S)
                raise EngineDied(f"vLLM's engine died.{self._output.cause()}") from None
            raise
        finally:
            if admission and claim:
                admission.leave(claim)

    async def stop(self) -> None:
        if self._direct:
            self._direct.close()
        try:
            if self._llm:
                await asyncio.to_thread(self._llm.shutdown, 0)
        finally:
            await end_processes(self._processes)

    def capacity(self) -> int:
        """Allows whatever runs now, and a full batch waiting behind it."""
        wanted = sum(rank.running + self._batch_size for rank in self._ranks)
        return min(wanted, self.config.engine.max_concurrency or wanted)

    def progress(self) -> int:
        steps = sum(rank.steps for rank in self._ranks)
        if self._direct:
            steps += self._direct.feed.steps
        return steps

    def queued(self) -> int | None:
        waiting = sum(rank.waiting for rank in self._ranks)
        if self._admission:
            waiting += self._admission.waiting
        # An empty queue shows nothing while `max_concurrency` holds requests back.
        is_held_back = self.capacity() == self.config.engine.max_concurrency
        if is_held_back and not waiting:
            return None
        return waiting

    def cache_tokens(self) -> int | None:
        return getattr(self._llm.vllm_config.cache_config, "kv_cache_size_tokens", None)

    def recomputed_tokens(self) -> int:
        return sum(rank.recomputed_tokens for rank in self._ranks)

    def _start_error(self, error: Exception) -> Exception:
        cause = f"\n  {describe(error)}"
        if "root cause" in cause:  # vLLM only points at what its core has printed
            cause = self._output.cause() or cause
        message = f"vLLM did not start:{cause}\n{vllm_settings.advice(cause)}"
        if hub_retries.is_transient(error) or vllm_settings.is_transient(cause):
            return TryAgain(message)
        return Misconfigured(message)

    def _open_direct_path(self) -> None:
        # It imports names that only the known releases of vLLM have.
        from batchgen.engines.vllm.direct import path

        if reason := path.why_unavailable(self._llm):
            log.warning("Every request goes through vLLM's serving code: %s.", reason)
        else:
            self._direct = path.DirectPath(self._llm, self._serving)

    def _load(self) -> argparse.Namespace:
        job = self.config.job
        with (
            vllm_launch.gpu_start_lock(job.engine),
            self._output.inherited(),
            vllm_launch.forked_core(self.config),
        ):
            model = models.local_copy(job.model.name, job)
            on_cpu = current_platform.is_cpu()
            arguments = vllm_settings.engine_arguments(self.config, model, on_cpu)
            args = _parse(arguments | models.companions(job))
            _load_plugins(args)
            if on_cpu and args.enforce_eager:
                # Otherwise the first sampled request stops the engine while it compiles C++.
                os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
            args.lora_modules = [
                LoRAModulePath(name, models.local_copy(path, job))
                for name, path in job.model.adapters.items()
            ]
            # This context gives vLLM's batch sizes for throughput, not its server's for latency.
            context = UsageContext.LLM_CLASS
            engine_config = AsyncEngineArgs.from_cli_args(args).create_engine_config(context)
            self._llm = AsyncLLM.from_vllm_config(
                engine_config,
                usage_context=context,
                stat_loggers=[lambda vllm_config, engine_index: self._ranks[engine_index]],
                disable_log_stats=True,
            )
        self._processes = _processes_of(self._llm)
        return args


def _processes_of(llm: Any) -> list[psutil.Process]:
    """Returns vLLM's cores and their workers. Once a core has died, its workers cannot be found."""
    processes = []
    with suppress(AttributeError, psutil.NoSuchProcess):  # cores that Ray runs are Ray's to end
        for process in llm.engine_core.resources.engine_manager.processes:
            core = psutil.Process(process.pid)
            processes += [core, *core.children(recursive=True)]
    return processes


def _load_plugins(args: argparse.Namespace) -> None:
    """vLLM leaves the loading to its launchers. It would only log that a file is missing."""
    for name, load in (
        ("tool_parser_plugin", ToolParserManager.import_tool_parser),
        ("reasoning_parser_plugin", ReasoningParserManager.import_reasoning_parser),
    ):
        if plugin := getattr(args, name):
            if plugin.endswith(".py") and not os.path.isfile(plugin):
                raise UsageError(f"engine.args.{name}: {plugin} is missing. Every node needs it.")
            load(plugin)


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"engine.args: {message}")


def _parse(arguments: dict[str, Any]) -> argparse.Namespace:
    """Uses vLLM's own parser, so that values mean what they mean to `vllm serve`."""
    parser = make_arg_parser(_Parser())
    actions = {action.dest: action for action in parser._actions}
    words = ["-i", "unused", "-o", "unused"]  # the parser is run_batch's, which requires these
    switches = {}  # options that take no value, and so cannot all be turned off by a word
    for name, value in arguments.items():
        if name not in actions:
            raise UsageError(f"engine.args.{name} is not a vLLM argument.{suggest(name, actions)}")
        nargs = actions[name].nargs
        if nargs == 0:
            switches[name] = str(value).lower() in ("true", "yes", "on", "1")
        elif value is not None:
            is_several = isinstance(value, list) and nargs in ("+", "*")
            items = value if is_several else [value]
            words.append(f"--{name.replace('_', '-')}")
            words += [item if isinstance(item, str) else json.dumps(item) for item in items]
    args: argparse.Namespace = parser.parse_args(words)
    vars(args).update(switches)
    return args
