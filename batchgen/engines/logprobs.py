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
_MAX_CANDIDATES = 128  # that vLLM weighs in one request
_MAX_KNOWN = 4096

_tree_of = lru_cache(maxsize=64)(LabelTree)


def needs_logprobs(request: Request) -> bool:
    return isinstance(KINDS[request.kind], Likelihood | Labels)


def template_options(body: JsonObject) -> JsonObject:
    """Returns what vLLM gives a chat's template. The `/tokenize` of 0.32 works out none of it."""
    given = {k: body[k] for k in ("reasoning_effort", "documents") if body.get(k) is not None}
    effort = given.get("reasoning_effort")
    thinking = {"enable_thinking": effort != "none"} if effort else {}
    return thinking | (body.get("chat_template_kwargs") or {}) | given


def _inherited(body: JsonObject) -> JsonObject:
    """Returns the fields that a request hands on to each completion that is made for it."""
    return {key: body[key] for key in ("model", "cache_salt") if key in body}


class LogprobReader(ABC):
    """Answers those requests, given three things that an engine can do."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Tokens] = {}
        self._ends: dict[str, Tokens] = {}  # of a turn, for each model

    @abstractmethod
    async def tokens(self, body: JsonObject) -> list[int]:
        """Takes a body as vLLM's `/tokenize` does."""

    @abstractmethod
    async def of_prompt(self, fields: JsonObject, ids: list[int]) -> list[float]:
        """Returns the log-probability of each token but the first. `fields` go in the request."""

    @abstractmethod
    async def of_next(
        self, fields: JsonObject, ids: list[int], candidates: list[int]
    ) -> tuple[dict[int, float], int | None]:
        """Returns each candidate's log-probability as the next token, and the cached tokens."""

    async def answer(self, request: Request) -> JsonObject:
        is_likelihood = isinstance(KINDS[request.kind], Likelihood)
        found = await (self._likelihood if is_likelihood else self._labels)(request.body)
        made = {"id": f"cmpl-{uuid.uuid4().hex[:16]}", "created": int(time.time())}
        return made | {"model": request.body["model"]} | found

    async def _likelihood(self, body: JsonObject) -> JsonObject:
        before, (rest,) = await self._split(body, [body["continuation"]])
        ids = [*before, *rest]
        values = (await self.of_prompt(_inherited(body), ids))[len(before) - 1 :]
        return {"object": "likelihood", "logprobs": values, "usage": _usage(len(ids), 0, None)}

    async def _labels(self, body: JsonObject) -> JsonObject:
        model, labels = body["model"], choices_in(body)
        if not labels or media.has_media(body):
            raise InvalidRecord("Probabilities need choices, and a prompt that is only text.")
        spellings = [*labels, *map(_capitalised, labels)]
        if "messages" in body:
            chat = {key: body[key] for key in ("model", *CHAT_FIELDS) if key in body}
            if options := template_options(body):
                chat["chat_template_kwargs"] = options
            ids = await self.tokens(chat)
            end = await self._end_of_turn(model)
            spelt = [await self._label(model, spelling) + end for spelling in spellings]
        else:
            ids, spelt = await self._split(body, spellings)
            end = ()
        if len(set(spelt[: len(labels)])) < len(labels):
            raise InvalidRecord("Two of the choices are the same to this model's tokenizer.")
        # A label as it is written comes first, so it keeps a spelling that another's capital has.
        label_of: dict[Tokens, str] = {}
        for path, label in zip(spelt, labels * 2, strict=True):
            label_of.setdefault(path, label)
        tree = _tree_of(tuple(label_of), bool(end))
        search, requests, cached = await self._search(_inherited(body), ids, tree)
        by_label = dict.fromkeys(labels, 0.0)
        for path, share in zip(tree.spellings, search.shares(), strict=True):
            by_label[label_of[path]] += share
        shares = list(by_label.values())
        best = labels[shares.index(max(shares))]
        is_chat = "messages" in body
        said = {"message": {"role": "assistant", "content": best}} if is_chat else {"text": best}
        return {
            "object": "chat.completion" if is_chat else "text_completion",
            "choices": [{"index": 0, **said, "finish_reason": "stop"}],
            "probabilities": labelled(labels, shares),
            "label_weight": search.label_weight(),
            "usage": _usage(len(ids), requests, cached),
        }

    async def _search(
        self, fields: JsonObject, ids: list[int], tree: LabelTree
    ) -> tuple[LabelSearch, int, int | None]:
        """Returns the finished search, how many requests it made, and the cached prompt tokens."""
        cached: list[int | None] = []  # for each request

        async def follow(prefix: Tokens) -> None:
            tokens = tree.next_tokens[prefix]
            logprobs: dict[int, float] = {}
            for start in range(0, len(tokens), _MAX_CANDIDATES):
                candidates = tokens[start : start + _MAX_CANDIDATES]
                found, count = await self.of_next(fields, [*ids, *prefix], candidates)
                logprobs |= found
                cached.append(count)
            search.add(prefix, logprobs)

        search = LabelSearch(tree)
        await follow(())
        while prefixes := search.wanted():
            await asyncio.gather(*map(follow, prefixes))
        return search, len(cached), cached[0]

    async def _split(self, body: JsonObject, endings: list[str]) -> tuple[list[int], list[Tokens]]:
        """Tokenizes the prompt with each ending. A token that spans the joint is the ending's."""
        if not isinstance(prompt := body["prompt"], str):
            raise InvalidRecord("Log-probabilities need a prompt that is one text.")
        asked = {key: body[key] for key in ("model", "add_special_tokens") if key in body}
        texts = (prompt + ending for ending in ("", *endings))
        encoded = await asyncio.gather(*(self.tokens(asked | {"prompt": text}) for text in texts))
        shared = len(os.path.commonprefix(encoded))  # noqa: RUF071 (these are not paths)
        if not shared or any(len(ids) == shared for ids in encoded[1:]):
            raise InvalidRecord("The prompt, or the text after it, has no token of its own.")
        return encoded[0][:shared], [tuple(ids[shared:]) for ids in encoded[1:]]

    async def _label(self, model: str, label: str) -> Tokens:
        if (known := self._known.get((model, label))) is None:
            body = {"model": model, "prompt": label, "add_special_tokens": False}
            known = tuple(await self.tokens(body)) if label else ()
            if len(self._known) < _MAX_KNOWN:
                self._known[model, label] = known
        return known

    async def _end_of_turn(self, model: str) -> Tokens:
        """Returns the token that the chat template puts after an answer."""
        if model not in self._ends:
            turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant")]
            chat = {"model": model, "messages": turns, "add_generation_prompt": False}
            unended = await self.tokens(chat | {"continue_final_message": True})
            try:
                ended = await self.tokens(chat)
            except InvalidRecord:  # Mistral's tokenizers take no chat that ends with an answer
                ended = await self.tokens(chat | {"messages": [*turns, turns[0]]})
            self._ends[model] = tuple(ended[len(unended) :][:1])
        return self._ends[model]


def _capitalised(label: str) -> str:
    """A model begins its answer as it would a sentence."""
    word = label.lstrip()
    return label.removesuffix(word) + word[:1].upper() + word[1:]


class ServedLogprobs(LogprobReader):
    """Uses the routes of vLLM's server, or its serving code."""

    def __init__(
        self,
        tokenize: Callable[[JsonObject], Awaitable[JsonObject]],
        send: Callable[[Request], Awaitable[JsonObject]],
    ) -> None:
        super().__init__()
        self._tokenize, self._send = tokenize, send

    async def tokens(self, body: JsonObject) -> list[int]:
        return list((await self._tokenize(body))["tokens"])

    async def of_prompt(self, fields: JsonObject, ids: list[int]) -> list[float]:
        (choice,) = (await self._complete(fields, ids, {"prompt_logprobs": 0}))["choices"]
        if not (found := choice.get("prompt_logprobs")):
            raise _unsupported("prompt_logprobs")
        return [one[str(token)]["logprob"] for token, one in zip(ids[1:], found[1:], strict=True)]

    async def of_next(
        self, fields: JsonObject, ids: list[int], candidates: list[int]
    ) -> tuple[dict[int, float], int | None]:
        wanted = {"logprobs": 0, "logprob_token_ids": candidates}
        reply = await self._complete(fields, ids, wanted | {"return_tokens_as_token_ids": True})
        try:
            (found,) = reply["choices"][0]["logprobs"]["top_logprobs"]
            values = {token: found[f"token_id:{token}"] for token in candidates}
        except (LookupError, TypeError):
            raise _unsupported("logprob_token_ids") from None
        return values, tokens_used(reply)[2]

    async def _complete(self, fields: JsonObject, ids: list[int], wanted: JsonObject) -> JsonObject:
        body = fields | {"prompt": ids, "max_tokens": 1, "temperature": 0}
        return await self._send(Request("completion", body | wanted))


def _usage(prompt: int, completion: int, cached: int | None) -> JsonObject:
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return counts | {"total_tokens": prompt + completion} | details


def _unsupported(parameter: str) -> Misconfigured:
    return Misconfigured(
        f"The server ignores `{parameter}`, which this request needs.\n"
        "Use engine.type: vllm, or a recent vLLM server."
    )
