"""A Llama of two layers with random weights, for tests in which what a model says is no matter.

On a CPU, a step of it costs a small part of what a step of the smallest real chat model does.
"""

import json
import shutil
from pathlib import Path

import numpy
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from tests.support.offline import CHAT_MODEL

_LAYERS = 2
_WIDTH = 128
_HEADS = 2  # so that tensor parallelism can split it
_SQUARE_MATRICES = [
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
]


def write(folder):
    """It has the chat model's tokenizer. Returns the folder, as a model's name."""
    folder.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(hf_hub_download(CHAT_MODEL, name), folder / name)
    config = json.loads(Path(hf_hub_download(CHAT_MODEL, "config.json")).read_text())
    config |= {
        "num_hidden_layers": _LAYERS,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_weights(config["vocab_size"]), folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def _weights(vocabulary_size):
    """The layers outweigh the embeddings. Else the model would only repeat its last token."""
    random = numpy.random.default_rng(0)
    weights = {
        "model.embed_tokens.weight": random.normal(0, 0.2, (vocabulary_size, _WIDTH)),
        "model.norm.weight": numpy.ones(_WIDTH),
    }
    for number in range(_LAYERS):
        layer = f"model.layers.{number}"
        for name in _SQUARE_MATRICES:
            weights[f"{layer}.{name}.weight"] = random.normal(0, 0.12, (_WIDTH, _WIDTH))
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{layer}.{name}.weight"] = numpy.ones(_WIDTH)
    return {name: values.astype("float32") for name, values in weights.items()}


def write_adapter(folder, seed=0):
    """Random weights, large enough to change any answer."""
    random = numpy.random.default_rng(seed)
    rank = 8
    weights = {}
    for number in range(_LAYERS):
        matrix = f"base_model.model.model.layers.{number}.self_attn.o_proj"
        for half, shape in (("A", (rank, _WIDTH)), ("B", (_WIDTH, rank))):
            weights[f"{matrix}.lora_{half}.weight"] = random.normal(0, 0.3, shape).astype("float32")
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
