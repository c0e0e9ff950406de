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
from batchgen.storage.base import Entry, Storage, file_at, in_parallel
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
_SHARDS = "model*.safetensors"
_CONSOLIDATED = "consolidated*.safetensors"
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "seq_length")
_HUB_TIMEOUT_S = 5
# A file up to this size is hashed whole. Of a larger one, evenly spaced samples are hashed.
_MAX_WHOLE_HASH_BYTES = 64 << 20
_HASH_SAMPLES = 128
_HASH_SAMPLE_BYTES = 16 << 10


@dataclass(frozen=True)
class ModelFacts:
    revision: str | None = None
    config: JsonObject = field(default_factory=dict)  # config.json, with `text_config` merged in
    weight_bytes: int | None = None
    # An embedding model's own files may allow less than its positions do, and vLLM goes by them.
    embedding_length: int | None = None
    has_modules: bool = False  # sentence-transformers' modules.json, which tells vLLM how to pool
    weights: str | None = None  # see `weights_digest`

    @property
    def max_length(self) -> int | None:
        if self.embedding_length:
            return self.embedding_length
        lengths = (self.config[key] for key in _LENGTH_KEYS if key in self.config)
        return next(lengths, None)

    @property
    def loaded_bytes(self) -> int:
        """vLLM halves float32 weights as it loads them on a GPU."""
        stored = self.weight_bytes or 0
        is_float32 = "float32" in (self.config.get("dtype"), self.config.get("torch_dtype"))
        return stored // 2 if is_float32 else stored

    @property
    def only_scores(self) -> bool:
        """Tells whether it is a reranker, a classifier or a reward model."""
        names = self.config.get("architectures")
        if not names:
            return False
        return all(name.endswith("ForSequenceClassification") for name in names)

    @property
    def only_embeds(self) -> bool:
        """A decoder may be an embedding model too, but only vLLM can tell."""
        return self.config.get("model_type") in _ENCODERS and not self.config.get("is_decoder")


def labels_in(config: JsonObject) -> list[str]:
    """Returns a classifier's labels, in the order of its outputs."""
    id2label = config.get("id2label") or {}
    by_index = {int(index): label for index, label in id2label.items()}
    return [str(by_index[index]) for index in sorted(by_index)]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchgen"


def is_hub_id(name: str) -> bool:
    """Tells whether the name is neither a bucket's URL nor an absolute path."""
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

    def read(file: str) -> bytes | None:
        return storage.read(f"{name}/{file}")

    sizes = {_relative_path(entry, name): entry.size for entry in entries}
    facts = ModelFacts(
        config=_parse_config(read("config.json")),
        weight_bytes=_weight_bytes(sizes),
        weights=weights_digest(name, job),
    )
    return _with_embedding_facts(facts, read)


def _look_up_on_hub(job: Job, revision: str | None) -> ModelFacts:
    import huggingface_hub as hub
    from huggingface_hub import errors

    name = job.model.name
    token = job.engine.args.get("hf_token")
    repo = name.partition(":")[0]  # a GGUF name ends in its quantization

    def download(file: str, revision: str | None) -> Path:
        return Path(with_retries(hub.hf_hub_download, repo, file, revision=revision, token=token))

    try:
        config_path = download("config.json", revision)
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
    except errors.RemoteEntryNotFoundError:  # the model is there, but has no config.json
        info = with_retries(hub.model_info, repo, revision=revision, token=token)
        return ModelFacts(revision=info.sha)
    except BatchgenError:
        raise
    except Exception as error:
        raise BatchgenError(
            f"The model {name} is neither a folder nor cached, and the hub did not give it. "
            f"Check model.name, HF_TOKEN and the network.\n  {describe(error.__cause__ or error)}"
        ) from None
    folder = config_path.parent
    commit = folder.name  # the hub's cache has a folder for each commit
    cached_sizes = {file.name: file.stat().st_size for file in folder.glob("*.safetensors")}
    sizes = _sizes_on_hub(repo, commit, token) or cached_sizes

    def read(file: str) -> bytes | None:
        with suppress(errors.EntryNotFoundError):
            return download(file, commit).read_bytes()
        return None

    facts = ModelFacts(
        revision=commit,
        config=_parse_config(config_path.read_bytes()),
        weight_bytes=_weight_bytes(sizes),
    )
    return _with_embedding_facts(facts, read)


def _sizes_on_hub(repo: str, commit: str, token: str | None) -> dict[str, int]:
    """Returns each file's size, or nothing after any error: the sizes only feed a check."""
    import huggingface_hub as hub

    with suppress(Exception):
        info = hub.model_info(
            repo, revision=commit, files_metadata=True, token=token, timeout=_HUB_TIMEOUT_S
        )
        return {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return {}


def _with_embedding_facts(facts: ModelFacts, read: Callable[[str], bytes | None]) -> ModelFacts:
    length = _parse_config(read("sentence_bert_config.json")).get("max_seq_length")
    if not length and facts.only_embeds and facts.max_length:
        tokenizer_length = _parse_config(read("tokenizer_config.json")).get("model_max_length")
        length = min(facts.max_length, int(tokenizer_length or facts.max_length))
    return replace(facts, embedding_length=length, has_modules=bool(read("modules.json")))


def _parse_config(data: bytes | None) -> JsonObject:
    """A model for images or audio has the settings of its language model under `text_config`."""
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


def weights_digest(name: str, job: Job) -> str | None:
    """Returns a digest that changes when another model or adapter is put at the same path."""
    endings = (*_WEIGHTS, *(f"/{config}" for config in _CONFIGS))
    return files_digest(name, job, lambda url: url.endswith(endings))


def files_digest(name: str, job: Job, is_wanted: Callable[[str], bool]) -> str | None:
    """Returns a digest of some of a model's files, or None for a model on the hub.

    Jobs store these digests, so the same files must always give the same one.
    """
    if is_hub_id(name):
        return None
    storage = storage_for(name, job.input.storage_options)
    entries = storage.files(name)
    if not entries:
        single_file = file_at(storage, name)
        if single_file:
            entries = [single_file]
    entries = [entry for entry in _without_spares(entries, name) if is_wanted(entry.url)]
    # A trainer goes on writing checkpoints below the model that it has saved.
    entries = [entry for entry in entries if "/checkpoint-" not in entry.url[len(name) :]]
    if is_local(name):
        tags = in_parallel(_sampled_hash, entries)
    else:
        tags = [entry.content_tag for entry in entries]
    files = [
        (entry.url[len(name) :], entry.size, tag) for entry, tag in zip(entries, tags, strict=True)
    ]
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]


def _sampled_hash(entry: Entry) -> str:
    """Hashes a local file, or samples of a large one: all of the weights would take minutes.

    A local file's own tag will not do. It is the time of the last change, which differs in a copy.
    """
    try:
        with open(entry.url, "rb") as file:
            if entry.size <= _MAX_WHOLE_HASH_BYTES:
                return hashlib.file_digest(file, "sha256").hexdigest()
            digest = hashlib.sha256()
            last_offset = entry.size - _HASH_SAMPLE_BYTES
            for index in range(_HASH_SAMPLES):
                offset = last_offset * index // (_HASH_SAMPLES - 1)
                digest.update(os.pread(file.fileno(), _HASH_SAMPLE_BYTES, offset))
            return digest.hexdigest()
    except OSError as error:
        raise StorageError(f"Cannot read {entry.url}: {error.strerror}.") from None


def local_copy(name: str, job: Job, *, weights: bool = True) -> str:
    """Returns the path of this node's copy of a bucket's folder, which is fetched only once.

    Any other name is returned as it is.
    """
    if is_local(name):
        return name
    storage = storage_for(name, job.input.storage_options)
    entries = storage.files(name)
    if not weights:
        entries = [entry for entry in entries if not entry.url.endswith(_WEIGHTS)]
    if "load_format" not in job.engine.args:
        entries = _files_that_vllm_reads(entries, name)
    if not entries:
        raise UsageError(f"There is no model at {name}.")
    identity = json.dumps([(entry.url, entry.content_tag) for entry in entries])
    folder = cache_folder() / "models" / hashlib.sha256(identity.encode()).hexdigest()[:24]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            _fetch_folder(storage, name, entries, folder)
    return str(folder)


def _fetch_folder(storage: Storage, name: str, entries: list[Entry], folder: Path) -> None:
    """The folder gets its name only once it is complete."""
    partial = folder.with_suffix(".partial")

    def fetch(entry: Entry) -> None:
        path = (partial / _relative_path(entry, name)).resolve()
        if not path.is_relative_to(partial.resolve()):
            raise UsageError(f"{entry.url} points outside the model's folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("wb") as file:
                shutil.copyfileobj(open_file(storage, entry.url, entry.size, _BLOCK_BYTES), file)
        except UnreadableFileError:
            raise BatchgenError(f"{entry.url} changed while it was being fetched.") from None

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


def _files_that_vllm_reads(entries: list[Entry], name: str) -> list[Entry]:
    """Mistral's models hold their weights twice, and vLLM loads the consolidated ones."""
    files = {_relative_path(entry, name): entry for entry in _without_spares(entries, name)}
    is_mistral = any(fnmatch(file, _CONSOLIDATED) for file in files)
    if is_mistral:
        return [entry for file, entry in files.items() if not fnmatch(file, _SHARDS)]
    return list(files.values())


def _without_spares(entries: list[Entry], name: str) -> list[Entry]:
    """Many repositories hold their weights in several formats, and vLLM prefers safetensors."""
    other_folders = tuple(f"{name}/{folder}/" for folder in _OTHER_FOLDERS)
    safetensors_folders = {
        os.path.dirname(entry.url) for entry in entries if entry.url.endswith(".safetensors")
    }

    def is_spare(url: str) -> bool:
        if url.startswith(other_folders) or url.endswith(_OTHER_WEIGHTS):
            return True
        return url.endswith(_TORCH_WEIGHTS) and os.path.dirname(url) in safetensors_folders

    return [entry for entry in entries if not is_spare(entry.url)]


def _relative_path(entry: Entry, folder: str) -> str:
    return entry.url[len(folder) + 1 :]


def companions(job: Job) -> dict[str, str]:
    """Returns vLLM's arguments for a tokenizer or a configuration that is not the model's own.

    vLLM would look for the model's commit in their repositories, where it does not exist. So the
    tokenizer is given a revision of its own, and the configuration is fetched into a folder.
    """
    args = job.engine.args
    arguments = {}
    tokenizer = args.get("tokenizer")
    if tokenizer and tokenizer != job.model.name:
        arguments["tokenizer"] = local_copy(tokenizer, job, weights=False)
        arguments["tokenizer_revision"] = args.get("tokenizer_revision") or "main"
    config = args.get("hf_config_path")
    if config and config != job.model.name:
        if is_hub_id(config) and not os.path.exists(config):
            from huggingface_hub import snapshot_download

            patterns = ["*config.json", "params.json", "*.py"]
            token = args.get("hf_token")
            config = with_retries(snapshot_download, config, allow_patterns=patterns, token=token)
        arguments["hf_config_path"] = local_copy(config, job, weights=False)
    return arguments


def tokenizer_name(job: Job, commit: str | None) -> tuple[str, str | None]:
    """Returns where the job's tokenizer is, and its revision. `commit` is the model's."""
    tokenizer = job.engine.args.get("tokenizer")
    revision = job.engine.args.get("tokenizer_revision")
    if tokenizer and (revision or tokenizer != job.model.name):
        return tokenizer, revision
    return job.model.name, commit
