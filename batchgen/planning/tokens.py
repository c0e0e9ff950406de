"""Counts a request's prompt tokens with the model's own tokenizer and chat template."""

import importlib.util
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from batchgen import jsontext
from batchgen.engines import models
from batchgen.engines.hub_retries import with_retries
from batchgen.engines.logprobs import template_options
from batchgen.errors import BatchgenError, UsageError, describe, missing_extra
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.requests.chat import Chat
from batchgen.requests.kinds import KINDS
from batchgen.requests.responses import as_chat
from batchgen.requests.scoring import Score
from batchgen.run.claim import existing_job
from batchgen.spec.job import Job
from batchgen.state.output import Output

_SUFFIXES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2, "": 1}


@dataclass(frozen=True)
class TokenizerSource:
    name: str | None  # None if tokens cannot be counted
    revision: str | None = None
    max_length: int | None = None
    why_not: str | None = None


def as_pinned(job: Job) -> Job:
    """Returns the job with the commit that it began on, if it has begun, as its revision."""
    # Other settings, or an output that cannot be read, are for `submit` to refuse.
    with suppress(BatchgenError):
        if models.is_hub_id(job.model.name) and "/" in job.model.name:
            state = existing_job(job, Output.open(job.output))
            return job.at_commit(state.model_revision if state else None)
    return job


def find_tokenizer(job: Job) -> TokenizerSource:
    """Raises only for a model that batchgen would load. A server's may be known to it alone."""
    if job.request.program:
        why_not = "A program's requests are not known before it runs. Try it with --sample."
        return TokenizerSource(None, why_not=why_not)
    if importlib.util.find_spec("transformers") is None:
        return TokenizerSource(None, why_not=str(missing_extra("Counting tokens", "tokenizer")))
    try:
        if not job.engine.traits.loads_model and "/" not in job.model.name:
            raise BatchgenError(f"{job.model.name} is not a hub id or a folder.")
        facts = models.look_up(as_pinned(job))
    except BatchgenError as error:
        if job.engine.traits.loads_model:
            raise
        return TokenizerSource(None, why_not=f"Tokens were not counted. {error}")
    max_length = _max_model_len(job)
    if max_length is None:
        max_length = facts.max_length
    name, revision = models.tokenizer_name(job, facts.revision)
    return TokenizerSource(name, revision, max_length)


def _max_model_len(job: Job) -> int | None:
    """Reads the setting as vLLM does, so `8k` is 8,000 and `8K` is 8,192."""
    setting = str(job.engine.args.get("max_model_len"))
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", setting)
    if match is None:
        return None
    number, suffix = match.groups()
    return int(float(number) * _SUFFIXES[suffix])


class _Encoded(str):
    """Holds a chat's text with its ids. Mistral's control tokens cannot be encoded from text."""

    ids: list[int]


class Tokenizer:
    def __init__(self, job: Job, source: TokenizerSource) -> None:
        self._args = job.engine.args
        name = models.local_copy(source.name or "", job, weights=False)
        self._tokenizer = _load(
            name,
            self._args.get("tokenizer_mode"),
            revision=source.revision,
            token=self._args.get("hf_token"),
            trust_remote_code=bool(self._args.get("trust_remote_code")),
        )

    def texts(self, kind: str, body: JsonObject) -> list[str | list[int]]:
        """Returns what the model reads, once for each of the request's prompts."""
        request_kind = KINDS[kind]
        prompt = body[request_kind.prompt_key]
        if isinstance(request_kind, Score):
            separator = self._tokenizer.sep_token or ""
            pairs = request_kind.pairs(body)
            return [separator.join(map(jsontext.as_text, pair)) for pair in pairs] or [""]
        if kind == "likelihood":
            return [prompt + body["continuation"]]
        if kind == "responses":
            chat = as_chat(body) or {}
            prompt = chat.get("messages") or jsontext.as_text(prompt)
        if isinstance(prompt, str) or isinstance(prompt[0], int):
            return [prompt]
        if isinstance(prompt[0], dict) and request_kind.takes_chats:
            return [self._chat_text(prompt, body)]
        return list(prompt)

    def _chat_text(self, messages: list[JsonObject], body: JsonObject) -> str:
        is_mistral = type(self._tokenizer).__name__ == "MistralCommonBackend"
        if not (is_mistral or self._tokenizer.chat_template or "chat_template" in self._args):
            raise BatchgenError("The model has no chat template. Set request.task: completion.")
        render = partial(
            self._tokenizer.apply_chat_template,
            [message | {"content": _text_of(message.get("content"))} for message in messages],
            tools=body.get("tools"),
            add_generation_prompt=body.get("add_generation_prompt", True),
            continue_final_message=body.get("continue_final_message", False),
        )
        try:
            if is_mistral:
                ids = render(return_dict=False)
                text = _Encoded(self._tokenizer.decode(ids))
                text.ids = ids
                return text
            options = self._args.get("default_chat_template_kwargs", {}) | template_options(body)
            template = self._args.get("chat_template")
            return str(render(chat_template=template, tokenize=False, **options))
        except Exception as error:
            raise InvalidRecord(f"The chat template refuses it: {describe(error)}") from None

    def encode(self, texts: list[str], kind: str) -> list[list[int]]:
        is_chat = isinstance(KINDS[kind], Chat)  # its template has written the special tokens
        encoded = self._tokenizer(texts, add_special_tokens=not is_chat, verbose=False)
        pairs = zip(texts, encoded["input_ids"], strict=True)
        return [text.ids if isinstance(text, _Encoded) else ids for text, ids in pairs]


@cache
def _load(name: str, mode: str | None, **options: Any) -> Any:
    """AutoTokenizer finds Mistral's tekken.json, but not its older tokenizer.model.v3."""
    import transformers

    class_names = ["AutoTokenizer", "MistralCommonBackend"]
    if mode == "mistral":
        class_names = ["MistralCommonBackend"]
    elif mode in ("hf", "slow"):
        options["mistral_format"] = False
    causes = []
    for class_name in class_names:
        try:
            return with_retries(getattr(transformers, class_name).from_pretrained, name, **options)
        except (OSError, ValueError, ImportError) as error:
            causes.append(describe(error))
    raise UsageError(
        f"Cannot load the tokenizer of {name}: {causes[0]}\n"
        "Set engine.args.tokenizer to a hub id or a folder that has one."
    )


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if "text" in part)
    return content or ""
