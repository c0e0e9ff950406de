"""Picks the settings that decide answers. They may not change once a job has results."""

import hashlib
import json
from typing import Any

from batchgen import secrets
from batchgen.spec.job import Job, RequestSpec

# Every other engine argument is taken to be about capacity. No stored job has recorded one that is
# added here, so `state/upgrade.py` must name it too.
DECIDING_ARGS = (
    "chat_template",
    "chat_template_content_format",
    "code_revision",
    "cohere_format",
    "cohere_is_reasoning_model",
    "config_format",
    "convert",
    "default_chat_template_kwargs",
    "default_mm_loras",
    "diffusion_config",
    "dtype",
    "enable_auto_tool_choice",
    "enable_tower_connector_lora",
    "exclude_tools_when_tool_choice_none",
    "generation_config",
    "hf_config_path",
    "hf_overrides",
    "interleave_mm_strings",
    "io_processor_plugin",
    "kv_cache_dtype",
    "kv_cache_dtype_skip_layers",
    "logits_processors",
    "logprobs_mode",
    "lora_dtype",
    "lora_target_modules",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "model_class_overrides",
    "model_weights",
    "override_generation_config",
    "pooler_config",
    "quantization",
    "quantization_config",
    "reasoning_config",
    "reasoning_parser",
    "response_role",
    "return_tokens_as_token_ids",
    "runner",
    "seed",
    "structured_outputs_config",
    "tokenizer",
    "tokenizer_mode",
    "tokenizer_revision",
    "tool_call_parser",
    "tool_strict_level",
    "video_pruning_method",
    "video_pruning_rate",
    "watermark_config",
)
_NOT_AS_THEY_ARE = ("params", "program_source", "program_timeout_s", "program_max_requests")
_MAY_HOLD_SECRETS = ("input.where", "engine.args.")
PROGRAM_KEYS = ("request.program", "request.program's code")


def fingerprint(job: Job) -> dict[str, Any]:
    """Returns key paths and values. Defaults are left out, so that new keys break no old job."""
    settings: dict[str, Any] = {"model.name": job.model.name}
    if job.model.revision not in (None, "main"):
        settings["model.revision"] = job.model.revision
    settings |= {f"model.adapters.{name}": path for name, path in job.model.adapters.items()}
    for key, field in RequestSpec.model_fields.items():
        if key not in _NOT_AS_THEY_ARE and getattr(job.request, key) != field.default:
            settings[f"request.{key}"] = getattr(job.request, key)
    if job.request.program_source:
        settings[PROGRAM_KEYS[1]] = job.request.program_source.digest
    settings |= {f"request.params.{key}": value for key, value in job.request.plain_params.items()}
    if job.input.id_column is not None:
        settings["input.id_column"] = job.input.id_column
    if job.input.where is not None:
        settings["input.where"] = job.input.where
    if job.input.sheet is not None:
        settings["input.sheet"] = job.input.sheet
    if job.input.each is not None:
        settings["input.each"] = job.input.each
    for key, section in (("chunk", job.input.chunk), ("sample", job.input.sample)):
        if section:
            settings[f"input.{key}"] = section.model_dump(exclude_none=True)
    if job.input.keep is not None:
        settings["input.keep"] = sorted(job.input.keep)
    args = job.engine.args
    settings |= {f"engine.args.{key}": args[key] for key in DECIDING_ARGS if key in args}
    return dict(json.loads(json.dumps(settings)))


def as_written(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with `${NAME}` in place of each variable's value, fit to be stored."""
    return {
        key: secrets.as_written(value) if key.startswith(_MAY_HOLD_SECRETS) else value
        for key, value in settings.items()
    }


def digest_of(value: Any) -> str:
    """Jobs store these, so the method cannot change."""
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest_of_text(text: str) -> str:
    """Leaves credentials out, so that one may be renewed."""
    return hashlib.sha256(secrets.redact(text).encode(errors="replace")).hexdigest()[:16]


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    keys = sorted(then.keys() | now.keys())
    return [difference(key, then, now) for key in keys if then.get(key, ...) != now.get(key, ...)]


def difference(key: str, then: dict[str, Any], now: dict[str, Any]) -> str:
    """Describes the change of a setting. Both sides are as they were written."""
    if then.get(key, ...) == now.get(key, ...):
        return f"{key}: a variable in it has another value"
    return f"{key}: {_shown(then, key)} then, {_shown(now, key)} now"


def _shown(settings: dict[str, Any], key: str) -> str:
    text = json.dumps(settings[key], ensure_ascii=False) if key in settings else "not set"
    return text if len(text) <= 100 else f"{text[:97]}..."
