"""Lets a CSV cell print as it was typed, and otherwise act as the value that it spells."""

import math
import operator
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from batchgen.jsontext import JsonObject, WrittenFloat
from batchgen.records import ErrorCode, InvalidRecord
from batchgen.requests import python_repr
from batchgen.sources.files import partition_fields
from batchgen.sources.result_fields import Inherited
from batchgen.sources.shown_cells import ShownNumber, amount_in

# A leading zero or `+` marks an id or a telephone number.
_NUMBER = re.compile(
    r"""-?
        (?: (?:0|[1-9][0-9]{0,400}) (?P<fraction>\.[0-9]+)? | (?P<only_fraction>\.[0-9]+) )
        (?P<exponent>[eE][-+]?[0-9]+)?""",
    re.VERBOSE,
)
_BOOLEANS = {"true": True, "false": False}
_MAX_BOOLEAN_CHARS = len("false")
_CELL_TYPES = (str, ShownNumber)
_OPENINGS = ("[", "{")
# A format spec is for a number if it ends as `.2f` does, or begins as `05` does.
_NUMERIC_SPEC_ENDS = tuple("bdeEfFgGnoxX%,_")
_NUMERIC_SPEC_STARTS = ("0", "+")
_RESULT_PART = re.compile(r"/results/part-[^/]*\.parquet$")
_TYPED_FORMAT = re.compile(r"\.(jsonl?|ndjson|parquet|pq|arrow|feather)(\.\w+)?$", re.I)

# `input.each` and `input.chunk` add these fields to a record.
ITEM_FIELDS = ("item", "item_index")
CHUNK_FIELDS = ("chunk", "chunk_index", "chunk_start")
ITEM_AND_CHUNK_FIELDS = (*ITEM_FIELDS, *CHUNK_FIELDS)


class WithCells(JsonObject):
    """Holds a record's fields, and says which are cells, and which came from folders' names."""

    def __init__(
        self, fields: JsonObject, cells: Collection[str], from_folders: Collection[str] = ()
    ) -> None:
        super().__init__(fields)
        self.cells = cells
        self.from_folders = from_folders


def without_folders(fields: JsonObject) -> JsonObject:
    """Leaves out the fields that came from folders' names, which must not shape a request."""
    if type(fields) is WithCells and fields.from_folders:
        return {name: value for name, value in fields.items() if name not in fields.from_folders}
    return fields


class EmptyCell(InvalidRecord):
    def __init__(self, name: str) -> None:
        super().__init__(f"The field `{name}` is empty.", ErrorCode.MISSING_FIELD)


def parse_cell(text: str) -> Any:
    """Returns the boolean, number, list or object that the text spells, or else the text.

    Blank text gives None.
    """
    stripped = text.strip()
    if not stripped:
        return None
    if stripped.startswith(_OPENINGS):
        with suppress(ValueError):
            return python_repr.parse(stripped)
    elif number := _NUMBER.fullmatch(stripped):
        if number.lastgroup is None:  # it has no fraction and no exponent
            return int(stripped)
        if math.isfinite(float(stripped)):
            # JSON has no `.5`, so that cannot be kept as it was written.
            return float(stripped) if number["only_fraction"] else WrittenFloat(stripped)
    if len(stripped) <= _MAX_BOOLEAN_CHARS:
        return _BOOLEANS.get(stripped.lower(), text)
    return text


def coerce_like(value: Any, other: Any) -> Any:
    """Reads text as a number or a boolean, if it is compared with one and can be read so.

    Compared with a number, blank text is null.
    """
    if not isinstance(value, str) or not isinstance(other, int | float):
        return value
    if isinstance(other, bool):
        return _BOOLEANS.get(value.strip().lower(), value)
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(str(value))
    if (amount := amount_in(value)) is not None:
        return amount
    return value if value.strip() else None


def _ordering(compare: Callable[[Any, Any], Any]) -> Callable[["Cell", Any], bool]:
    """Makes one of a cell's methods for `<`, `<=`, `>` and `>=`."""

    def method(cell: "Cell", other: Any) -> bool:
        left = cell.operand()
        right = operand_of(other)
        if type(other) is str:
            # Unless that string spells a number and the cell is more than text, both are text.
            right = parse_cell(other)
            if not isinstance(right, int | float):
                return bool(compare(str(cell), other))
            if isinstance(left, str):
                return bool(compare(left, other))
        return bool(compare(coerce_like(left, right), coerce_like(right, left)))

    return method


class Cell(str):
    """Compared with a string, a cell is a string, since a column of titles may well hold `1984`."""

    name = ""

    @classmethod
    def of(cls, name: str, text: str) -> "Cell":
        cell = cls(text)
        cell.name = name
        if isinstance(text, ShownNumber):
            cell.value = text.number
        return cell

    @cached_property
    def value(self) -> Any:
        return parse_cell(str(self))

    @property
    def contents(self) -> Any:
        """Returns its list or object, or else its text."""
        return self.value if isinstance(self.value, list | dict) else str(self)

    def operand(self) -> Any:
        """Returns its value for arithmetic or ordering, which an empty cell does not have."""
        if self.value is None:
            raise EmptyCell(self.name)
        return self.value

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        if type(other) is not str:
            return bool(self.value == value_of(other))
        if str(self) == other:
            return True
        return isinstance(self.value, bool) and self.value is _BOOLEANS.get(other.lower())

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__
    __lt__ = _ordering(operator.lt)
    __le__ = _ordering(operator.le)
    __gt__ = _ordering(operator.gt)
    __ge__ = _ordering(operator.ge)

    def __len__(self) -> int:
        return len(self.contents)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.value, str) and self.lstrip().startswith(_OPENINGS):
            raise InvalidRecord(f"`{self.name}` starts as a list or an object, but is not valid.")
        items: Iterator[Any] = iter(self.contents)
        return items

    def __contains__(self, item: object) -> bool:
        return item in self.contents

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self.value, list):
            return self.value[key]
        return str(self)[key]

    def __radd__(self, other: Any) -> Any:
        return operator.add(*operands("+", other, self))

    def __index__(self) -> int:
        return operator.index(self.operand())

    def __int__(self) -> int:
        return int(self.operand())

    def __float__(self) -> float:
        return float(self.operand())

    def __format__(self, spec: str) -> str:
        is_numeric = spec.endswith(_NUMERIC_SPEC_ENDS) or spec.startswith(_NUMERIC_SPEC_STARTS)
        return format(self.operand() if is_numeric else str(self), spec)

    def lower(self) -> str:
        """A number stays a cell, since Jinja's `sort`, `min` and `max` compare this result."""
        text = str(self).lower()
        return Cell.of(self.name, text) if isinstance(self.value, int | float) else text


def value_of(given: Any) -> Any:
    return given.value if isinstance(given, Cell) else given


def operand_of(given: Any) -> Any:
    return given.operand() if isinstance(given, Cell) else given


def operands(sign: str, left: Any, right: Any) -> tuple[Any, Any]:
    """Returns what an arithmetic operator is to work on."""
    if sign == "%" and type(left) is str:  # formats a string
        return left, right
    if sign == "+" and isinstance(left, str) and isinstance(right, str):
        has_plain_string = type(left) is str or type(right) is str
        value_types = {type(value_of(left)), type(value_of(right))}
        is_text_and_blank = value_types == {str, type(None)}
        if has_plain_string or is_text_and_blank:
            return str(left), str(right)
    return operand_of(left), operand_of(right)


def with_cells(fields: JsonObject, used: Collection[str] | None) -> JsonObject:
    """Returns the fields as a template sees them, with a `Cell` for each cell that it uses.

    If `used` is None, it may use any field.
    """
    if isinstance(fields, WithCells) and fields.cells:
        names = [name for name in fields.cells if used is None or name in used]
        return _wrap_cells(fields, names)
    # A row of an earlier job has that job's fields, which may have been cells, under `input`.
    kept = fields.get("input")
    if isinstance(kept, Inherited) and (used is None or "input" in used):
        original_cells = _original_cells(kept.own, fields.get("source") or "")
        if original_cells:
            return fields | {"input": _wrap_inherited_cells(kept, original_cells)}
    return fields


def as_read(kept: JsonObject, source: str) -> JsonObject:
    """Returns a row's kept fields as the job's template first saw them."""
    folders = partition_fields(source)
    from_folders = [name for name, value in folders.items() if kept.get(name) == value]
    cells = _original_cells(kept, source).keys() & kept.keys()
    return WithCells(kept, cells, from_folders)


def _original_cells(kept: JsonObject, source: str) -> JsonObject:
    """Returns the kept fields of a chain's first input, if they were cells, or else `{}`.

    A row does not record that, so they count as cells if they are all text.
    """
    if _RESULT_PART.search(source) and isinstance(kept.get("input"), dict):
        while isinstance(kept.get("input"), dict):
            kept = kept["input"]
    elif _TYPED_FORMAT.search(source):
        return {}
    from_file = {name: value for name, value in kept.items() if name not in ITEM_AND_CHUNK_FIELDS}
    if all(isinstance(value, str | None) for value in from_file.values()):
        return from_file
    return {}


def _wrap_inherited_cells(kept: JsonObject, original_cells: JsonObject) -> JsonObject:
    """Wraps them at every depth of `input`, except where a later field has taken the name."""
    names = [name for name, text in original_cells.items() if kept.get(name) is text]
    wrapped = _wrap_cells(kept, names)
    earlier = kept.get("input")
    if isinstance(earlier, dict):
        wrapped["input"] = _wrap_inherited_cells(earlier, original_cells)
    return wrapped


def _wrap_cells(fields: JsonObject, names: list[str]) -> JsonObject:
    wrapped = dict(fields)
    for name in names:
        if type(fields.get(name)) in _CELL_TYPES:
            wrapped[name] = Cell.of(name, fields[name])
    return wrapped
