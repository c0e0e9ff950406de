"""Matches a file's field names to the job's, whatever their case and spacing."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from batchgen.jsontext import JsonObject


@functools.lru_cache(maxsize=4096)
def normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\r\n\xa0\ufeff\u200b").casefold())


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
        self._renamed: dict[tuple[str, ...], list[str] | None] = {}

    def respell(self, fields: JsonObject) -> JsonObject:
        names = tuple(fields)
        if names not in self._renamed:
            if len(self._renamed) > 1000:
                self._renamed.clear()
            self._renamed[names] = self._rename(names)
        renamed = self._renamed[names]
        return fields if renamed is None else dict(zip(renamed, fields.values(), strict=True))

    def _rename(self, names: tuple[str, ...]) -> list[str] | None:
        renamed = [name if name in self._wanted else name.strip() for name in names]
        if len(set(renamed)) < len(names):
            renamed = list(names)
        forms = [normal(name) for name in names]
        for wanted, form in self._wanted.items():
            if wanted not in renamed and forms.count(form) == 1:
                index = forms.index(form)
                if renamed[index] not in self._wanted:
                    renamed[index] = wanted
        return None if renamed == list(names) else renamed
