"""Finds a model without loading it, and brings one from a bucket to this node."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from filelock import FileLock

from batchgen.engines.hub_retries import with_retries
from batchgen.errors import BatchgenError, StorageError, UnreadableFileError, UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.spec.job import Job
from batchgen.spec.paths import is_local
from batchgen.storage.base import Entry, file_at, in_parallel
from batchgen.storage.files import open_file
from batchgen.storage.opening import storage_for
from batchgen.storage.space import is_full_disk, no_space, size_text

_BLOCK_BYTES = 32 << 20
_ENCODERS = ("bert", "modernbert", "nomic_bert", "roberta", "xlm-roberta")
_TORCH_WEIGHTS = (".bin", ".pt", ".pth", ".gguf")
_OTHER_WEIGHTS = (".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite")
_WEIGHTS = (".safetensors", *_TORCH_WEIGHTS, *_OTHER_WEIGHTS)
_OTHER_FOLDERS = ("original", "metal", "onnx", "openvino", "coreml", ".cache", ".git")
_CONFIGS = ("config.json", "adapter_config.json", "params.json")
_SHARDS, _CONSOLIDATED = "model*.safetensors", "consolidated*.safetensors"
_HASHED_WHOLE_BYTES = 64 << 20
_STRETCHES, _STRETCH_BYTES = 128, 16 << 10


@dataclass(frozen=True)
class ModelFacts:
    revision: str | None = None
    config: JsonObject = field(default_factory=dict)  # of the language model, if it has parts
    weight_bytes: int | None = None
    # An embedding model's own files may allow less than its positions do, and vLLM goes by them.
    embedding_length: int | None = None
    has_modules: bool = False  # as sentence-transformers saves them, which vLLM pools by
    weights: str | None = None  # see `weights_digest`

    @property
    def max_length(self) -> int | None:
        keys = ("max_position_embeddings", "n_positions", "seq_length")
        return self.embedding_length or next(
            (self.config[k] for k in keys if k in self.config), None
        )

    @property
    def loaded_bytes(self) -> int:
        """vLLM halves float32 weights as it loads them on a GPU."""
        halved = "float32" in (self.config.get("dtype"), self.config.get("torch_dtype"))
        return (self.weight_bytes or 0) // (2 if halved else 1)

    @property
    def only_scores(self) -> bool:
        """Tells a reranker, a classifier or a reward model."""
        names = self.config.get("architectures") or [""]
        return all(name.endswith("ForSequenceClassification") for name in names)

    @property
    def only_embeds(self) -> bool:
        """A decoder may be an embedding model too, but only vLLM can tell."""
        return self.config.get("model_type") in _ENCODERS and not self.config.get("is_decoder")


def labels_in(config: JsonObject) -> list[str]:
    """Returns a classifier's labels, in the order of its outputs."""
    named = {int(index): label for index, label in (config.get("id2label") or {}).items()}
    return [str(named[index]) for index in sorted(named)]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchgen"


def is_hub_id(name: str) -> bool:
    return is_local(name) and not name.startswith("/")


def look_up(job: Job, revision: str | None = None) -> ModelFacts:
    """Fetches the model's configuration, and no weights."""
    name = job.model.name
    if is_hub_id(name):
        return _look_up_on_hub(job, revision or job.model.revision)
    storage = storage_for(name, job.input.storage_options)
    entries = storage.files(name)
    if not entries and not file_at(storage, name):
        raise UsageError(f"There is no model at {name}. Check model.name.")
    sizes = {entry.url[len(name) + 1 :]: entry.size for entry in entries}
    facts = ModelFacts(None, _config(storage.read(f"{name}/config.json")), _weight_bytes(sizes))
    facts = replace(facts, weights=weights_digest(name, job))
    return _with_embedding_length(facts, lambda file: storage.read(f"{name}/{file}"))


def weights_digest(name: str, job: Job) -> str | None:
    """Tells one model or adapter from another at the same path. On the hub, a commit does."""
    wanted = (*_WEIGHTS, *(f"/{config}" for config in _CONFIGS))
    return files_digest(name, job, lambda url: url.endswith(wanted))


def files_digest(name: str, job: Job, is_wanted: Callable[[str], bool]) -> str | None:
    """Jobs store these digests, so the same files must always give the same one."""
    if is_hub_id(name):
        return None
    storage = storage_for(name, job.input.storage_options)
    entries = storage.files(name) or list(filter(None, [file_at(storage, name)]))
    entries = [entry for entry in _without_spares(entries, name) if is_wanted(entry.url)]
    # A trainer goes on writing checkpoints below the model that it has saved.
    entries = [entry for entry in entries if "/checkpoint-" not in entry.url[len(name) :]]
    tags = in_parallel(_sampled_hash if is_local(name) else lambda e: e.content_tag, entries)
    files = [(e.url[len(name) :], e.size, tag) for e, tag in zip(entries, tags, strict=True)]
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]


def _sampled_hash(entry: Entry) -> str:
    """A disk's own tag is a time, which a copy changes, and all of the weights take minutes."""
    try:
        with open(entry.url, "rb") as file:
            if entry.size <= _HASHED_WHOLE_BYTES:
                return hashlib.file_digest(file, "sha256").hexdigest()
            digest, last = hashlib.sha256(), entry.size - _STRETCH_BYTES
            for n in range(_STRETCHES):
                digest.update(os.pread(file.fileno(), _STRETCH_BYTES, last * n // (_STRETCHES - 1)))
            return digest.hexdigest()
    except OSError as error:
        raise StorageError(f"Cannot read {entry.url}: {error.strerror}.") from None


def local_copy(name: str, job: Job, *, weights: bool = True) -> str:
    """A bucket's folder is fetched once for each node. Any other name is returned as it is."""
    if is_local(name):
        return name
    storage = storage_for(name, job.input.storage_options)
    entries = [e for e in storage.files(name) if weights or not e.url.endswith(_WEIGHTS)]
    if "load_format" not in job.engine.args:
        entries = _read_by_vllm(entries, name)
    if not entries:
        raise UsageError(f"There is no model at {name}.")
    identity = json.dumps([(entry.url, entry.content_tag) for entry in entries])
    folder = cache_folder() / "models" / hashlib.sha256(identity.encode()).hexdigest()[:24]
    partial = folder.with_suffix(".partial")
    folder.parent.mkdir(parents=True, exist_ok=True)

    def fetch(entry: Entry) -> None:
        path = (partial / entry.url[len(name) + 1 :]).resolve()
        if not path.is_relative_to(partial.resolve()):
            raise UsageError(f"{entry.url} points outside the model's folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("wb") as file:
                shutil.copyfileobj(open_file(storage, entry.url, entry.size, _BLOCK_BYTES), file)
        except UnreadableFileError:
            raise BatchgenError(f"{entry.url} changed while it was being fetched.") from None

    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            try:
                in_parallel(fetch, entries)
            except OSError as error:
                if not is_full_disk(error):
                    raise
                size = size_text(sum(entry.size for entry in entries))
                advice = f"{name} needs {size}. Set XDG_CACHE_HOME to a folder with room for it."
                raise no_space(str(folder.parent), advice) from None
            partial.rename(folder)
    return str(folder)


def companions(job: Job) -> dict[str, str]:
    """Returns vLLM's arguments for a tokenizer or a configuration that is not the model's own.

    vLLM would look for the model's commit in their repositories. It asks no folder for one.
    """
    args, found = job.engine.args, {}
    if (tokenizer := args.get("tokenizer")) and tokenizer != job.model.name:
        found["tokenizer"] = local_copy(tokenizer, job, weights=False)
        found["tokenizer_revision"] = args.get("tokenizer_revision") or "main"
    if (config := args.get("hf_config_path")) and config != job.model.name:
        if is_hub_id(config) and not os.path.exists(config):
            from huggingface_hub import snapshot_download

            wanted = ["*config.json", "params.json", "*.py"]
            token = args.get("hf_token")
            config = with_retries(snapshot_download, config, allow_patterns=wanted, token=token)
        found["hf_config_path"] = local_copy(config, job, weights=False)
    return found


def tokenizer_name(job: Job, commit: str | None) -> tuple[str, str | None]:
    """Returns where the job's tokenizer is, and its revision. `commit` is the model's."""
    own, revision = job.engine.args.get("tokenizer"), job.engine.args.get("tokenizer_revision")
    if own and (revision or own != job.model.name):
        return own, revision
    return job.model.name, commit


def _read_by_vllm(entries: list[Entry], name: str) -> list[Entry]:
    """Mistral's models hold their weights twice, and vLLM loads the consolidated ones."""
    files = {entry.url[len(name) + 1 :]: entry for entry in _without_spares(entries, name)}
    is_mistral = any(fnmatch(file, _CONSOLIDATED) for file in files)
    return [entry for file, entry in files.items() if not (is_mistral and fnmatch(file, _SHARDS))]


def _without_spares(entries: list[Entry], name: str) -> list[Entry]:
    """Many repositories hold their weights in several formats, and vLLM prefers safetensors."""
    with_safetensors = {os.path.dirname(e.url) for e in entries if e.url.endswith(".safetensors")}

    def is_spare(url: str) -> bool:
        if url.startswith(tuple(f"{name}/{folder}/" for folder in _OTHER_FOLDERS)):
            return True
        is_duplicate = url.endswith(_TORCH_WEIGHTS) and os.path.dirname(url) in with_safetensors
        return is_duplicate or url.endswith(_OTHER_WEIGHTS)

    return [entry for entry in entries if not is_spare(entry.url)]


def _look_up_on_hub(job: Job, revision: str | None) -> ModelFacts:
    import huggingface_hub as hub
    from huggingface_hub import errors

    name, token = job.model.name, job.engine.args.get("hf_token")
    repo = name.partition(":")[0]  # a GGUF name ends in its quantization

    def download(file: str, revision: str | None) -> Path:
        return Path(with_retries(hub.hf_hub_download, repo, file, revision=revision, token=token))

    try:
        path = download("config.json", revision)
    except errors.GatedRepoError:
        raise UsageError(
            f"The model {name} is gated. Accept its terms on the hub, and set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UsageError(f"The model {name} has no revision {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(
            f"The model {name} is neither a folder nor on the hub. "
            "Check model.name, and set HF_TOKEN if it is private."
        ) from None
    except errors.RemoteEntryNotFoundError:
        return ModelFacts(with_retries(hub.model_info, repo, revision=revision, token=token).sha)
    except BatchgenError:
        raise
    except Exception as error:
        raise BatchgenError(
            f"The model {name} is neither a folder nor cached, and the hub did not give it. "
            f"Check model.name, HF_TOKEN and the network.\n  {describe(error.__cause__ or error)}"
        ) from None
    commit = path.parent.name
    sizes = {file.name: file.stat().st_size for file in path.parent.glob("*.safetensors")}
    try:
        files = hub.model_info(repo, revision=commit, files_metadata=True, token=token, timeout=5)
        sizes = {file.rfilename: file.size or 0 for file in files.siblings or ()} or sizes
    except Exception:  # the size only feeds a check
        pass

    def read(file: str) -> bytes | None:
        with suppress(errors.EntryNotFoundError):
            return download(file, commit).read_bytes()
        return None

    facts = ModelFacts(commit, _config(path.read_bytes()), _weight_bytes(sizes))
    return _with_embedding_length(facts, read)


def _with_embedding_length(facts: ModelFacts, read: Callable[[str], bytes | None]) -> ModelFacts:
    length = _config(read("sentence_bert_config.json")).get("max_seq_length")
    if not length and facts.only_embeds and facts.max_length:
        stated = _config(read("tokenizer_config.json")).get("model_max_length")
        length = min(facts.max_length, int(stated or facts.max_length))
    return replace(facts, embedding_length=length, has_modules=bool(read("modules.json")))


def _config(data: bytes | None) -> JsonObject:
    try:
        config: dict[str, Any] = json.loads(data or b"{}")
    except ValueError as error:
        raise UsageError(
            f"One of the model's configuration files is not valid JSON: {error}"
        ) from None
    return config | (config.get("text_config") or {})


def _weight_bytes(sizes: dict[str, int]) -> int | None:
    def total(pattern: str) -> int:
        return sum(size for name, size in sizes.items() if fnmatch(name, pattern))

    return total(_CONSOLIDATED) or total(_SHARDS) or None
