"""Finds out how a server enforces `choices` and `regex`, and sends each request that way.

Requests hold both in vLLM's `structured_outputs`, which other servers ignore or refuse. So the
server is first sent a tiny request in each form, which allows only one odd word.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from enum import Enum, auto

from batchgen.engines.base import Misconfigured, TryAgain
from batchgen.jsontext import JsonObject
from batchgen.records import LENGTH_KEYS, ErrorCode, InvalidRecord, Request
from batchgen.requests import grammars
from batchgen.requests.answer_schema import schema_of
from batchgen.requests.base import NoAnswer
from batchgen.requests.choice_forms import CHOICE_FORMS, ChoiceForm
from batchgen.requests.constraints import Choices
from batchgen.requests.generation import Generation
from batchgen.requests.kinds import KINDS
from batchgen.requests.likelihood import choices_in
from batchgen.requests.reply_choice import ReplyChoice
from batchgen.secrets import is_credential
from batchgen.spec.job import Job

Send = Callable[[Request], Awaitable[JsonObject]]

# The second is for a model that reasons before a constraint applies.
_PROBE_LIMITS = (16, 1024)
_PROBE_TRIES = 2
_REGEX_FIELDS = ("guided_regex", "regex")  # the names that an older vLLM and SGLang have
_IGNORES_REGEX = (
    "The server does not enforce a regex, which batchgen sends in vLLM's `structured_outputs`. "
    "Use `json_schema` or `choices` in its place, or a grammar in the server's own parameter."
)
_IGNORES_ALL = (
    "The server enforces neither choices, a regex, a grammar nor a JSON schema. An answer that "
    "does not keep to request.choices or request.regex by itself is `bad_output`."
)


class _Verdict(Enum):
    ENFORCED = auto()
    IGNORED = auto()  # or refused
    UNKNOWN = auto()  # the model wrote no answer, as when it only reasons


class ConstraintSupport:
    def __init__(self, send: Send) -> None:
        """`send` sends a request as it is."""
        self._send = send
        self._enforces_nothing = False
        self._lock = asyncio.Lock()
        # By the kind of request, and the names of the fields that its probe depends on.
        self._known: dict[tuple[str, ...], ChoiceForm | None] = {}

    async def send(self, request: Request) -> JsonObject:
        """Returns the response that a server which knows `structured_outputs` would give."""
        constraint = _odd_word_like(request)
        if constraint is None:
            return await self._send(request)
        form = await self._form_for(request, constraint)
        if form is None:
            return await self._send(request)
        choices = choices_in(request.body)
        if not choices:
            raise InvalidRecord(_IGNORES_REGEX)
        response = await self._send(replace(request, body=form.ask(request.body, choices)))
        _unwrap_labels(response, form)
        return response

    def warnings_for(self, job: Job) -> list[str]:
        if self._enforces_nothing and (job.request.choices or job.request.regex):
            return [_IGNORES_ALL]
        return []

    async def _form_for(self, request: Request, constraint: JsonObject) -> ChoiceForm | None:
        """Returns the form that the server needs for choices, or None to change nothing."""
        names = (*constraint[grammars.VLLM_FIELD], *constraint, _length_key(request))
        key = (request.kind, *names)
        if key not in self._known:
            async with self._lock:
                if key not in self._known:
                    self._known[key] = await self._find_form(request, constraint)
        return self._known[key]

    async def _find_form(self, request: Request, constraint: JsonObject) -> ChoiceForm | None:
        if await self._try(request, constraint, None) is not _Verdict.IGNORED:
            return None
        for form in CHOICE_FORMS:
            if await self._try(request, {}, form) is _Verdict.ENFORCED:
                return form
        # The model may keep to the constraint because its prompt says so.
        self._enforces_nothing = True
        return None

    async def _try(
        self, request: Request, constraint: JsonObject, form: ChoiceForm | None
    ) -> _Verdict:
        verdict = _Verdict.UNKNOWN
        for limit in _PROBE_LIMITS:
            plain = _plain_probe(request) | {_length_key(request): limit}
            verdict = await self._probe(Request(request.kind, plain), constraint, form)
            if verdict is not _Verdict.UNKNOWN:
                break
        return verdict

    async def _probe(
        self, plain: Request, constraint: JsonObject, form: ChoiceForm | None
    ) -> _Verdict:
        body = plain.body | constraint
        if form:
            body = form.ask(body, [grammars.ODD_WORD])
        response = await self._response_or_none(replace(plain, body=body), plain)
        if response is None:
            return _Verdict.IGNORED
        if form:
            _unwrap_labels(response, form)
        return _verdict_on(plain.kind, response)

    async def _response_or_none(self, probe: Request, plain: Request) -> JsonObject | None:
        """Returns None if the server refuses the probe. It raises if the server is at fault."""
        for _ in range(_PROBE_TRIES):
            try:
                return await self._send(probe)
            except InvalidRecord:
                return None
            except (TryAgain, Misconfigured) as error:
                if isinstance(error, TryAgain) and error.code is ErrorCode.TIMEOUT:
                    raise  # a server that is slow to build a grammar has not refused it
                # Some servers refuse with a 500 or a 404. One that is down fails this too.
                await self._send(plain)
        return None


def _odd_word_like(request: Request) -> JsonObject | None:
    """Returns the request's own fields for choices or a regex, allowing only the odd word.

    Returns None if it has neither, or if it also has a schema or a grammar.
    """
    body = request.body
    given = body.get(grammars.VLLM_FIELD)
    if not isinstance(given, dict) or request.kind not in ("chat", "completion"):
        return None
    if schema_of(body) is not None or grammars.fields_in(body):
        return None
    word = grammars.ODD_WORD
    if choices_in(body):
        older = {"guided_choice": [word]} if body.get("guided_choice") else {}
        return {grammars.VLLM_FIELD: {"choice": [word]}} | older
    if given.get("regex"):
        others = {name: word for name in _REGEX_FIELDS if body.get(name)}
        return {grammars.VLLM_FIELD: {"regex": word}} | others
    return None


def _length_key(request: Request) -> str:
    """OpenAI's reasoning models refuse `max_tokens`, so a probe has the request's own name."""
    given = [key for key in LENGTH_KEYS if key in request.body]
    return given[0] if given else "max_tokens"


def _plain_probe(request: Request) -> JsonObject:
    kind = KINDS[request.kind]
    assert isinstance(kind, Generation)
    copied = {
        name: value
        for name, value in request.body.items()
        if name in grammars.PROBE_FIELDS or is_credential(name)
    }
    return copied | {kind.prompt_key: kind.probe_prompt(wants_json=False)}


def _verdict_on(kind_name: str, response: JsonObject) -> _Verdict:
    kind = KINDS[kind_name]
    assert isinstance(kind, Generation)
    try:
        given = response["choices"][0]
        message, content = kind.read_choice(given)
        text = ReplyChoice.read(message, content, given.get("finish_reason")).text
    except (NoAnswer, LookupError, TypeError, AttributeError):
        return _Verdict.UNKNOWN
    if not text or text.isspace():
        return _Verdict.UNKNOWN
    if Choices([grammars.ODD_WORD]).find(text, None, {}).violation:
        return _Verdict.IGNORED
    return _Verdict.ENFORCED


def _unwrap_labels(response: JsonObject, form: ChoiceForm) -> None:
    """Puts the bare label in place of each answer. A malformed reply is left for its reader."""
    choices = response.get("choices")
    if not isinstance(choices, list):
        return
    for choice in choices:
        match choice:
            case {"message": {"content": str(text)} as message}:
                message["content"] = form.label_in(text)
            case {"text": str(text)}:
                choice["text"] = form.label_in(text)
