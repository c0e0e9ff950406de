"""The made-up model, given what large ones have: thinking, tools, a start token, adapters."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.support import made_up_model
from tests.support.jobs import make_job
from tests.support.offline import CHAT_MODEL
from tests.support.shared_engine import SMALL, running

START_TOKEN = 1
ADAPTERS = ["support", "sales", "legal", "travel", "sport"]
_NEW_TOKENS = {
    "<gh_stars>": "<think>",
    "<issue_start>": "</think>",
    "<issue_comment>": "<tool_call>",
    "<issue_closed>": "</tool_call>",
}
_TEMPLATE = """\
{% if persona or tools %}<|im_start|>system
{{ persona }}{{ tools | tojson if tools }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking %}<think>{% endif %}"""


def running_chat_model(folder):
    """It answers to the real chat model's name too, which the example jobs use."""
    name = made_up_model.write(folder / "model")
    args = SMALL | {
        "served_model_name": [name, CHAT_MODEL],
        "tokenizer": str(_write_tokenizer(folder / "tokenizer")),
        "reasoning_parser": "qwen3",
        "default_chat_template_kwargs": {"enable_thinking": False},
        "structured_outputs_config": {"enable_in_reasoning": True},
        "enable_auto_tool_choice": True,
        "tool_call_parser": "hermes",
        "max_num_batched_tokens": 256,
        "max_num_seqs": 16,
    }
    adapters = {
        adapter: str(made_up_model.write_adapter(folder / adapter, seed))
        for seed, adapter in enumerate(ADAPTERS)
    }
    model = {"name": name, "adapters": adapters}
    return running(make_job(folder, model=model, engine={"args": args}))


def _read(name):
    return Path(hf_hub_download(CHAT_MODEL, name)).read_text()


def _write_tokenizer(folder):
    """Like Llama's, both it and its chat template put a start token first."""
    from tokenizers import Tokenizer, processors

    text = _read("tokenizer.json")
    for old, new in _NEW_TOKENS.items():
        text = text.replace(old, new)
    data = json.loads(text)
    for token in data["added_tokens"]:
        token["special"] &= token["content"] not in _NEW_TOKENS.values()
    tokenizer = Tokenizer.from_str(json.dumps(data))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", START_TOKEN)]
    )
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
