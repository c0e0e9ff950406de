"""Holds one record of a survey, and renders it at most once."""

from dataclasses import dataclass
from functools import cached_property

from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Record
from batchgen.render.renderer import Renderer
from batchgen.sources.base import RawRecord


@dataclass
class SurveyedRecord:
    """A record of the input. Its request is rendered when a check first asks for it."""

    raw: RawRecord
    source: str
    row: int
    renderer: Renderer
    where_error: InvalidRecord | None = None  # why `input.where` could not judge it

    @property
    def fields(self) -> JsonObject:
        return self.renderer.fields(self.raw, self.source)

    @property
    def rendered(self) -> Record:
        return self._rendering.record

    @property
    def error(self) -> InvalidRecord | None:
        """Says why a record that could be parsed has no request."""
        return self._rendering.error

    @property
    def notes(self) -> dict[str, str]:
        return self._rendering.notes

    @cached_property
    def _rendering(self) -> "_Rendering":
        with self.renderer.separate_notes() as notes:
            record, error = self.renderer.render_with_error(
                self.raw, self.source, self.row, where_error=self.where_error
            )
        return _Rendering(record, error, notes)


@dataclass(frozen=True)
class _Rendering:
    record: Record
    error: InvalidRecord | None
    notes: dict[str, str]
