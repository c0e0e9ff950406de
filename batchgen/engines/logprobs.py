"""Works out likelihoods and labels' probabilities, from a model's log-probabilities for tokens."""

import asyncio
import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import lru_cache

from batchgen.engines.label_tree import LabelSearch, LabelTree, Tokens
from batchgen.errors import Misconfigured
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Request
from batchgen.requests.base import tokens_used
from batchgen.requests.classification import labelled
from batchgen.requests.kinds import KINDS
from batchgen.requests.likelihood import Labels, Likelihood, choices_in
from batchgen.sources import media

# These fields decide what a chat's prompt becomes.
CHAT_FIELDS = ("messages", "tools", "chat_template", "chat_template_kwargs",
               "add_generation_prompt", "continue_final_message", "add_special_tokens",
               "reasoning_effort", "documents")  # fmt: skip
_TEMPLATE_FIELDS = ("reasoning_effort", "documents")  # which vLLM hands on to the template
_MAX_CANDIDATES = 128  # that vLLM weighs in one request
_MAX_CACHED_LABELS = 4096
_WHAT_HAS_LOGPROBS = (
    "Use engine.type: vllm, or a recent `vllm serve`. For labels alone, drop `probabilities`."
)

_tree_of = lru_cache(maxsize=64)(LabelTree)


def needs_logprobs(request: Request) -> bool:
    return isinstance(KINDS[request.kind], Likelihood | Labels)


def template_options(body: JsonObject) -> JsonObject:
    """Returns the variables that vLLM gives a chat's template for this request.

    The `/tokenize` route of vLLM 0.32 does not derive them from the request's fields itself.
    """
    given = {key: body[key] for key in _TEMPLATE_FIELDS if body.get(key) is not None}
    options: JsonObject = {}
    if effort := given.get("reasoning_effort"):
        options["enable_thinking"] = effort != "none"
    explicit = body.get("chat_template_kwargs") or {}
    return options | explicit | given


def _inherited(body: JsonObject) -> JsonObject:
    """Returns the fields that a request hands on to each completion that is made for it."""
    return {key: body[key] for key in ("model", "cache_salt") if key in body}


class LogprobReader(ABC):
    """Answers requests for a likelihood or for labels' probabilities.

    A subclass supplies the three operations that need an engine.
    """

    def __init__(self) -> None:
        self._tokens_of_labels: dict[tuple[str, str], Tokens] = {}  # by model and label
        self._ends_of_turn: dict[str, Tokens] = {}  # by model

    @abstractmethod
    async def tokenize(self, body: JsonObject) -> list[int]:
        """Returns the prompt's token ids. The body is one for vLLM's `/tokenize`."""

    @abstractmethod
    async def prompt_logprobs(self, fields: JsonObject, ids: list[int]) -> list[float]:
        """Returns the log-probability of each token but the first. `fields` go in the request."""

    @abstractmethod
    async def next_token_logprobs(
        self, fields: JsonObject, ids: list[int], candidates: list[int]
    ) -> tuple[dict[int, float], int | None]:
        """Returns each candidate's log-probability after `ids`, and the count of cached tokens."""

    async def answer(self, request: Request) -> JsonObject:
        if isinstance(KINDS[request.kind], Likelihood):
            answer = await self._likelihood(request.body)
        else:
            answer = await self._labels(request.body)
        header = {
            "id": f"cmpl-{uuid.uuid4().hex[:16]}",
            "created": int(time.time()),
            "model": request.body["model"],
        }
        return header | answer

    async def _likelihood(self, body: JsonObject) -> JsonObject:
        prompt_ids, (continuation_ids,) = await self._split(body, [body["continuation"]])
        ids = [*prompt_ids, *continuation_ids]
        logprobs = await self.prompt_logprobs(_inherited(body), ids)
        start = len(prompt_ids) - 1  # the first token has no log-probability
        return {
            "object": "likelihood",
            "logprobs": logprobs[start:],
            "usage": _usage(prompt=len(ids), completion=0, cached=None),
        }

    async def _labels(self, body: JsonObject) -> JsonObject:
        model = body["model"]
        labels = choices_in(body)
        if not labels or media.has_media(body):
            raise InvalidRecord("Probabilities need choices, and a prompt that is only text.")

        # Each label has two spellings: as it is written, and capitalised.
        texts = [*labels, *map(_capitalised, labels)]
        is_chat = "messages" in body
        if is_chat:
            chat = {key: body[key] for key in ("model", *CHAT_FIELDS) if key in body}
            if options := template_options(body):
                chat["chat_template_kwargs"] = options
            ids = await self.tokenize(chat)
            end = await self._end_of_turn(model)
            spellings = [await self._label_tokens(model, text) + end for text in texts]
        else:
            ids, spellings = await self._split(body, texts)
            end = ()
        as_written = spellings[: len(labels)]
        if len(set(as_written)) < len(labels):
            raise InvalidRecord("Two of the choices are the same to this model's tokenizer.")
        # With the labels "a" and "A", the spelling "A" belongs to the label that is written so.
        label_of: dict[Tokens, str] = {}
        for spelling, label in zip(spellings, labels * 2, strict=True):
            label_of.setdefault(spelling, label)

        tree = _tree_of(tuple(label_of), has_end=bool(end))
        search, request_count, cached = await self._search(_inherited(body), ids, tree)
        by_label = dict.fromkeys(labels, 0.0)
        for spelling, share in zip(tree.spellings, search.shares(), strict=True):
            by_label[label_of[spelling]] += share
        shares = list(by_label.values())
        best = labels[shares.index(max(shares))]

        choice: JsonObject = {"index": 0}
        if is_chat:
            choice["message"] = {"role": "assistant", "content": best}
        else:
            choice["text"] = best
        choice["finish_reason"] = "stop"
        return {
            "object": "chat.completion" if is_chat else "text_completion",
            "choices": [choice],
            "probabilities": labelled(labels, shares),
            "label_weight": search.label_weight(),
            # Each request generated one token.
            "usage": _usage(prompt=len(ids), completion=request_count, cached=cached),
        }

    async def _search(
        self, fields: JsonObject, ids: list[int], tree: LabelTree
    ) -> tuple[LabelSearch, int, int | None]:
        """Returns the finished search, how many requests it made, and the cached prompt tokens."""
        cached_counts: list[int | None] = []  # one for each request

        async def follow(prefix: Tokens) -> None:
            tokens = tree.next_tokens[prefix]
            logprobs: dict[int, float] = {}
            for start in range(0, len(tokens), _MAX_CANDIDATES):
                candidates = tokens[start : start + _MAX_CANDIDATES]
                batch, cached = await self.next_token_logprobs(fields, [*ids, *prefix], candidates)
                logprobs |= batch
                cached_counts.append(cached)
            search.add(prefix, logprobs)

        search = LabelSearch(tree)
        await follow(())
        while prefixes := search.next_prefixes():
            await asyncio.gather(*map(follow, prefixes))
        return search, len(cached_counts), cached_counts[0]

    async def _split(self, body: JsonObject, endings: list[str]) -> tuple[list[int], list[Tokens]]:
        """Returns the tokens of the prompt, and those of each ending when it follows the prompt.

        A token that covers the end of the prompt and the start of an ending is the ending's.
        """
        prompt = body["prompt"]
        if not isinstance(prompt, str):
            raise InvalidRecord("Log-probabilities need a prompt that is one text.")
        fields = {key: body[key] for key in ("model", "add_special_tokens") if key in body}
        calls = [self.tokenize(fields | {"prompt": prompt + ending}) for ending in ("", *endings)]
        encoded = await asyncio.gather(*calls)
        alone, *with_endings = encoded
        shared = len(os.path.commonprefix(encoded))  # noqa: RUF071 (these are not paths)
        if not shared or any(len(ids) == shared for ids in with_endings):
            raise InvalidRecord("The prompt, or the text after it, has no token of its own.")
        return alone[:shared], [tuple(ids[shared:]) for ids in with_endings]

    async def _label_tokens(self, model: str, label: str) -> Tokens:
        tokens = self._tokens_of_labels.get((model, label))
        if tokens is None:
            body = {"model": model, "prompt": label, "add_special_tokens": False}
            tokens = tuple(await self.tokenize(body)) if label else ()
            if len(self._tokens_of_labels) < _MAX_CACHED_LABELS:
                self._tokens_of_labels[model, label] = tokens
        return tokens

    async def _end_of_turn(self, model: str) -> Tokens:
        """Returns the one token that the chat template puts after an answer, if it puts any."""
        if model not in self._ends_of_turn:
            question = {"role": "user", "content": "Hi"}
            answer = {"role": "assistant", "content": "Hi"}
            chat = {"model": model, "messages": [question, answer], "add_generation_prompt": False}
            unended = await self.tokenize(chat | {"continue_final_message": True})
            try:
                ended = await self.tokenize(chat)
            except InvalidRecord:  # Mistral's tokenizers take no chat that ends with an answer
                ended = await self.tokenize(chat | {"messages": [question, answer, question]})
            after_answer = ended[len(unended) :]
            self._ends_of_turn[model] = tuple(after_answer[:1])
        return self._ends_of_turn[model]


def _capitalised(label: str) -> str:
    """A model begins its answer as it would a sentence."""
    word = label.lstrip()
    leading_space = label.removesuffix(word)
    return leading_space + word[:1].upper() + word[1:]


class ServedLogprobs(LogprobReader):
    """Uses the routes of vLLM's server, or its serving code."""

    def __init__(
        self,
        tokenize: Callable[[JsonObject], Awaitable[JsonObject]],
        send: Callable[[Request], Awaitable[JsonObject]],
    ) -> None:
        super().__init__()
        self._tokenize = tokenize
        self._send = send

    async def tokenize(self, body: JsonObject) -> list[int]:
        try:
            tokens = (await self._tokenize(body)).get("tokens")
        except (InvalidRecord, Misconfigured):
            await self._require_tokenizer(body)
            raise
        if not tokens:
            await self._require_tokenizer(body)
        return list(tokens or ())

    async def _require_tokenizer(self, body: JsonObject) -> None:
        """Raises Misconfigured if the server cannot tokenize even a tiny prompt of this kind."""
        kind = KINDS["chat" if "messages" in body else "completion"]
        probe = {"model": body["model"]} | kind.probes({})[0]
        try:
            prompt = {key: probe[key] for key in ("model", kind.prompt_key)}
            if (await self._tokenize(prompt)).get("tokens"):
                return
            symptom = "It gives no tokens."
        except (InvalidRecord, Misconfigured) as error:
            symptom = str(error).partition("\n")[0]
        # If the model's name, the key or the chat template is what is wrong, this says so.
        await self._send(Request(kind.name, probe))
        raise Misconfigured(
            "The server lacks vLLM's /tokenize route, which probabilities and likelihoods need. "
            f"{symptom}\n{_WHAT_HAS_LOGPROBS}"
        )

    async def prompt_logprobs(self, fields: JsonObject, ids: list[int]) -> list[float]:
        reply = await self._complete(fields, ids, {"prompt_logprobs": 0})
        (choice,) = reply["choices"]
        entries = choice.get("prompt_logprobs")  # one for each token; the first is null
        if not entries:
            raise _unsupported("prompt_logprobs")
        pairs = zip(ids[1:], entries[1:], strict=True)
        return [entry[str(token)]["logprob"] for token, entry in pairs]

    async def next_token_logprobs(
        self, fields: JsonObject, ids: list[int], candidates: list[int]
    ) -> tuple[dict[int, float], int | None]:
        params = {
            "logprobs": 0,
            "logprob_token_ids": candidates,
            "return_tokens_as_token_ids": True,
        }
        reply = await self._complete(fields, ids, params)
        try:
            (top_logprobs,) = reply["choices"][0]["logprobs"]["top_logprobs"]
            logprobs = {token: top_logprobs[f"token_id:{token}"] for token in candidates}
        except (LookupError, TypeError):
            raise _unsupported("logprob_token_ids") from None
        _, _, cached = tokens_used(reply)
        return logprobs, cached

    async def _complete(self, fields: JsonObject, ids: list[int], params: JsonObject) -> JsonObject:
        body = fields | {"prompt": ids, "max_tokens": 1, "temperature": 0}
        return await self._send(Request("completion", body | params))


def _usage(prompt: int, completion: int, cached: int | None) -> JsonObject:
    usage: JsonObject = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if cached is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    return usage


def _unsupported(parameter: str) -> Misconfigured:
    return Misconfigured(
        f"The server ignores `{parameter}`, which probabilities and likelihoods need.\n"
        + _WHAT_HAS_LOGPROBS
    )
