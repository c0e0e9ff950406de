"""Works out likelihoods and labels' probabilities, from a model's log-probabilities for tokens."""

import asyncio
import math
import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence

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
_MOST_CANDIDATES = 128  # that vLLM weighs in one request
_MOST_KNOWN = 4096

Tokens = tuple[int, ...]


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
        paths = list(label_of)
        steps, cached = await self._steps(_inherited(body), ids, paths)
        totals = [sum(steps[path[: n + 1]] for n in range(len(path))) for path in paths]
        by_label = dict.fromkeys(labels, 0.0)
        for path, share in zip(paths, shares_of(paths, totals), strict=True):
            by_label[label_of[path]] += share
        shares = list(by_label.values())
        best = labels[shares.index(max(shares))]
        is_chat = "messages" in body
        said = {"message": {"role": "assistant", "content": best}} if is_chat else {"text": best}
        return {
            "object": "chat.completion" if is_chat else "text_completion",
            "choices": [{"index": 0, **said, "finish_reason": "stop"}],
            "probabilities": labelled(labels, shares),
            "label_weight": _weight_of(paths, steps, bool(end)),
            "usage": _usage(len(ids), len(steps), cached),
        }

    async def _steps(
        self, fields: JsonObject, ids: list[int], paths: list[Tokens]
    ) -> tuple[dict[Tokens, float], int | None]:
        """Weighs each token of each label, with one request for each distinct beginning."""
        following: dict[Tokens, dict[int, None]] = {}
        for path in paths:
            for n, token in enumerate(path):
                following.setdefault(path[:n], {})[token] = None
        asks = [
            (start, list(tokens)[n : n + _MOST_CANDIDATES])
            for start, tokens in following.items()
            for n in range(0, len(tokens), _MOST_CANDIDATES)
        ]
        # The first puts the prompt in the cache for the others.
        first = await self.of_next(fields, ids, asks[0][1])
        others = (self.of_next(fields, [*ids, *start], tokens) for start, tokens in asks[1:])
        answers = [first, *await asyncio.gather(*others)]
        steps = {
            (*start, token): values[token]
            for (start, tokens), (values, _) in zip(asks, answers, strict=True)
            for token in tokens
        }
        return steps, first[1]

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
            if len(self._known) < _MOST_KNOWN:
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


def _weight_of(paths: Sequence[Tokens], steps: dict[Tokens, float], has_end: bool) -> float:
    """Returns how likely the model is to begin a label, and in a chat to stop after it.

    The tokens between are left out, or a long label would weigh nothing for its length alone.
    """
    best: dict[int, float] = {}
    for path in paths:
        end = steps[path] if has_end and len(path) > 1 else 0
        if path:
            best[path[0]] = max(best.get(path[0], 0), math.exp(steps[path[:1]] + end))
    return sum(best.values())


def shares_of(paths: Sequence[Tokens], totals: Sequence[float]) -> list[float]:
    """Turns log-probabilities into shares. A label gives up what belongs to longer ones."""
    top = max(totals)
    left = {path: math.exp(total - top) for path, total in zip(paths, totals, strict=True)}
    whole = dict(left)
    for path in paths:
        starts = (path[:n] for n in reversed(range(len(path))))
        if (shorter := next((start for start in starts if start in whole), None)) is not None:
            left[shorter] = max(0, left[shorter] - whole[path])
    return [left[path] / sum(left.values()) for path in paths]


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
