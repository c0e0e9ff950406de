"""Runs a request with `choices` only until its label is decided, and gives vLLM's own answer.

Where the first token usually decides, it is sampled with no grammar, among the tokens that the
grammar would allow. Otherwise the request keeps its grammar, and is ended early.
"""

import asyncio
import copy
import random
from typing import Any

from msgspec.structs import replace
from vllm.platforms import current_platform
from vllm.v1.structured_output.utils import choice_as_grammar

from batchgen.engines.vllm.direct.choices import Choices, ChoiceWatcher, Vocabulary
from batchgen.engines.vllm.direct.feed import Feed, Sequence
from batchgen.jsontext import JsonObject
from batchgen.requests.likelihood import choices_in

# None of these can end an answer, keep it from ending, or add to its text.
_HARMLESS_FIELDS = {
    *("model", "user", "cache_salt", "n", "structured_outputs", "skip_special_tokens"),
    *("add_special_tokens", "add_generation_prompt", "chat_template_kwargs", "reasoning_effort"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}
# In other vocabularies, an answer's text is not just the bytes of its tokens.
_BYTE_VOCABULARIES = ("BYTE_LEVEL", "BYTE_FALLBACK")
_BROKEN_CHARACTER = "\ufffd".encode()


class Chooser:
    def __init__(self, llm: Any, feed: Feed) -> None:
        self._llm = llm
        self._feed = feed
        self._vocabulary: asyncio.Task[Vocabulary | None] | None = None
        self._special_tokens: list[int] = []
        self._seeds = random.Random(llm.model_config.seed)
        # The older runner of vLLM 0.32 copies a [requests, vocabulary] mask to the GPU each step.
        has_new_runner = getattr(llm.vllm_config, "use_v2_model_runner", True)
        self._can_allow_tokens = has_new_runner or current_platform.is_cpu()

    async def choices_for(self, fields: JsonObject, params: Any) -> Choices | None:
        """Returns None if the requests of a shape must run to their end.

        `fields` are the shape's, and `params` are the sampling parameters that vLLM made of them.
        """
        labels = choices_in(fields)
        if not labels or "" in labels or not fields.keys() <= _HARMLESS_FIELDS:
            return None
        if not self._only_the_grammar_constrains(fields, params):
            return None
        if self._vocabulary is None:
            self._vocabulary = asyncio.create_task(asyncio.to_thread(self._read_vocabulary))
        vocabulary = await asyncio.shield(self._vocabulary)
        if vocabulary is None:
            return None
        # The grammar and the detokenizer have special rules for these, so no label may hold one.
        tokens = (*self._special_tokens, *params.all_stop_token_ids)
        reserved = {vocabulary.pieces[token] for token in tokens if token < len(vocabulary.pieces)}
        text = "\n".join(labels).encode()
        if any(piece and piece in text for piece in (*reserved, _BROKEN_CHARACTER)):
            return None
        return Choices(labels, vocabulary)

    async def run(self, request: Any, choices: Choices) -> tuple[Sequence | None, str | None]:
        """Returns what the engine gave, and the label if the answer was ended early."""
        params = request.sampling_params
        first = None  # the run that samples only the first token
        if self._can_allow_tokens and choices.first_token_usually_decides(params.max_tokens):
            is_unseeded = params.temperature > 0 and params.seed is None
            if is_unseeded and not choices.first_token_always_decides(params.max_tokens):
                # A second run must draw the same first token, or it would bias the labels.
                params.seed = self._seeds.getrandbits(63)
            first = await self._feed.run(_first_token_request(request, choices))
            if first is None:
                return None, None
            written = choices.pieces[first.tokens[0]]
            if label := choices.label(written, count=1, max_tokens=params.max_tokens):
                return first, label
        watcher = ChoiceWatcher(choices, params.max_tokens)
        sequence = await self._feed.run(request, watcher)
        if first and sequence:
            sequence.prefill = first.prefill  # the second run found the first's prompt cached
        return sequence, watcher.label

    def _only_the_grammar_constrains(self, fields: JsonObject, params: Any) -> bool:
        """Tells whether xgrammar's grammar of the choices is all that limits the tokens."""
        structured = params.structured_outputs
        if structured is None or structured._backend != "xgrammar":
            return False
        if structured.grammar != choice_as_grammar(fields["structured_outputs"]["choice"]):
            return False
        # With a reasoning parser, the grammar waits for the end of the model's thinking.
        if self._llm.vllm_config.structured_outputs_config.reasoning_parser:
            return False
        return not self._llm.model_config.logits_processors

    def _read_vocabulary(self) -> Vocabulary | None:
        import xgrammar  # slow to import, and most jobs have no grammar

        tokenizer = self._llm.renderer.tokenizer
        added = tokenizer.added_tokens_decoder
        self._special_tokens = [token for token in added if added[token].special]
        size = self._llm.model_config.get_vocab_size()
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=size)
        if info.vocab_type.name not in _BYTE_VOCABULARIES:
            return None
        pieces = info.decoded_vocab
        padding = [b""] * (size - len(pieces))  # a model may have more ids than its tokenizer
        return Vocabulary([*pieces, *padding])


def _first_token_request(request: Any, choices: Choices) -> Any:
    params = copy.copy(request.sampling_params)
    params.structured_outputs = None
    params.allowed_token_ids = choices.first_tokens
    params.max_tokens = 1
    return replace(request, request_id=f"{request.request_id}-first", sampling_params=params)
