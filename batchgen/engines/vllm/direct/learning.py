"""Learns a shape from vLLM's own serving code, by giving it a sample and no engine.

A shape is what requests have in common; see `shapes.py`. What the serving code would have sent, and
the response that it builds, are the pattern for every record of the shape. So vLLM checks and
interprets the parameters once, and batchgen never does.
"""

import copy
import inspect
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.outputs import CompletionOutput, PoolingOutput, PoolingRequestOutput, RequestOutput
from vllm.renderers.hf import (
    resolve_chat_template,
    resolve_chat_template_content_format,
    resolve_chat_template_kwargs,
)

from batchgen.engines.vllm.direct.choices import Choices
from batchgen.engines.vllm.direct.prompts import PromptFormat
from batchgen.engines.vllm.direct.shapes import PAIRED, POOLED, Shape, has_plain_answer
from batchgen.engines.vllm.serving import Serving
from batchgen.jsontext import JsonObject
from batchgen.records import Request

# Each of these adds something to a response, or to the way that a request is admitted.
_EXTRAS = ("speculative_config", "kv_transfer_config", "ec_transfer_config", "watermark_config")
_NO_LIMIT = 1 << 62

_Render = Callable[[list[Any]], list[str]]


@dataclass(frozen=True)
class Pattern:
    format: PromptFormat
    request: Any  # as vLLM validated and adjusted it
    core_request: Any  # what vLLM would send its core for the sample
    response: JsonObject | None  # the sample's; None where vLLM must build each response
    choices: Choices | None = None  # where an answer may end as soon as its label is decided


async def learn_pattern(llm: Any, serving: Serving, shape: Shape) -> Pattern:
    """Raises if vLLM refuses the shape."""
    fields = shape.fields()
    request = serving.validate(Request(shape.kind, shape.sample_body()))
    handler = copy.copy(serving.handler(shape.kind))
    engine = _RecordingEngine(llm, await llm.get_supported_tasks())
    handler.engine_client = engine
    renderer = _RecordingRenderer(llm.renderer)
    if shape.kind == "chat":
        handler.online_renderer = copy.copy(handler.online_renderer)
        handler.online_renderer.renderer = renderer
    response = await serving.call(shape.kind, handler, request)

    render: _Render | None
    if shape.kind == "chat":
        render = _chat_renderer(llm, renderer.chat_params)
    elif shape.kind in PAIRED:
        render = _pair_renderer(llm, handler.io_processor, request)
    else:
        render = list  # the prompts are texts already
    is_plain = shape.kind in POOLED or (has_plain_answer(fields) and not _adds_extras(llm, handler))
    return Pattern(
        format=_prompt_format(llm, render, _token_limits(llm, request)),
        request=request,
        core_request=engine.core_request,
        response=response if is_plain else None,
    )


def _adds_extras(llm: Any, handler: Any) -> bool:
    """Tells whether the engine's settings make vLLM do more for a request than give its text."""
    if any(getattr(llm.vllm_config, name) for name in _EXTRAS):
        return True
    model = llm.model_config
    if getattr(model, "enable_return_routed_experts", False) or model.is_diffusion:
        return True
    scheduler = llm.scheduler_config
    if scheduler.max_num_queued_reqs or scheduler.max_num_queued_tokens:
        return True
    return bool(handler.enable_per_request_metrics or getattr(handler, "parser_cls", None))


def _token_limits(llm: Any, request: Any) -> Any:
    """In vLLM 0.35, an embedding request starts from the renderer's defaults."""
    if "default_tok_params" in inspect.signature(request.build_tok_params).parameters:
        return request.build_tok_params(llm.model_config, llm.renderer.default_cmpl_tok_params)
    return request.build_tok_params(llm.model_config)


def _prompt_format(llm: Any, render: _Render | None, limits: Any) -> PromptFormat:
    """A prompt that reaches any of vLLM's limits is left for vLLM to cut or refuse."""
    max_input_tokens = limits.max_input_tokens or _NO_LIMIT
    max_tokens = min(llm.model_config.max_model_len, max_input_tokens) - 1
    truncate_at = limits.truncate_prompt_tokens or 0
    if truncate_at > 0:
        max_tokens = min(max_tokens, truncate_at)
    if render and limits.do_lower_case:
        render = _in_lower_case(render)
    return PromptFormat(
        render=render,
        add_special_tokens=limits.add_special_tokens,
        max_chars=max_tokens * llm.renderer.tokenizer.max_chars_per_token,
        max_tokens=max_tokens,
    )


def _in_lower_case(render: _Render) -> _Render:
    def lowered(prompts: list[Any]) -> list[str]:
        return [text.lower() for text in render(prompts)]

    return lowered


def _pair_renderer(llm: Any, processor: Any, request: Any) -> _Render | None:
    """A reranker takes its two texts in a template, concatenated, or as the tokenizer joins them.

    Returns None for the last of these.
    """
    if processor.name != "cross-encoder":
        raise ValueError("the model encodes the two texts apart")
    template = processor.chat_template or getattr(processor, "saved_chat_template", None)
    if not template:
        return None if processor.use_sep_token else _concatenated
    saved_options = getattr(processor, "saved_chat_template_kwargs", {})
    options = saved_options | (request.chat_template_kwargs or {})

    def render(pairs: list[Any]) -> list[str]:
        chats = [
            [{"role": "query", "content": query}, {"role": "document", "content": text}]
            for query, text in pairs
        ]
        apply = llm.renderer.tokenizer.apply_chat_template
        return list(apply(chats, chat_template=template, tokenize=False, **options))

    return render


def _concatenated(pairs: list[Any]) -> list[str]:
    return ["".join(pair) for pair in pairs]


def _chat_renderer(llm: Any, params: Any) -> _Render:
    tokenizer = llm.renderer.tokenizer
    config = llm.model_config
    options = params.get_apply_chat_template_kwargs()
    given_template = options.pop("chat_template", None)
    tools = options.pop("tools", None)
    options.pop("tokenize", None)
    template = resolve_chat_template(tokenizer, given_template, tools, model_config=config)
    options = resolve_chat_template_kwargs(tokenizer, template, options)
    content_format = resolve_chat_template_content_format(
        given_template, tools, params.chat_template_content_format, tokenizer, model_config=config
    )

    def render(chats: list[Any]) -> list[str]:
        if content_format == "openai":  # the template wants each content as a list of parts
            chats = [list(map(_with_parts, chat)) for chat in chats]
        texts: list[str] = tokenizer.apply_chat_template(
            chats, tools=tools, chat_template=template, tokenize=False, **options
        )
        return texts

    return render


def _with_parts(message: JsonObject) -> JsonObject:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


class _RecordingRenderer:
    """Stands in for vLLM's renderer, and keeps the settings that a chat is rendered with."""

    def __init__(self, renderer: Any) -> None:
        self._renderer = renderer
        self.chat_params: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._renderer, name)

    def render_chat_async(self, chats: Any, chat_params: Any, *args: Any, **kwargs: Any) -> Any:
        self.chat_params = chat_params
        return self._renderer.render_chat_async(chats, chat_params, *args, **kwargs)


class _RecordingEngine:
    """Stands in for AsyncLLM. It checks a request as AsyncLLM would, and keeps it unsent."""

    def __init__(self, llm: Any, tasks: Any) -> None:
        self._llm = llm
        self._tasks = tasks
        self.core_request: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    async def generate(
        self, prompt: Any, params: Any, request_id: str, lora_request: Any = None, **_: Any
    ) -> AsyncIterator[Any]:
        ids = self._keep(request_id, prompt, params, lora_request)
        answer = CompletionOutput(
            index=0,
            text="",
            token_ids=[],
            cumulative_logprob=None,
            logprobs=[],
            finish_reason="length",
        )
        yield RequestOutput(
            request_id=request_id,
            prompt="",
            prompt_token_ids=ids,
            prompt_logprobs=None,
            outputs=[answer],
            finished=True,
            num_cached_tokens=0,
            num_cache_creation_tokens=0,
        )

    async def encode(
        self, prompt: Any, pooling_params: Any, request_id: str, lora_request: Any = None, **_: Any
    ) -> AsyncIterator[Any]:
        ids = self._keep(request_id, prompt, pooling_params, lora_request)
        yield PoolingRequestOutput(
            request_id=request_id,
            outputs=PoolingOutput(torch.zeros(1)),
            prompt_token_ids=ids,
            num_cached_tokens=0,
            finished=True,
        )

    def _keep(self, request_id: str, prompt: Any, params: Any, adapter: Any) -> Any:
        """Keeps the request that the core would get, and returns its prompt's token ids."""
        if prompt["type"] != "token":
            raise ValueError(f"the model's input is of type {prompt['type']}")
        self.core_request = self._llm.input_processor.process_inputs(
            request_id, prompt, params, self._tasks, lora_request=adapter
        )
        return self.core_request.prompt_token_ids
