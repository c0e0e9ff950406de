"""Reads a provider's request field by field, so that any field left unread can be refused."""

from collections.abc import Mapping
from typing import Any

from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord


class Fields:
    """Hands out an object's fields, in camel or snake case alike. Each can be taken once."""

    def __init__(self, given: Any, path: str = "", tree: "list[Fields] | None" = None) -> None:
        """`tree` is shared by all the objects of one request, so that `unused` can search them."""
        # Holds each field's name as it was written, and its value.
        self._remaining: dict[str, tuple[str, Any]] = {}
        for name, value in (given or {}).items():
            if value is not None:
                self._remaining[_normal(name)] = name, value
        self._path = path
        self._tree = [] if tree is None else tree
        self._tree.append(self)

    def __contains__(self, name: str) -> bool:
        return _normal(name) in self._remaining

    def take(self, name: str, default: Any = None) -> Any:
        _, value = self._remaining.pop(_normal(name), (name, default))
        return value

    def require(self, name: str) -> Any:
        """Takes a field, or raises KeyError with its path."""
        if name not in self:
            raise KeyError(self._path + name)
        return self.take(name)

    def take_object(self, name: str) -> "Fields":
        """An absent object counts as an empty one."""
        return Fields(self.take(name), f"{self._path}{name}.", self._tree)

    def take_objects(self, name: str) -> "list[Fields]":
        """Takes a list of objects. One alone counts as a list, and text as `{"text": ...}`."""
        items = self.take(name)
        if not items:
            return []
        if not isinstance(items, list):
            items = [items]
        objects = []
        for item in items:
            if isinstance(item, str):
                item = {"text": item}
            objects.append(Fields(item, f"{self._path}{name}.", self._tree))
        return objects

    def take_renamed(self, names: Mapping[str, str]) -> JsonObject:
        """`names` maps the provider's names to OpenAI's."""
        return {ours: self.take(theirs) for theirs, ours in names.items() if theirs in self}

    def skip(self, *names: str) -> None:
        """Takes fields that have no bearing on the answer."""
        for name in names:
            self.take(name)

    def skip_if(self, name: str, *harmless_values: Any) -> None:
        """Takes a field if it asks for nothing, or for what its provider would do unasked."""
        if name in self:
            _, value = self._remaining[_normal(name)]
            if value in harmless_values:
                self.take(name)

    def names(self) -> list[str]:
        """Returns the fields of this object that have not been taken."""
        return [name for name, _ in self._remaining.values()]

    def unused(self) -> list[str]:
        """Returns the fields at any depth that have not been taken, and are not empty."""
        paths = []
        for fields in self._tree:
            for name, value in fields._remaining.values():
                if value not in ("", [], {}):
                    paths.append(fields._path + name)
        return paths

    def refusal(self) -> InvalidRecord:
        """Refuses a part of a message that is not known. Leaving it out would change the prompt."""
        return unsupported(", ".join(self.names()))


def unsupported(what: str) -> InvalidRecord:
    return InvalidRecord(
        f"The line holds `{what[:200]}`, which an OpenAI request cannot carry. "
        "To run the line without it, remove it."
    )


def _normal(name: str) -> str:
    return name.replace("_", "").lower()
