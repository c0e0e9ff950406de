"""Writes rows as chats to train on: each request, and then its answer."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property

import msgspec
import pyarrow as pa

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.exports import dialogues
from batchgen.exports.columns import Columns
from batchgen.exports.formats.base import Options
from batchgen.exports.formats.jsonl import JsonLines
from batchgen.exports.rows import require_field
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

_IS_CUT = "is cut"
_USE_TEMPLATES = (
    "Say where its turns are with --messages, or what to write with --prompt and --answer, "
    "such as '{{ input.question }}'. Or leave such rows out with --where."
)


class Chats(JsonLines):
    leaves_out = True
    has_columns = False

    def __init__(self, state: JobState, columns: Columns, options: Options) -> None:
        super().__init__(state, columns, options)
        if options.messages and options.prompt:
            raise UsageError("--messages and --prompt both say what was asked. Leave one out.")
        self._settings = state.settings
        self._allow_cut = options.allow_cut
        self._cut = 0
        self._empty = 0
        self._system = Template(options.system, "--system") if options.system else None
        self._prompt = Template(options.prompt, "--prompt") if options.prompt else None
        self._answer = Template(options.answer, "--answer") if options.answer else None
        for template in filter(None, [self._prompt, self._answer, self._system]):
            for path in sorted(template.paths):
                require_field(columns, template.key, path)
        self._has_program = "request.program" in state.settings
        # It finds a whole dialogue in a row. With None, a row is one request and its answer.
        self._dialogue_of: Callable[[JsonObject], JsonObject] | None = None
        if options.messages:
            self._dialogue_of = dialogues.FromExpression(options.messages, columns)
        elif self._has_program:
            self._dialogue_of = dialogues.of_program
        self.needs_requests = not (self._prompt or self._dialogue_of)

    @staticmethod
    def statuses(asked: Collection[str], options: Options) -> Collection[str]:
        if set(asked) - {"ok"}:
            raise UsageError("--format chat writes only rows that are ok. Leave --status out.")
        return ["ok"]

    def marked(self, rows: pa.Table) -> pa.Table:
        return rows.append_column(_IS_CUT, parts.is_truncated(rows))

    def admits(self, fields: JsonObject) -> bool:
        """Counts and leaves out the answers that would teach a model to break off or be silent."""
        try:
            replies = self._replies(fields)
        except InvalidRecord:  # `lines` explains it, if the row is chosen
            replies = None
        has_cut_turn = self._has_program and dialogues.has_cut_reply(fields, replies or [])
        if (fields[_IS_CUT] or has_cut_turn) and not self._allow_cut:
            self._cut += 1
            return False
        if replies is not None and not (replies and all(map(_says_something, replies))):
            self._empty += 1
            return False
        return True

    @property
    def left_out(self) -> str:
        cut = (
            f"Left out {self._cut:,} answers that were cut short. Run them again with "
            "`batchgen retry --truncated`, or keep them with --allow-cut."
        )
        empty = f"Left out {self._empty:,} answers that are empty."
        return "\n".join([cut] * bool(self._cut) + [empty] * bool(self._empty))

    def lines(self, rows: pa.Table) -> Iterator[JsonObject]:
        """The rows are `ok`, and have the `kind` and `body` of their requests if those are kept."""
        for fields in self.columns.fields(rows):
            try:
                line = self._chat(fields)
                if self._system:
                    own = {"role": "system", "content": self._system.render(fields)}
                    others = (
                        m for m in line["messages"] if m["role"] not in ("system", "developer")
                    )
                    line["messages"] = [own, *others]
            except InvalidRecord as error:
                raise UsageError(
                    f"The row with the id {fields['id'][:100]} makes no chat. {error}\n"
                    f"Nothing was written. {_USE_TEMPLATES}"
                ) from None
            yield line

    def _chat(self, fields: JsonObject) -> JsonObject:
        if self._dialogue_of and not (self._prompt or self._answer):
            return self._dialogue_of(fields)
        line = self._request(fields)
        line["messages"] += self._replies(fields)[-1:]
        return line

    def _request(self, fields: JsonObject) -> JsonObject:
        """Returns the chat up to its last answer."""
        if self._prompt:
            return {"messages": [{"role": "user", "content": self._prompt.render(fields)}]}
        if self._dialogue_of:
            line = self._dialogue_of(fields)
            if line["messages"] and line["messages"][-1]["role"] == "assistant":
                line["messages"].pop()
            return line
        if (stored := fields[REQUEST]) and stored["body"]:
            kind, body = stored["kind"], msgspec.json.decode(stored["body"])
        else:
            kind, body = self._rebuilt(fields)
        body = as_chat(body) or {} if kind == "responses" else body
        if "messages" in body:
            return {key: body[key] for key in ("messages", "tools") if key in body}
        if kind.startswith("completion") and isinstance(body["prompt"], str):
            return {"messages": [{"role": "user", "content": body["prompt"]}]}
        raise InvalidRecord(f"Its request is for the {kind} task.")

    def _replies(self, fields: JsonObject) -> list[JsonObject]:
        """Returns the assistant's turns that the row adds."""
        if self._answer:
            return [{"role": "assistant", "content": self._answer.render(fields)}]
        if self._dialogue_of:
            turns = self._dialogue_of(fields)["messages"]
            replies = [turn for turn in turns if turn["role"] == "assistant"]
            return replies[-1:] if self._prompt else replies
        first, *_ = jsontext.parse(fields["response"]).get("choices") or [{}]
        calls = (first.get("message") or {}).get("tool_calls")
        if fields["text"] is None and not first.get("message"):
            raise InvalidRecord("Its answer is not text.")
        reply = {"role": "assistant", "content": fields["text"]}
        return [reply | {"tool_calls": calls}] if calls else [reply]

    def _rebuilt(self, fields: JsonObject) -> tuple[str, JsonObject]:
        """After `clean`, a request is made again from the kept fields, if they are all it needs."""
        kept, template = fields["input"], self._renderer.template
        leaves_out = self.columns.is_chained or self._settings.keys() & {
            "input.keep",
            "input.chunk",
            "input.each",
        }
        own = kept if self.columns.is_chained else as_read(kept.own, fields["source"])
        if leaves_out and not (template and template.fields <= kept.own.keys()):
            raise InvalidRecord("`clean` removed its request, and not all its fields were kept.")
        return self._renderer.request(own, fields["source"])

    @cached_property
    def _renderer(self) -> Renderer:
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
        source = {"path": ["/"], "id_column": settings.get("input.id_column")}
        job = {"input": source, "model": settings["model.name"], "request": request, "output": "/"}
        return Renderer(Job.model_validate(job, context=RESOLVED))


def _says_something(reply: JsonObject) -> bool:
    content = reply["content"]
    if isinstance(content, str):
        content = content.strip()
    return bool(content or reply.get("tool_calls"))
