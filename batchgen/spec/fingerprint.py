"""Picks the settings that decide answers. They may not change once a job has results."""

import hashlib
import json
from typing import Any

from batchgen import secrets
from batchgen.spec.job import InputSpec, Job, ModelSpec, RequestSpec

# The engine arguments that decide answers. Any other is taken to be about capacity. If you add one,
# name it in `state/upgrade.py` too, since no stored job has recorded it.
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
# Under `request`, the first two are stored in another form, and the others decide no answer.
_SPECIAL_REQUEST_KEYS = ("params", "program_source", "program_timeout_s", "program_max_requests")
_MAY_HOLD_SECRETS = ("input.where", "engine.args.")
_PROGRAM_CODE_KEY = "request.program's code"
PROGRAM_KEYS = ("request.program", _PROGRAM_CODE_KEY)
_NOT_SET = object()  # a setting's value may be None
_MAX_SHOWN_CHARS = 100


def fingerprint(job: Job) -> dict[str, Any]:
    """Returns key paths and values. Defaults are left out, so that new keys break no old job."""
    settings = _model_settings(job.model)
    settings |= _request_settings(job.request)
    settings |= _input_settings(job.input)
    if job.cascade:
        # The audit's promise holds whatever the cheap model's engine does, so that may change.
        for key, value in job.cascade.model_dump(exclude={"engine"}, exclude_none=True).items():
            settings[f"cascade.{key}"] = value
    for key in DECIDING_ARGS:
        if key in job.engine.args:
            settings[f"engine.args.{key}"] = job.engine.args[key]
    return dict(json.loads(json.dumps(settings)))  # as they would be read back from storage


def _model_settings(model: ModelSpec) -> dict[str, Any]:
    settings: dict[str, Any] = {"model.name": model.name}
    if model.revision not in (None, "main"):
        settings["model.revision"] = model.revision
    for name, path in model.adapters.items():
        settings[f"model.adapters.{name}"] = path
    return settings


def _request_settings(request: RequestSpec) -> dict[str, Any]:
    settings = {}
    for key, field in RequestSpec.model_fields.items():
        value = getattr(request, key)
        if key not in _SPECIAL_REQUEST_KEYS and value != field.default:
            settings[f"request.{key}"] = value
    if request.program_source:
        settings[_PROGRAM_CODE_KEY] = request.program_source.digest
    for name, value in request.plain_params.items():
        settings[f"request.params.{name}"] = value
    return settings


def _input_settings(spec: InputSpec) -> dict[str, Any]:
    settings = {}
    for key in ("id_column", "where", "sheet", "each"):
        value = getattr(spec, key)
        if value is not None:
            settings[f"input.{key}"] = value
    if spec.chunk:
        settings["input.chunk"] = spec.chunk.model_dump(exclude_none=True)
    if spec.sample:
        settings["input.sample"] = spec.sample.model_dump(exclude_none=True)
    if spec.keep is not None:
        settings["input.keep"] = sorted(spec.keep)
    return settings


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
    """Describes each setting that has changed."""
    keys = sorted(then.keys() | now.keys())
    return [difference(key, then, now) for key in keys if _differs(key, then, now)]


def difference(key: str, then: dict[str, Any], now: dict[str, Any]) -> str:
    """Describes a setting that is known to have changed. Both sides are as they were written."""
    if not _differs(key, then, now):
        return f"{key}: a variable in it has another value"
    return f"{key}: {_shown(then, key)} then, {_shown(now, key)} now"


def _differs(key: str, then: dict[str, Any], now: dict[str, Any]) -> bool:
    return bool(then.get(key, _NOT_SET) != now.get(key, _NOT_SET))


def _shown(settings: dict[str, Any], key: str) -> str:
    if key not in settings:
        return "not set"
    text = json.dumps(settings[key], ensure_ascii=False)
    if len(text) <= _MAX_SHOWN_CHARS:
        return text
    return text[: _MAX_SHOWN_CHARS - len("...")] + "..."
