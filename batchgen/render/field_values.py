"""Reads the field that a job key names, as `input.each` and `request.image_field` do."""

from typing import Any

from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.cells import parse_cell
from batchgen.render.parameters import parse_if_json
from batchgen.render.sandbox import MissingField
from batchgen.sources import media


class NotAList(InvalidRecord):
    """The field that `input.each` names is not a list. If it is in no record, the job is wrong."""


def value_at(fields: JsonObject, name: str) -> Any:
    """Returns a field, or None. A dot leads into an object, even one that a cell holds as text."""
    if name in fields:
        return fields[name]
    value: Any = fields
    for key in name.split("."):
        if isinstance(value, str):
            value = parse_cell(value)
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items_in(fields: JsonObject, name: str) -> list[Any]:
    """Returns the list that `input.each` names."""
    items = parse_if_json(value_at(fields, name), name, "[")
    if items in (None, ""):
        raise MissingField(name)
    if not isinstance(items, list):
        raise NotAList(f"`{name}` is not a list, which input.each needs.")
    return items


def images_in(fields: JsonObject, name: str) -> list[JsonObject]:
    """Returns a message part for each image in the field that `request.image_field` names."""
    images = value_at(fields, name)
    if isinstance(images, str) and images.startswith("["):
        images = parse_cell(images)
    if not images:
        raise MissingField(name)
    if not isinstance(images, list):
        images = [images]
    return [media.image_part(image) for image in images]
