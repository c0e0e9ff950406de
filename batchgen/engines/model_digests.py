"""Tells whether the files that decide a model's answers are still the same.

The digests are keyed by what they cover, in words for an error. Jobs store both. A stored digest
cannot come to cover more files, so further files need a new key.
"""

import os
from contextlib import suppress
from fnmatch import fnmatch

from batchgen.engines import models
from batchgen.spec.fingerprint import digest_of
from batchgen.spec.job import Job

# Beside its weights and config.json, these decide what a model reads and writes.
_SETTINGS: tuple[str, ...] = (
    *("*.jinja", "chat_template*"),
    *("*tokenizer*", "*vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "tekken*.json"),
    *("special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("generation_config.json", "*processor_config.json", "*quant*config.json", "*.index.json"),
    *("modules.json", "sentence_*config.json", "config_sentence_transformers.json"),
)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.*")
# Each may name a folder, or a repository, that takes the place of some of the model's files.
_COMPANION_ARGS = ("tokenizer", "hf_config_path", "generation_config")
_HUB_TIMEOUT_S = 5


def of_folders(job: Job) -> dict[str, str | None]:
    """Covers what is on a disk or in a bucket. On the hub, the model's commit does."""
    spec = job.engine
    if spec.traits.loads_model:
        return _of_loaded_model(job)
    names = [job.model.name] if spec.is_custom or spec.command else []
    for word in spec.command or ():
        names.append(word.rpartition("=")[2])  # as in --model=PATH
    paths = dict.fromkeys(os.path.abspath(name) for name in names if _is_part_of_model(name))
    digests = [(models.weights_digest(path, job), _settings_digest(path, job)) for path in paths]
    return {"the model's files": digest_of(digests)} if digests else {}


def of_hub_companions(job: Job) -> dict[str, str | None]:
    """Covers the adapters and the tokenizer that are on the hub, where no commit pins them."""
    args = job.engine.args
    found: dict[str, tuple[str, str | None, tuple[str, ...]]] = {}
    for name, path in job.model.adapters.items():
        found[f"the files of the adapter {name}"] = path, None, _ADAPTER_FILES
    tokenizer = args.get("tokenizer")
    if isinstance(tokenizer, str) and tokenizer != job.model.name:
        found["the tokenizer on the hub"] = tokenizer, args.get("tokenizer_revision"), _SETTINGS
    return {
        key: _hub_digest(name, revision, patterns, args.get("hf_token"))
        for key, (name, revision, patterns) in found.items()
        if models.is_hub_id(name) and not os.path.exists(name)
    }


def _of_loaded_model(job: Job) -> dict[str, str | None]:
    model = job.model
    found = {
        "the model's files": models.weights_digest(model.name, job),
        "the model's chat template, tokenizer or settings": _settings_digest(model.name, job),
    }
    for name, path in model.adapters.items():
        found[f"the files of the adapter {name}"] = models.weights_digest(path, job)
    for argument in _COMPANION_ARGS:
        if isinstance(given := job.engine.args.get(argument), str):
            path = os.path.abspath(given) if os.path.isdir(given) else given.rstrip("/")
            found[f"the files of engine.args.{argument}"] = _settings_digest(path, job)
    return {key: digest for key, digest in found.items() if digest}


def _is_part_of_model(path: str) -> bool:
    """Tells a model's, an adapter's or a tokenizer's folder, or a file of weights or a template."""
    if os.path.isfile(path):
        return path.endswith((".gguf", ".jinja"))
    marks = ("config.json", "params.json", "adapter_config.json", "tokenizer_config.json")
    return bool(path) and any(os.path.isfile(os.path.join(path, mark)) for mark in marks)


def _settings_digest(name: str, job: Job) -> str | None:
    patterns = (*_SETTINGS, "config.json")
    if job.engine.args.get("trust_remote_code"):
        patterns += ("*.py",)
    return models.files_digest(name, job, lambda url: _matches(url, patterns))


def _hub_digest(
    name: str, revision: str | None, patterns: tuple[str, ...], token: str | None
) -> str | None:
    """Returns None if the hub does not say. The engine then loads what it has, or fails itself."""
    import huggingface_hub as hub

    with suppress(Exception):
        about = hub.model_info(
            name, revision=revision, files_metadata=True, token=token, timeout=_HUB_TIMEOUT_S
        )
        files = sorted(
            (file.rfilename, file.blob_id)
            for file in about.siblings or ()
            if "/" not in file.rfilename and _matches(file.rfilename, patterns)
        )
        return digest_of(files)
    return None


def _matches(path: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(os.path.basename(path), pattern) for pattern in patterns)
