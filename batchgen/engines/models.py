"""Finds a model without loading it, and brings one from a bucket to this node."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from batchgen.errors import BatchgenError, UnreadableFileError, UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.spec.job import Job
from batchgen.spec.paths import is_local
from batchgen.storage.base import Entry, file_at, in_parallel
from batchgen.storage.files import open_file
from batchgen.storage.opening import storage_for

_BLOCK_BYTES = 32 << 20
_ENCODERS = ("bert", "modernbert", "nomic_bert", "roberta", "xlm-roberta")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")


@dataclass(frozen=True)
class ModelFacts:
    revision: str | None = None
    config: JsonObject = field(default_factory=dict)  # of the language model, if it has parts
    weight_bytes: int | None = None

    @property
    def max_length(self) -> int | None:
        keys = ("max_position_embeddings", "n_positions", "seq_length")
        return next((self.config[key] for key in keys if key in self.config), None)

    @property
    def only_embeds(self) -> bool:
        """A decoder may be an embedding model too, but only vLLM can tell."""
        return self.config.get("model_type") in _ENCODERS and not self.config.get("is_decoder")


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
    return ModelFacts(None, _config(storage.read(f"{name}/config.json")), _weight_bytes(sizes))


def local_copy(name: str, job: Job, *, weights: bool = True) -> str:
    """A bucket's folder is fetched once for each node. Any other name is returned as it is."""
    if is_local(name):
        return name
    storage = storage_for(name, job.input.storage_options)
    entries = [e for e in storage.files(name) if weights or not e.url.endswith(_WEIGHTS)]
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
            in_parallel(fetch, entries)
            partial.rename(folder)
    return str(folder)


def _look_up_on_hub(job: Job, revision: str | None) -> ModelFacts:
    import huggingface_hub as hub
    from huggingface_hub import errors

    name, token = job.model.name, job.engine.args.get("hf_token")
    repo = name.partition(":")[0]  # a GGUF name ends in its quantization
    try:
        path = Path(hub.hf_hub_download(repo, "config.json", revision=revision, token=token))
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
        return ModelFacts(hub.model_info(repo, revision=revision, token=token).sha)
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
    return ModelFacts(commit, _config(path.read_bytes()), _weight_bytes(sizes))


def _config(data: bytes | None) -> JsonObject:
    try:
        config: dict[str, Any] = json.loads(data or b"{}")
    except ValueError as error:
        raise UsageError(f"The model's config.json is not valid JSON: {error}") from None
    return config | (config.get("text_config") or {})


def _weight_bytes(sizes: dict[str, int]) -> int | None:
    # Some models hold their weights twice: in shards, and as consolidated.safetensors.
    shards = (name for name in sizes if name.startswith("model") and name.endswith(".safetensors"))
    return sum(sizes[name] for name in shards) or None
