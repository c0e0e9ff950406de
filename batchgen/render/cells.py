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
_NUMBER = re.compile(r"-?(?:(?:0|[1-9][0-9]{0,400})(\.[0-9]+)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_TRUTHS = {"true": True, "false": False}
_CELL_TEXTS = (str, ShownNumber)
_OPENINGS = ("[", "{")
_PART = re.compile(r"/results/part-[^/]*\.parquet$")
_TYPED_FORMAT = re.compile(r"\.(jsonl?|ndjson|parquet|pq|arrow|feather)(\.\w+)?$", re.I)
MADE_FIELDS = ("item", "item_index", "chunk", "chunk_index", "chunk_start")


class WithCells(JsonObject):
    """Holds a record's fields, and says which of them are cells, and which its folders gave."""

    def __init__(
        self, fields: JsonObject, cells: Collection[str], from_folders: Collection[str] = ()
    ) -> None:
        super().__init__(fields)
        self.cells = cells
        self.from_folders = from_folders


def without_folders(fields: JsonObject) -> JsonObject:
    """Returns the fields that may shape a request. A folder's name was never meant to."""
    if type(fields) is WithCells and fields.from_folders:
        return {name: value for name, value in fields.items() if name not in fields.from_folders}
    return fields


class EmptyCell(InvalidRecord):
    def __init__(self, name: str) -> None:
        super().__init__(f"The field `{name}` is empty.", ErrorCode.MISSING_FIELD)


def spelt_by(text: str) -> Any:
    """Returns the boolean, number, list or object that the text spells, None, or else the text."""
    if not (bare := text.strip()):
        return None
    if bare.startswith(_OPENINGS):
        with suppress(ValueError):
            return python_repr.parse(bare)
    elif number := _NUMBER.fullmatch(bare):
        if not number.lastindex:
            return int(bare)
        if math.isfinite(float(bare)):
            return float(bare) if number[2] else WrittenFloat(bare)
    return _TRUTHS.get(bare.lower(), text) if len(bare) <= 5 else text


def read_like(value: Any, other: Any) -> Any:
    """Beside a number or a boolean, text that can be read as one is. Blank text is then null."""
    if not isinstance(value, str) or not isinstance(other, int | float):
        return value
    if isinstance(other, bool):
        return _TRUTHS.get(value.strip().lower(), value)
    for read in (int, float):
        with suppress(ValueError):
            return read(str(value))
    if (amount := amount_in(value)) is not None:
        return amount
    return value if value.strip() else None


def _ordering(compare: Callable[[Any, Any], Any]) -> Callable[["Cell", Any], bool]:
    def method(cell: "Cell", other: Any) -> bool:
        left, right = cell.operand(), operand_of(other)
        if type(other) is str and not isinstance(right := spelt_by(other), int | float):
            return bool(compare(str(cell), other))
        if type(other) is str and isinstance(left, str):
            return bool(compare(left, other))
        return bool(compare(read_like(left, right), read_like(right, left)))

    return method


class Cell(str):
    """Beside text it is text, since a column of titles may well hold `1984`."""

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
        return spelt_by(str(self))

    @property
    def contents(self) -> Any:
        """Returns its list or object, or else its text."""
        return self.value if isinstance(self.value, list | dict) else str(self)

    def operand(self) -> Any:
        if self.value is None:
            raise EmptyCell(self.name)
        return self.value

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        if type(other) is not str:
            return bool(self.value == value_of(other))
        is_truth = isinstance(self.value, bool)
        return str(self) == other or (is_truth and self.value is _TRUTHS.get(other.lower()))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__
    __lt__, __le__ = _ordering(operator.lt), _ordering(operator.le)
    __gt__, __ge__ = _ordering(operator.gt), _ordering(operator.ge)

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
        return (self.value if isinstance(self.value, list) else str(self))[key]

    def __radd__(self, other: Any) -> Any:
        return operator.add(*operands("+", other, self))

    def __index__(self) -> int:
        return operator.index(self.operand())

    def __int__(self) -> int:
        return int(self.operand())

    def __float__(self) -> float:
        return float(self.operand())

    def __format__(self, spec: str) -> str:
        is_numeric = spec.endswith((*"bdeEfFgGnoxX%,_",)) or spec.startswith(("0", "+"))
        return format(self.operand() if is_numeric else str(self), spec)

    def lower(self) -> str:
        """Jinja's `sort`, `min` and `max` compare what this returns."""
        text = str(self).lower()
        return Cell.of(self.name, text) if isinstance(self.value, int | float) else text


def value_of(given: Any) -> Any:
    return given.value if isinstance(given, Cell) else given


def operand_of(given: Any) -> Any:
    return given.operand() if isinstance(given, Cell) else given


def operands(sign: str, left: Any, right: Any) -> tuple[Any, Any]:
    """Returns what an arithmetic operator is to work on."""
    if sign == "%" and type(left) is str:
        return left, right
    if sign == "+" and isinstance(left, str) and isinstance(right, str):
        kinds = {type(value_of(left)), type(value_of(right))}
        if str in (type(left), type(right)) or kinds == {str, type(None)}:
            return str(left), str(right)
    return operand_of(left), operand_of(right)


def with_cells(fields: JsonObject, used: Collection[str] | None) -> JsonObject:
    """Returns the fields as a template sees them. With None, it may use any."""
    if isinstance(fields, WithCells) and fields.cells:
        return _wrapped(fields, [name for name in fields.cells if used is None or name in used])
    if isinstance(kept := fields.get("input"), Inherited) and (used is None or "input" in used):
        first = _first_record(kept.own, fields.get("source") or "")
        return fields | {"input": _inherited(kept, first)} if first else fields
    return fields


def as_read(kept: JsonObject, source: str) -> JsonObject:
    """Returns a row's kept fields as the job's template first saw them."""
    folders = partition_fields(source)
    from_folders = [name for name, value in folders.items() if kept.get(name) == value]
    return WithCells(kept, _first_record(kept, source).keys() & kept.keys(), from_folders)


def _first_record(kept: JsonObject, source: str) -> JsonObject:
    """Returns the kept fields that were cells. A row does not say so, but those are all text."""
    if _PART.search(source) and isinstance(kept.get("input"), dict):
        while isinstance(kept.get("input"), dict):
            kept = kept["input"]
    elif _TYPED_FORMAT.search(source):
        return {}
    own = {name: value for name, value in kept.items() if name not in MADE_FIELDS}
    return own if all(isinstance(value, str | None) for value in own.values()) else {}


def _inherited(kept: JsonObject, first: JsonObject) -> JsonObject:
    found = _wrapped(kept, [name for name, text in first.items() if kept.get(name) is text])
    if isinstance(earlier := kept.get("input"), dict):
        found["input"] = _inherited(earlier, first)
    return found


def _wrapped(fields: JsonObject, names: list[str]) -> JsonObject:
    return fields | {n: Cell.of(n, fields[n]) for n in names if type(fields.get(n)) in _CELL_TEXTS}
