"""Finds out whether a template would share more with one of its fields moved to the front."""

import itertools
from array import array
from dataclasses import dataclass, field

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.planning.distinct import DistinctSum, hash_of
from batchgen.render.renderer import Renderer
from batchgen.spec.job import Job

_MAX_FIELDS = 6
_MIN_SAVING = 0.1


@dataclass(frozen=True)
class TemplateAdvice:
    """Says that printing `field` ahead of `before` would spare the engine so many prompt tokens."""

    field: str
    before: str
    tokens: int


@dataclass
class FieldOrders:
    """Compares the orders of a template in which each of its fields comes first."""

    # By the first field, in the template's order: the characters that no shared prefix covers.
    computed: dict[str, DistinctSum] = field(default_factory=dict)
    # The hashes of up to two values of each field, which is enough to show that it varies.
    values: dict[str, set[int]] = field(default_factory=dict)

    def add(self, other: "FieldOrders") -> None:
        for name, more in other.computed.items():
            self.computed.setdefault(name, DistinctSum()).add(more)
            self.values[name] = _two_of(self.values.get(name, set()) | other.values[name])

    def advice(self, chars: int, tokens: int) -> TemplateAdvice | None:
        """`chars` and `tokens` are those of all the prompts."""
        varying = [name for name, values in self.values.items() if len(values) > 1]
        if len(varying) < 2:
            return None
        best = min(varying[1:], key=lambda name: self.computed[name].total)
        as_written = next(iter(self.computed.values()))
        saved_chars = as_written.total - self.computed[best].total
        if saved_chars < _MIN_SAVING * chars:
            return None
        saved_tokens = round(saved_chars * tokens / chars)
        return TemplateAdvice(field=best, before=varying[0], tokens=saved_tokens)


class NotingRenderer(Renderer):
    """Notes the printed fields of the records that it renders."""

    def __init__(self, job: Job, alias: str | None = None) -> None:
        super().__init__(job, alias)
        self._names: list[str] = []
        if self.template and len(self.template.printed_fields) > 1:
            self._names = self.template.printed_fields[:_MAX_FIELDS]
        self._start_notes()

    def request(
        self, fields: JsonObject, source: str, is_result: bool = False
    ) -> tuple[str, JsonObject]:
        request = super().request(fields, source, is_result)
        for name in self._names:
            text = "" if fields.get(name) is None else jsontext.as_text(fields[name])
            self._hashes[name].append(hash_of(text.encode()))
            self._lengths[name].append(len(text))
        return request

    def take_notes(self) -> FieldOrders:
        """Returns the figures for the records since the last call."""
        orders = FieldOrders()
        for first in self._names:
            orders.values[first] = _two_of(set(self._hashes[first]))
            orders.computed[first] = self._computed_with_first(first)
        self._start_notes()
        return orders

    def _computed_with_first(self, first: str) -> DistinctSum:
        """A field's text is computed once for each distinct prefix that ends with it."""
        computed = DistinctSum()
        prefixes = [0] * len(self._hashes[first])  # a hash for each record
        others = [name for name in self._names if name != first]
        for name in (first, *others):
            prefixes = list(map(hash, zip(prefixes, self._hashes[name], strict=True)))
            computed.add(DistinctSum(prefixes, self._lengths[name]))
        return computed

    def _start_notes(self) -> None:
        self._hashes = {name: array("q") for name in self._names}
        self._lengths = {name: array("q") for name in self._names}


def _two_of(hashes: set[int]) -> set[int]:
    return set(itertools.islice(hashes, 2))
