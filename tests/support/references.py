"""What `transformers` says in float32, worked out the plain way."""

from functools import cache

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support.offline import CHAT_MODEL, RERANKER

torch.set_num_threads(1)  # two would spin whenever another test has one of the cores

LABELS = ["bad", "fair", "good"]


@cache
def _loaded(kind, name):
    return kind.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def logits(name, *texts):
    model, tokenizer = _loaded(AutoModelForSequenceClassification, name)
    return model(**tokenizer(*texts, return_tensors="pt")).logits[0]


def tokens(text):
    return _loaded(AutoModelForCausalLM, CHAT_MODEL)[1].encode(text)


@torch.no_grad()
def logprob(before, after):
    """Both are texts, which are tokenized apart."""
    before, after = tokens(before), tokens(after)
    model = _loaded(AutoModelForCausalLM, CHAT_MODEL)[0]
    steps = model(torch.tensor([before + after])).logits[0, len(before) - 1 : -1].log_softmax(-1)
    return steps[range(len(after)), after].sum().item()


def label_shares(question, labels):
    tokenizer = _loaded(AutoModelForCausalLM, CHAT_MODEL)[1]
    chat = [{"role": "user", "content": question}]
    before = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    totals = [logprob(before, f"{label}<|im_end|>") for label in labels]
    return torch.tensor(totals).softmax(0).tolist()


def write_classifier(folder):
    """The reranker's encoder, under a seeded head with three labels."""
    transformers.set_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        RERANKER, id2label=dict(enumerate(LABELS)), ignore_mismatched_sizes=True
    )
    model.classifier.weight.data *= 10
    del model.config.sbert_ce_default_activation_function
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(RERANKER).save_pretrained(folder)
    return str(folder)
