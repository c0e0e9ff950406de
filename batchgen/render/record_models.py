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
    """A batch file names the model that it was written for, so one other name means the job's.

    Not so in a job with adapters, where that name may be a misspelt adapter's.
    """

    def __init__(self, job: Job, alias: str | None) -> None:
        """With None, the alias is the first other name that is met. With "", there is none."""
        self._model, self.alias = job.model, alias
        self._served_as = job.name if job.tenant else None  # `serve` also lists it by this name
        self._reads_requests = not (job.request.makes_requests or job.input.splits_records)

    def named_in(self, fields: JsonObject) -> str | None:
        fields = without_folders(fields)
        holder = "body" if isinstance(fields.get("body"), dict) else lines.holder_in(fields)
        named: Any = holder and self._reads_requests and fields[holder].get("model")
        named = named or as_object(fields.get("params"), "params").get("model")
        # Under a template, a column named `model` may well be about cars.
        if not named and (self._reads_requests or self._model.adapters):
            named = fields.get("model")
        text = jsontext.as_text(named) if named else ""
        return text if text.strip() else None

    def is_other(self, named: str) -> bool:
        return named != self._model.name and named not in self._model.adapters

    def answering(self, named: str) -> str:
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
