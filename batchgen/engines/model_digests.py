"""Tells whether the files that decide a model's answers are still the same.

Each digest has a key that says what it covers, in words that an error can show. Jobs store the keys
and the digests, so neither may change. To cover more files, add a new key.
"""

import os
from contextlib import suppress
from fnmatch import fnmatch
from typing import NamedTuple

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
# A folder with one of these holds a model, an adapter or a tokenizer.
_CONFIG_FILES = ("config.json", "params.json", "adapter_config.json", "tokenizer_config.json")
_HUB_TIMEOUT_S = 5


class _Repository(NamedTuple):
    name: str
    revision: str | None
    patterns: tuple[str, ...]  # of the files that count


def of_folders(job: Job) -> dict[str, str | None]:
    """Returns digests of files on a disk or in a bucket. A model on the hub has its commit."""
    spec = job.engine
    if spec.traits.loads_model:
        return _of_loaded_model(job)
    # Another program loads the model, so any word of its command may be a path to it.
    names = []
    if spec.is_custom or spec.command:
        names.append(job.model.name)
    for word in spec.command or ():
        names.append(word.rpartition("=")[2])  # as in --model=PATH
    paths = dict.fromkeys(os.path.abspath(name) for name in names if _is_part_of_model(name))
    if not paths:
        return {}
    digests = [(models.weights_digest(path, job), _settings_digest(path, job)) for path in paths]
    return {"the model's files": digest_of(digests)}


def of_hub_companions(job: Job) -> dict[str, str | None]:
    """Returns digests of the adapters and the tokenizer on the hub, which no commit pins."""
    args = job.engine.args
    repositories = {}
    for name, path in job.model.adapters.items():
        repositories[f"the files of the adapter {name}"] = _Repository(path, None, _ADAPTER_FILES)
    tokenizer = args.get("tokenizer")
    if isinstance(tokenizer, str) and tokenizer != job.model.name:
        revision = args.get("tokenizer_revision")
        repositories["the tokenizer on the hub"] = _Repository(tokenizer, revision, _SETTINGS)
    return {
        key: _hub_digest(repository, args.get("hf_token"))
        for key, repository in repositories.items()
        if models.is_hub_id(repository.name) and not os.path.exists(repository.name)
    }


def _of_loaded_model(job: Job) -> dict[str, str | None]:
    model = job.model
    digests = {
        "the model's files": models.weights_digest(model.name, job),
        "the model's chat template, tokenizer or settings": _settings_digest(model.name, job),
    }
    for name, path in model.adapters.items():
        digests[f"the files of the adapter {name}"] = models.weights_digest(path, job)
    for argument in _COMPANION_ARGS:
        value = job.engine.args.get(argument)
        if isinstance(value, str):
            path = os.path.abspath(value) if os.path.isdir(value) else value.rstrip("/")
            digests[f"the files of engine.args.{argument}"] = _settings_digest(path, job)
    return {key: digest for key, digest in digests.items() if digest}


def _is_part_of_model(path: str) -> bool:
    """Tells whether it is a file of weights, a chat template, or a folder with a model's files."""
    if not path:
        return False
    if os.path.isfile(path):
        return path.endswith((".gguf", ".jinja"))
    return any(os.path.isfile(os.path.join(path, file)) for file in _CONFIG_FILES)


def _settings_digest(name: str, job: Job) -> str | None:
    patterns = (*_SETTINGS, "config.json")
    if job.engine.args.get("trust_remote_code"):
        patterns += ("*.py",)
    return models.files_digest(name, job, lambda url: _matches(url, patterns))


def _hub_digest(repository: _Repository, token: str | None) -> str | None:
    """Returns None if the hub cannot be asked. The engine then loads its cached files, or fails."""
    import huggingface_hub as hub

    with suppress(Exception):
        info = hub.model_info(
            repository.name,
            revision=repository.revision,
            files_metadata=True,
            token=token,
            timeout=_HUB_TIMEOUT_S,
        )
        files = sorted(
            (file.rfilename, file.blob_id)
            for file in info.siblings or ()
            if "/" not in file.rfilename and _matches(file.rfilename, repository.patterns)
        )
        return digest_of(files)
    return None


def _matches(path: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(os.path.basename(path), pattern) for pattern in patterns)
