"""Writes rows as chats to train on: each request, and then its answer."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property

import msgspec
import pyarrow as pa

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.exports import dialogues
from batchgen.exports.columns import Columns
from batchgen.exports.formats.base import FormatOptions
from batchgen.exports.formats.jsonl import JsonLines
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.cells import as_read
from batchgen.render.renderer import Renderer
from batchgen.render.template import Template
from batchgen.requests.responses import as_chat
from batchgen.results.reading import REQUEST
from batchgen.spec.job import Job, RequestSpec
from batchgen.spec.resolving import RESOLVED
from batchgen.state import parts
from batchgen.state.documents import JobState

_IS_TRUNCATED = "is truncated"  # a column that is added for `accepts`
# With any of these, a row keeps only some of the fields that its request was made from.
_SETTINGS_THAT_DROP_FIELDS = ("input.keep", "input.chunk", "input.each")
_USE_TEMPLATES = (
    "Say where its turns are with --messages, or what to write with --prompt and --answer, "
    "such as '{{ input.question }}'. Or leave such rows out with --where."
)


class Chats(JsonLines):
    filters_rows = True
    has_columns = False

    def __init__(self, state: JobState, columns: Columns, options: FormatOptions) -> None:
        super().__init__(state, columns, options)
        if options.messages and options.prompt:
            raise UsageError("--messages and --prompt both say what was asked. Leave one out.")
        self._settings = state.settings
        self._has_program = "request.program" in state.settings
        self._allow_cut = options.allow_cut
        self._truncated_count = 0
        self._empty_count = 0

        self._system = Template(options.system, "--system") if options.system else None
        self._prompt = Template(options.prompt, "--prompt") if options.prompt else None
        self._answer = Template(options.answer, "--answer") if options.answer else None
        for template in (self._prompt, self._answer, self._system):
            if template:
                for path in sorted(template.paths):
                    columns.require_field(template.key, path)

        # This finds a whole dialogue in a row. With None, a row is one request and its answer.
        self._dialogue_of: Callable[[JsonObject], JsonObject] | None = None
        if options.messages:
            self._dialogue_of = dialogues.FromExpression(options.messages, columns)
        elif self._has_program:
            self._dialogue_of = dialogues.from_program
        self.needs_requests = not (self._prompt or self._dialogue_of)

    @staticmethod
    def statuses_to_write(asked: Collection[str]) -> Collection[str]:
        if set(asked) - {"ok"}:
            raise UsageError("--format chat writes only rows that are ok. Leave --status out.")
        return ["ok"]

    @staticmethod
    def check_options(options: FormatOptions) -> None:
        """The options that other formats refuse are this one's own."""

    def add_filter_columns(self, rows: pa.Table) -> pa.Table:
        return rows.append_column(_IS_TRUNCATED, parts.is_truncated(rows))

    def accepts(self, fields: JsonObject) -> bool:
        """Counts and leaves out the answers that would teach a model to break off or be silent."""
        try:
            replies = self._replies(fields)
        except InvalidRecord:  # `lines` explains it, if the row is chosen
            replies = None
        if self._is_truncated(fields, replies or []) and not self._allow_cut:
            self._truncated_count += 1
            return False
        if replies is None:
            return True
        if not replies or any(map(_is_empty, replies)):
            self._empty_count += 1
            return False
        return True

    def _is_truncated(self, fields: JsonObject, replies: list[JsonObject]) -> bool:
        if self._has_program and dialogues.has_truncated_reply(fields, replies):
            return True
        return bool(fields[_IS_TRUNCATED])

    @property
    def left_out_note(self) -> str:
        lines = []
        if self._truncated_count:
            lines.append(
                f"Left out {self._truncated_count:,} answers that were cut short. Run them again "
                "with `batchgen retry --truncated`, or keep them with --allow-cut."
            )
        if self._empty_count:
            lines.append(f"Left out {self._empty_count:,} answers that are empty.")
        return "\n".join(lines)

    def lines(self, rows: pa.Table) -> Iterator[JsonObject]:
        """The rows are all `ok`."""
        for fields in self.columns.fields(rows):
            try:
                chat = self._chat(fields)
                if self._system:
                    system = self._system.render(fields)
                    chat["messages"] = _with_system_turn(chat["messages"], system)
            except InvalidRecord as error:
                raise UsageError(
                    f"The row with the id {fields['id'][:100]} makes no chat. {error}\n"
                    f"Nothing was written. {_USE_TEMPLATES}"
                ) from None
            yield chat

    def _chat(self, fields: JsonObject) -> JsonObject:
        if self._dialogue_of and not (self._prompt or self._answer):
            return self._dialogue_of(fields)
        chat = self._before_last_reply(fields)
        if replies := self._replies(fields):
            chat["messages"].append(replies[-1])
        return chat

    def _before_last_reply(self, fields: JsonObject) -> JsonObject:
        if self._prompt:
            return {"messages": [{"role": "user", "content": self._prompt.render(fields)}]}
        if self._dialogue_of:
            chat = self._dialogue_of(fields)
            if chat["messages"] and chat["messages"][-1]["role"] == "assistant":
                chat["messages"].pop()
            return chat
        stored = fields[REQUEST]
        if stored and stored["body"]:
            return _request_as_chat(stored["kind"], msgspec.json.decode(stored["body"]))
        kind, body = self._render_again(fields)
        return _request_as_chat(kind, body)

    def _replies(self, fields: JsonObject) -> list[JsonObject]:
        """Returns the assistant's turns that the row adds."""
        if self._answer:
            return [{"role": "assistant", "content": self._answer.render(fields)}]
        if not self._dialogue_of:
            return [_reply_in(fields)]
        turns = self._dialogue_of(fields)["messages"]
        replies = [turn for turn in turns if turn["role"] == "assistant"]
        if self._prompt:  # which stands in for all the turns before the last reply
            return replies[-1:]
        return replies

    def _render_again(self, fields: JsonObject) -> tuple[str, JsonObject]:
        """Makes the kind and body of a request that `clean` has removed, from the kept fields."""
        kept = fields["input"]
        source = fields["source"]
        template = self._renderer.template
        drops_fields = any(key in self._settings for key in _SETTINGS_THAT_DROP_FIELDS)
        may_lack_fields = self.columns.is_chained or drops_fields
        has_template_fields = template and template.fields <= kept.own.keys()
        if may_lack_fields and not has_template_fields:
            raise InvalidRecord("`clean` removed its request, and not all its fields were kept.")
        record = kept if self.columns.is_chained else as_read(kept.own, source)
        return self._renderer.request(record, source)

    @cached_property
    def _renderer(self) -> Renderer:
        """Is made from the stored settings, since an export may not be given the job file."""
        settings = self._settings
        request = {
            key: settings[f"request.{key}"]
            for key in RequestSpec.model_fields
            if f"request.{key}" in settings
        }
        request["params"] = {
            key.removeprefix("request.params."): value
            for key, value in settings.items()
            if key.startswith("request.params.")
        }
        job = {  # nothing is read or written, so any paths will do
            "input": {"path": ["/"], "id_column": settings.get("input.id_column")},
            "model": settings["model.name"],
            "request": request,
            "output": "/",
        }
        return Renderer(Job.model_validate(job, context=RESOLVED))


def _request_as_chat(kind: str, body: JsonObject) -> JsonObject:
    if kind == "responses":
        body = as_chat(body) or {}
    if "messages" in body:
        return {key: body[key] for key in ("messages", "tools") if key in body}
    if kind.startswith("completion") and isinstance(body["prompt"], str):
        return {"messages": [{"role": "user", "content": body["prompt"]}]}
    raise InvalidRecord(f"Its request is for the {kind} task.")


def _reply_in(fields: JsonObject) -> JsonObject:
    """Returns the row's own answer as a turn, with any calls to tools."""
    choices = jsontext.parse(fields["response"]).get("choices")
    message = choices[0].get("message") if choices else None
    if fields["text"] is None and not message:
        raise InvalidRecord("Its answer is not text.")
    reply = {"role": "assistant", "content": fields["text"]}
    if message and message.get("tool_calls"):
        reply["tool_calls"] = message["tool_calls"]
    return reply


def _with_system_turn(turns: list[JsonObject], text: str) -> list[JsonObject]:
    """Puts a system turn first, in place of any that the chat has."""
    others = [turn for turn in turns if turn["role"] not in ("system", "developer")]
    return [{"role": "system", "content": text}, *others]


def _is_empty(reply: JsonObject) -> bool:
    content = reply["content"]
    if isinstance(content, str):
        content = content.strip()
    return not (content or reply.get("tool_calls"))
