"""Finds out whether a template would share more with one of its fields moved to the front."""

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
    """Holds, for each field as the first, the characters of fields that no prefix would cover."""

    computed: dict[str, DistinctSum] = field(default_factory=dict)  # in the template's order
    values: dict[str, set[int]] = field(default_factory=dict)  # two hashes show that one varies

    def add(self, other: "FieldOrders") -> None:
        for name, more in other.computed.items():
            self.computed.setdefault(name, DistinctSum()).add(more)
            self.values[name] = set(list(self.values.get(name, set()) | other.values[name])[:2])

    def advice(self, chars: int, tokens: int) -> TemplateAdvice | None:
        """`chars` and `tokens` are those of all the prompts."""
        varying = [name for name, values in self.values.items() if len(values) > 1]
        if len(varying) < 2:
            return None
        best = min(varying[1:], key=lambda name: self.computed[name].total)
        saved = next(iter(self.computed.values())).total - self.computed[best].total
        if saved < _MIN_SAVING * chars:
            return None
        return TemplateAdvice(best, varying[0], round(saved * tokens / chars))


class NotingRenderer(Renderer):
    """Notes the printed fields of the records that it renders."""

    def __init__(self, job: Job, alias: str | None = None) -> None:
        super().__init__(job, alias)
        printed = self.template.printed_fields[:_MAX_FIELDS] if self.template else []
        self._names = printed if len(printed) > 1 else []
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
            orders.values[first] = set(list(set(self._hashes[first]))[:2])
            orders.computed[first] = DistinctSum()
            prefixes = [0] * len(self._hashes[first])
            for name in dict.fromkeys([first, *self._names]):
                prefixes = list(map(hash, zip(prefixes, self._hashes[name], strict=True)))
                orders.computed[first].add(DistinctSum(prefixes, self._lengths[name]))
        self._start_notes()
        return orders

    def _start_notes(self) -> None:
        self._hashes = {name: array("q") for name in self._names}
        self._lengths = {name: array("q") for name in self._names}
