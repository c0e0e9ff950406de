"""Matches a file's field names to the job's, whatever their case and spacing."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from batchgen.jsontext import JsonObject

_INVISIBLE = " \t\r\n\xa0\ufeff\u200b"
_MAX_CACHED_LAYOUTS = 1000


@functools.lru_cache(maxsize=4096)
def normal(name: str) -> str:
    """Returns the form in which names are compared: `First Name` becomes `first_name`."""
    return re.sub(r"[\s_-]+", "_", name.strip(_INVISIBLE).casefold())


def lookup(fields: JsonObject, name: str) -> Any:
    """Returns a field, or None. In its name, a dot leads into an object."""
    if name in fields:
        return fields[name]
    value: Any = fields
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


class FieldNames:
    """Gives each field that the job uses the job's spelling. An exact match always wins."""

    def __init__(self, wanted: Iterable[str]) -> None:
        self._wanted = {name: normal(name) for name in wanted}
        self.normal_forms = set(self._wanted.values())
        # The new names for each list of names that a record has had. None means no change.
        self._cache: dict[tuple[str, ...], list[str] | None] = {}

    def respell(self, fields: JsonObject) -> JsonObject:
        names = tuple(fields)
        if names not in self._cache:
            if len(self._cache) > _MAX_CACHED_LAYOUTS:
                self._cache.clear()
            self._cache[names] = self._new_names(names)
        new_names = self._cache[names]
        if new_names is None:
            return fields
        return dict(zip(new_names, fields.values(), strict=True))

    def _new_names(self, names: tuple[str, ...]) -> list[str] | None:
        new_names = [name if name in self._wanted else name.strip() for name in names]
        if len(set(new_names)) < len(names):  # stripping would merge two fields
            new_names = list(names)
        forms = [normal(name) for name in names]
        for wanted, form in self._wanted.items():
            if wanted not in new_names and forms.count(form) == 1:
                index = forms.index(form)
                if new_names[index] not in self._wanted:
                    new_names[index] = wanted
        return None if new_names == list(names) else new_names
