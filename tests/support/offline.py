"""Settings that keep Ray, vLLM and the storage clients from calling anything but loopback."""

import atexit
import os
import shutil
import site
import tempfile
from pathlib import Path

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETION_MODEL = "distilbert/distilgpt2"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LARGER_CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SPEECH_MODEL = "openai/whisper-tiny"
SENTENCEPIECE_MODEL = "google-t5/t5-small"  # only its tokenizer is used


def go_offline():
    """Call before Ray is imported. Child processes inherit all of it."""
    cache = os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", f"{cache}/huggingface")
    os.environ.setdefault("PYENV_ROOT", str(Path.home() / ".pyenv"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    home = tempfile.mkdtemp(prefix="batchgen-home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Ray asks the cloud metadata addresses for its provider unless it finds this file.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "SLURM")) or name == "RAY_ADDRESS":
            del os.environ[name]
    os.environ.update(
        HOME=home,
        BATCHGEN_RUN_DIR=f"{home}/run",
        BATCHGEN_LOG_DIR=f"{home}/logs",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST="127.0.0.1:9",
        GCE_METADATA_IP="127.0.0.1:9",
        MINIO_UPDATE="off",
    )


def fetch_models():
    """The only step that needs the hub; it runs before the tests and not in them."""
    writers = CHAT_MODEL, LARGER_CHAT_MODEL, COMPLETION_MODEL, IMAGE_MODEL, SPEECH_MODEL
    for model in (*writers, EMBEDDING_MODEL, RERANKER):
        fetch(model, (".json", ".safetensors", ".txt", ".jinja"))
    fetch(SENTENCEPIECE_MODEL, ("tokenizer.json",))


def fetch(model, endings):
    """`snapshot_download` lists files by commit, which a mirror of the main branch may not know."""
    from huggingface_hub import hf_hub_download, list_repo_files

    for name in list_repo_files(model):
        if name.endswith(endings) and not name.startswith(("onnx/", "coreml/", "openvino/")):
            hf_hub_download(model, name)


if __name__ == "__main__":
    fetch_models()
