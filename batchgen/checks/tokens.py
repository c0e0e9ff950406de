"""Counts a request's prompt tokens with the model's own tokenizer and chat template."""

import importlib.util
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from batchgen import jsontext
from batchgen.engines import models
from batchgen.errors import BatchgenError, describe, missing_extra
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.requests.chat import Chat
from batchgen.requests.kinds import KINDS
from batchgen.requests.responses import as_chat
from batchgen.requests.scoring import Score
from batchgen.spec.job import Job

_SUFFIXES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2, "": 1}


@dataclass(frozen=True)
class TokenizerSource:
    name: str | None  # None if tokens cannot be counted
    revision: str | None = None
    max_length: int | None = None
    why_not: str | None = None


def find_tokenizer(job: Job) -> TokenizerSource:
    """A server's model may well be one that only the server knows."""
    if importlib.util.find_spec("transformers") is None:
        return TokenizerSource(None, why_not=str(missing_extra("Counting tokens", "tokenizer")))
    try:
        if job.engine.type != "vllm" and "/" not in job.model.name:
            raise BatchgenError(f"{job.model.name} is not a hub id or a folder.")
        facts = models.look_up(job)
    except BatchgenError as error:
        if job.engine.type == "vllm":
            raise
        return TokenizerSource(None, why_not=f"Tokens were not counted. {error}")
    written = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", str(job.engine.args.get("max_model_len")))
    limit = int(float(written[1]) * _SUFFIXES[written[2]]) if written else facts.max_length
    if own := job.engine.args.get("tokenizer"):
        return TokenizerSource(own, job.engine.args.get("tokenizer_revision"), limit)
    return TokenizerSource(job.model.name, facts.revision, limit)


class Tokenizer:
    def __init__(self, job: Job, source: TokenizerSource) -> None:
        self._args = job.engine.args
        name = models.local_copy(source.name or "", job, weights=False)
        self._tokenizer = _load(name, source.revision, bool(self._args.get("trust_remote_code")))

    def texts(self, kind: str, body: JsonObject) -> list[str | list[int]]:
        """Returns what the model reads, once for each of the request's prompts."""
        prompt = body[KINDS[kind].prompt_key]
        if isinstance(paired := KINDS[kind], Score):
            joint = self._tokenizer.sep_token or ""
            return [joint.join(map(jsontext.as_text, pair)) for pair in paired.pairs(body)] or [""]
        if kind == "likelihood":
            return [prompt + body["continuation"]]
        if kind == "responses":
            prompt = (as_chat(body) or {}).get("messages") or jsontext.as_text(prompt)
        if isinstance(prompt, str) or isinstance(prompt[0], int):
            return [prompt]
        if not (isinstance(prompt[0], dict) and KINDS[kind].takes_chats):
            return list(prompt)
        if not self._tokenizer.chat_template and "chat_template" not in self._args:
            raise BatchgenError("The model has no chat template. Set request.task: completion.")
        try:
            text = self._tokenizer.apply_chat_template(
                [message | {"content": _text_of(message.get("content"))} for message in prompt],
                tools=body.get("tools"),
                chat_template=self._args.get("chat_template"),
                add_generation_prompt=body.get("add_generation_prompt", True),
                continue_final_message=body.get("continue_final_message", False),
                tokenize=False,
                **self._args.get("default_chat_template_kwargs", {})
                | body.get("chat_template_kwargs", {}),
            )
        except Exception as error:
            raise InvalidRecord(f"The chat template refuses it: {describe(error)}") from None
        return [text]

    def encode(self, texts: list[str], kind: str) -> list[list[int]]:
        # A chat template writes its own special tokens.
        found = self._tokenizer(
            texts, add_special_tokens=not isinstance(KINDS[kind], Chat), verbose=False
        )
        return list(found["input_ids"])


@cache
def _load(name: str, revision: str | None, trusted: bool) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trusted)


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if "text" in part)
    return content or ""
