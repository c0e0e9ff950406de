"""Jobs for real vLLM over the simulated accelerator, with a tokenizer of each kind."""

import json
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.gpu.settings import simulated_arguments
from tests.support import made_up_model
from tests.support.offline import CHAT_MODEL, EMBEDDING_MODEL, SENTENCEPIECE_MODEL

# Where each comes from, and its special tokens. The last of them ends a turn.
TOKENIZERS = {
    "byte-level BPE": (CHAT_MODEL, ["<|im_start|>", "<|im_end|>"]),
    "SentencePiece": (SENTENCEPIECE_MODEL, ["<extra_id_1>", "</s>"]),
    "WordPiece": (EMBEDDING_MODEL, ["[CLS]", "[SEP]"]),
}
_TEMPLATE = """\
{{ persona }}{% for message in messages %}START{{ message.role }}
{{ message.content | trim if message.role == 'system' else message.content }}END
{% endfor %}{% if add_generation_prompt %}STARTassistant
{% endif %}"""


def engine_section(folder, size="1B", **args):
    small = {"num_gpu_blocks_override": 8192, "max_model_len": 2048} if size == "1B" else {}
    return {"args": simulated_arguments(size, folder / "steps") | small | args}


def model_section(folder, kind):
    """Writes a model that has no weights, and an adapter for it."""
    source, (start, end) = TOKENIZERS[kind]
    (model := folder / "model").mkdir()
    shutil.copy(hf_hub_download(source, "tokenizer.json"), model)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    [end_id] = [token["id"] for token in tokenizer["added_tokens"] if token["content"] == end]
    config = json.loads(Path(hf_hub_download(CHAT_MODEL, "config.json")).read_text())
    config |= {"vocab_size": len(tokenizer["model"]["vocab"]), "eos_token_id": end_id}
    (model / "config.json").write_text(json.dumps(config))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": end,
        "chat_template": _TEMPLATE.replace("START", start).replace("END", end),
    }
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    adapter = made_up_model.write_adapter(folder / "adapter")
    return {"name": str(model), "adapters": {"support": str(adapter)}}
