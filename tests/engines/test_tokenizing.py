"""A prefix that is tokenized once gives the ids of the whole text, in every kind of tokenizer."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from batchgen.engines.vllm.direct.tokenizing import PrefixTokenizer
from tests.support import awkward

SPECIALS = ["<unk>", "<s>", "<|turn|>", "<mask>"]
# Contractions, a word with one mark before it, three digits at most, and spaces that look ahead.
PATTERN = r"(?i:'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s+(?!\S)|\s+"
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
MARKED = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
KINDS = {
    "bytes": (None, pre.ByteLevel(add_prefix_space=False)),
    "bytes after a space": (None, pre.ByteLevel(add_prefix_space=True)),
    "pattern": (normalizers.NFC(), pre.Sequence([pre.Split(Regex(PATTERN), "isolated"), BYTES])),
    "sentencepiece by word": (normalizers.NFKC(), pre.Metaspace()),
    "sentencepiece marked first": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "sentencepiece unsplit": (MARKED, None),
    "wordpiece": (normalizers.BertNormalizer(), pre.BertPreTokenizer()),
}


def trained(kind):
    if kind == "wordpiece":
        tokenizer, trainer = (
            Tokenizer(models.WordPiece(unk_token="<unk>")),
            trainers.WordPieceTrainer,
        )
    else:
        tokenizer, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer
    tokenizer.normalizer, tokenizer.pre_tokenizer = KINDS[kind]
    dice = random.Random(0)
    corpus = [awkward.text(dice, 20) for _ in range(300)]
    corpus += [text for family in awkward.families(0, []) for text in family]
    options = {"vocab_size": 900, "special_tokens": SPECIALS[:-1], "show_progress": False}
    tokenizer.train_from_iterator(corpus, trainer(**options))
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True, rstrip=True)])
    return tokenizer


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_those_of_the_whole_text(kind):
    tokenizer = trained(kind)
    prefixed = PrefixTokenizer(tokenizer)
    for seed in range(12):
        texts = [text for family in awkward.families(seed, SPECIALS[1:]) for text in family]
        whole = [found.ids for found in tokenizer.encode_batch(texts, add_special_tokens=False)]
        # Batches of seven end inside a family, so prefixes must carry over too.
        parts = [prefixed.encode(texts[at : at + 7]) for at in range(0, len(texts), 7)]
        assert [ids for part in parts for ids in part] == whole


class Counting:
    def __init__(self, tokenizer):
        self._tokenizer, self.chars = tokenizer, 0

    def __getattr__(self, name):
        def counted(texts=(), **options):
            self.chars += len("".join(texts))
            return getattr(self._tokenizer, name)(*[texts] * bool(texts), **options)

        return counted


@pytest.mark.parametrize("kind", ["bytes", "pattern", "sentencepiece by word", "wordpiece"])
def test_a_shared_prefix_is_tokenized_once(kind):
    counting = Counting(trained(kind))
    texts = [f"{'the parcel is late. ' * 100}{number}" for number in range(100)]
    PrefixTokenizer(counting).encode(texts)
    assert counting.chars < 5 * len(texts[0])


def test_it_knows_the_tokens_that_go_around_a_text():
    tokenizer = trained("wordpiece")
    around = [("<s>", 1), ("<|turn|>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A <|turn|>", None, around)
    prefixed = PrefixTokenizer(tokenizer)
    assert (prefixed.before, prefixed.after) == ([1], [2])
