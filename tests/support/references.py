"""What `transformers` says in float32, worked out the plain way.

Only the functions import it and torch, so that collecting the tests does not.
"""

from functools import cache

from tests.support.offline import CHAT_MODEL, EMBEDDING_MODEL, RERANKER

LABELS = ["bad", "fair", "good"]


@cache
def _loaded(class_name, name):
    import torch
    import transformers

    torch.set_num_threads(1)  # two would spin whenever another test has one of the cores
    model = getattr(transformers, class_name).from_pretrained(name, dtype=torch.float32)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(name)


def embedding(text):
    """The model's own pattern: the mean over tokens, scaled to length 1."""
    model, tokenizer = _loaded("AutoModel", EMBEDDING_MODEL)
    mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
    return (mean / mean.norm()).tolist()


def logits(name, *texts):
    model, tokenizer = _loaded("AutoModelForSequenceClassification", name)
    return model(**tokenizer(*texts, return_tensors="pt")).logits[0]


@cache
def logprob(before, after):
    """Both are texts, which are tokenized apart."""
    import torch

    model, tokenizer = _loaded("AutoModelForCausalLM", CHAT_MODEL)
    before, after = tokenizer.encode(before), tokenizer.encode(after)
    steps = model(torch.tensor([before + after])).logits[0, len(before) - 1 : -1].log_softmax(-1)
    return steps[range(len(after)), after].sum().item()


def label_shares(question, labels):
    import torch

    tokenizer = _loaded("AutoModelForCausalLM", CHAT_MODEL)[1]
    chat = [{"role": "user", "content": question}]
    before = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    totals = [logprob(before, f"{label}<|im_end|>") for label in labels]
    return torch.tensor(totals).softmax(0).tolist()


def write_classifier(folder):
    """The reranker's encoder, under a seeded head with three labels."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

    set_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        RERANKER, id2label=dict(enumerate(LABELS)), ignore_mismatched_sizes=True
    )
    model.classifier.weight.data *= 10
    del model.config.sbert_ce_default_activation_function
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(RERANKER).save_pretrained(folder)
    return str(folder)
