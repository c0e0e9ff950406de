"""Holds what the translations share: reading a provider's object, and writing OpenAI's."""

from collections.abc import Mapping
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord

_ERROR = "Error: "


class Fields:
    """Hands out an object's fields, whether they are in camel or snake case, and notes the rest."""

    def __init__(self, given: Any, path: str = "", seen: "list[Fields] | None" = None) -> None:
        self._left = {_plain(k): (k, v) for k, v in (given or {}).items() if v is not None}
        self._path, self._seen = path, [] if seen is None else seen
        self._seen.append(self)

    def __contains__(self, name: str) -> bool:
        return _plain(name) in self._left

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(_plain(name), (name, default))[1]

    def need(self, name: str) -> Any:
        if name not in self:
            raise KeyError(self._path + name)
        return self.take(name)

    def inside(self, name: str) -> "Fields":
        return Fields(self.take(name), f"{self._path}{name}.", self._seen)

    def each(self, name: str) -> "list[Fields]":
        """Takes a list of objects. One alone counts as a list, and text as `{"text": ...}`."""
        items = (
            {"text": one} if isinstance(one, str) else one for one in _as_list(self.take(name))
        )
        return [Fields(one, f"{self._path}{name}.", self._seen) for one in items]

    def skip(self, *names: str) -> None:
        """Takes fields that have no bearing on the answer."""
        for name in names:
            self.take(name)

    def skip_if(self, name: str, *idle_values: Any) -> None:
        """Takes a field if it asks for nothing, or for what its provider would do unasked."""
        if name in self and self._left[_plain(name)][1] in idle_values:
            self.take(name)

    def renamed(self, names: Mapping[str, str]) -> JsonObject:
        return {ours: self.take(theirs) for theirs, ours in names.items() if theirs in self}

    def names(self) -> list[str]:
        """Returns the fields of this object that have not been taken."""
        return [name for name, _ in self._left.values()]

    def unused(self) -> list[str]:
        """Returns the fields at any depth that have not been taken, and are not empty."""
        return [
            one._path + name
            for one in self._seen
            for name, value in one._left.values()
            if value not in ("", [], {})
        ]

    def refusal(self) -> InvalidRecord:
        """Leaving out a part of a message would answer another prompt."""
        return uncarried(", ".join(self.names()))


class Turn:
    """Gathers one turn's parts. OpenAI keeps tool calls beside them, and results in turns apart."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._parts: list[JsonObject] = []
        self._calls: list[JsonObject] = []
        self._results: list[JsonObject] = []

    def text(self, text: str) -> None:
        self._parts.append({"type": "text", "text": text})

    def image(self, url: str) -> None:
        self._parts.append({"type": "image_url", "image_url": {"url": url}})

    def call(self, id_: str, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": jsontext.dumps(arguments or {})}
        self._calls.append({"id": id_, "type": "function", "function": function})

    def result(self, id_: str, content: Any, is_error: bool = False) -> None:
        if is_error:  # OpenAI has no flag for it, so only the text can tell the model
            is_text = isinstance(content, str)
            content = _ERROR + content if is_text else [{"type": "text", "text": _ERROR}, *content]
        self._results.append({"role": "tool", "tool_call_id": id_, "content": content})

    def content(self) -> Any:
        is_plain = len(self._parts) == 1 and self._parts[0]["type"] == "text"
        return self._parts[0]["text"] if is_plain else self._parts or ""

    def messages(self) -> list[JsonObject]:
        own = {"role": self._role, "content": self.content()}
        if self._calls:
            own["tool_calls"] = self._calls
        return self._results + [own] * bool(self._parts or self._calls or not self._results)


def uncarried(what: str) -> InvalidRecord:
    return InvalidRecord(
        f"The line holds `{what[:200]}`, which an OpenAI request cannot carry. "
        "To run the line without it, remove it."
    )


def tool(about: Fields, schema: Any, strict: bool | None) -> JsonObject:
    function = {"name": about.need("name"), "description": about.take("description")}
    function |= {"parameters": schema, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def forcing(name: str) -> JsonObject:
    return {"type": "function", "function": {"name": name}}


def held_to(schema: Any) -> JsonObject:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def with_prefill(body: JsonObject) -> JsonObject:
    """With these providers, a last turn of the assistant's is the start of the answer."""
    if body["messages"] and body["messages"][-1]["role"] == "assistant":
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
