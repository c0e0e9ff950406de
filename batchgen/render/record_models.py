"""Decides which model answers a record that names one."""

from typing import Any

from batchgen import jsontext
from batchgen.errors import suggest
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.cells import without_folders
from batchgen.render.parameters import as_object
from batchgen.render.providers import lines
from batchgen.spec.job import Job, ModelSpec


class RecordModels:
    """Allows one alias for the job's model, since a batch file names the model it was written for.

    A job with adapters allows none: there, another name may be a misspelt adapter.
    """

    def __init__(self, job: Job, alias: str | None) -> None:
        """If `alias` is None, the first other name that is met becomes it. "" allows no alias."""
        self._model = job.model
        self.alias = alias
        self._served_as = job.name if job.tenant else None  # `serve` also lists it by this name
        self._reads_requests = not (job.request.makes_requests or job.input.splits_records)

    def named_in(self, fields: JsonObject) -> str | None:
        """Returns the model that a record names: in its request, its `params` or its `model`."""
        fields = without_folders(fields)
        named: Any = None
        if self._reads_requests:
            has_body = isinstance(fields.get("body"), dict)
            request_field = "body" if has_body else lines.request_field_in(fields)
            if request_field:
                named = fields[request_field].get("model")
        if not named:
            named = as_object(fields.get("params"), "params").get("model")
        # Under a template, a column named `model` may well be about cars.
        if not named and (self._reads_requests or self._model.adapters):
            named = fields.get("model")
        text = jsontext.as_text(named) if named else ""
        return text if text.strip() else None

    def is_other(self, named: str) -> bool:
        """Tells whether the name is neither the job's model nor one of its adapters."""
        return named != self._model.name and named not in self._model.adapters

    def answering(self, named: str) -> str:
        """Returns the model or adapter that answers for this name, or raises InvalidRecord."""
        if not self.is_other(named):
            return named
        if named == self._served_as:
            return self._model.name
        if self._model.adapters:
            raise unknown_model(named, self._model)
        if self.alias is None:
            self.alias = named
        if named != self.alias:
            also = f", for which `{self.alias[:100]}` already stands" if self.alias else ""
            raise InvalidRecord(
                f"The record names the model `{named[:100]}`, and the job runs {self._model.name}"
                f"{also}. Give each model a job of its own, with input.where."
            )
        return self._model.name


def unknown_model(named: str, model: ModelSpec) -> InvalidRecord:
    adapters = ", ".join(f"`{name}`" for name in model.adapters) or "it has none"
    return InvalidRecord(
        f"The model `{named[:100]}` is neither the job's model, {model.name}, nor one of "
        f"model.adapters ({adapters}).{suggest(named[:100], model.adapters)} "
        "For the job's model, leave `model` out."
    )
