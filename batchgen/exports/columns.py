"""Works out an export's columns: the result's, the kept fields and a JSON answer's properties."""

import base64
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchgen import jsontext
from batchgen.errors import BatchgenError, UsageError, suggest
from batchgen.exports.moments import Moment
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, Status
from batchgen.render.cells import Cell, with_cells
from batchgen.results.answer_types import answer_properties, fitted
from batchgen.sources.names import normal
from batchgen.sources.registry import named_format
from batchgen.sources.result_fields import fields_of
from batchgen.state import given_table
from batchgen.state.documents import InputFile, JobState
from batchgen.state.output import Output
from batchgen.state.tables import RESULT_SCHEMA, SCORE_COLUMNS, result_schema
from batchgen.storage.files import open_file
from batchgen.storage.opening import storage_for

_MAX_FIELDS = 2000
_FIRST = ["id", "status", "text"]
_ANSWER_FIELDS = ("text", "texts", "answer", "score", "probabilities")
_ANSWER_COLUMNS = ("text", "texts", "reasoning", "score", "probabilities", "embedding")


class Columns:
    def __init__(
        self,
        state: JobState,
        every_row: Iterable[pa.Table],
        declared: dict[str, pa.DataType],
        steps: Sequence[str] = (),
    ) -> None:
        """It reads every row's `input` and `score`: a file's header must name all the fields.

        If the rows have `status` and `text` too, the answer's types are made to hold every answer.
        `steps` are the names of the jobs before this one, latest first.
        """
        self.is_chained = bool(steps)
        self._steps = steps
        self._chosen: dict[str, str] = {}  # each name in the export, and the column that it shows
        self.renamed: set[str] = set()
        self._hides_failed_answers = False
        unparsed: dict[str, set[type]] = {}  # the fields of records that could not be read
        self._depths: dict[str, int] = {}  # how many jobs back each field was first seen
        kinds: dict[str, set[type]] = {}
        any_score, has_program = False, "request.program" in state.settings
        returned: dict[str, set[type]] = {}  # a program has no schema, so its answers decide
        properties = {n: one.column_type() for n, one in answer_properties(state.settings).items()}
        for rows in every_row:
            if "text" in rows.column_names:
                for said in map(_answer_in, rows.select(["status", "text"]).to_pylist()):
                    for name in itertools.islice(said if has_program else (), _MAX_FIELDS):
                        if name in returned or len(returned) < _MAX_FIELDS:
                            returned.setdefault(name, set()).add(_kind(said[name]))
                    properties = {n: fitted(kind, said.get(n)) for n, kind in properties.items()}
            any_score |= rows["score"].null_count < len(rows)
            for text, is_unparsed in zip(rows["input"].to_pylist(), _unparsed(rows), strict=True):
                found = unparsed if is_unparsed else kinds
                for name, value in self._flat(jsontext.parse(text)).items():
                    if name not in found and len(found) == _MAX_FIELDS:
                        raise BatchgenError(
                            f"The records have over {_MAX_FIELDS:,} different fields, too many "
                            "for columns. Export with --format openai, or read results/ directly."
                        )
                    found.setdefault(name, set()).add(_kind(value))
        is_raw_only_unparsed = "raw" in unparsed and "raw" not in kinds
        # Such a record's fields were never given the job's spelling.
        spellings = {normal(name): name for name in kinds}
        self._respelt = {n: spellings.get(normal(n), n) for n in unparsed if n not in kinds}
        for name, found_kinds in unparsed.items():
            kinds.setdefault(self._respelt.get(name, name), set()).update(found_kinds)
        properties |= {name: _type_of(found) for name, found in returned.items()}
        # With no scores, those names are free for a kept field or an answer's property.
        self.stored: list[str] = result_schema(any_score).names
        leading = [*_FIRST, *SCORE_COLUMNS * any_score]
        first = [RESULT_SCHEMA.field(name) for name in leading]
        rest = [RESULT_SCHEMA.field(n) for n in self.stored if n not in (*leading, "input")]
        taken = set(self.stored)
        self._kept = {
            name: _free_name(name, self._prefix(name, self._depths.get(name, 0)), taken, kinds)
            for name in kinds
        }
        self.kept_fields = {column: name for name, column in self._kept.items()}
        self.unparsed_column = self._kept["raw"] if is_raw_only_unparsed else None
        self._answer = {name: _free_name(name, "answer_", taken, properties) for name in properties}
        kept = [(self._kept[n], declared.get(normal(n)) or _type_of(kinds[n])) for n in kinds]
        answer = [(self._answer[n], properties[n]) for n in properties]
        self.schema = pa.schema([first[0], *kept, *first[1:], *answer, *rest])
        self.field_names = [*self.schema.names, "input", "answer", "answers"]
        self.inner_names = {"input": [*kinds, "input"]}
        self.inner_names |= {"answer": list(properties)} if properties else {}

    def choose(self, entries: Sequence[str]) -> None:
        """Keeps only these columns, in this order. Expressions still see all.

        An entry such as `topic=text` renames one.
        """
        for entry in entries:
            new_name, source = self._entry(entry)
            name = new_name or source
            if name.casefold() in map(str.casefold, self._chosen):
                raise UsageError(f"--columns names `{name}` twice.")
            self._chosen[name] = source
            if new_name:
                self.renamed.add(new_name)
        self._hides_failed_answers = "status" not in self._chosen.values()
        self.schema = pa.schema(
            self.schema.field(source).with_name(name) for name, source in self._chosen.items()
        )

    def _entry(self, entry: str) -> tuple[str | None, str]:
        """Returns the new name, if there is one, and the column. A column's name may hold a `=`."""
        names = self.schema.names
        spellings = {normal(name): name for name in names}
        new_name = None
        wanted = entry
        if "=" in entry and normal(entry) not in spellings:
            new_name, wanted = map(str.strip, entry.split("=", 1))
            if not (new_name and wanted):
                raise UsageError(f"--columns has `{entry}`. To rename a column, write: topic=text")
        if wanted in names:
            return new_name, wanted
        if normal(wanted) in spellings:
            return new_name, spellings[normal(wanted)]
        hint = suggest(wanted, names)
        if new_name and normal(new_name) in spellings:
            hint = f" The new name comes first, as in `{wanted}={new_name}`."
        raise UsageError(
            f"--columns names `{wanted}`, which is not a column.{hint}\n"
            f"There are: {', '.join(names[:60])}."
        )

    @property
    def is_chosen(self) -> bool:
        return bool(self._chosen)

    def source_of(self, name: str) -> str:
        """Returns the column that the export shows under this name."""
        return self._chosen.get(name, name)

    @property
    def for_people(self) -> list[str]:
        """`response` would overflow a spreadsheet's cells, so it is there only on request."""
        return [name for name in self.schema.names if name != "response" or self.is_chosen]

    def rows(self, results: pa.Table) -> list[JsonObject]:
        sources = {name: self.source_of(name) for name in self.schema.names}
        return [
            {name: row[source] for name, source in sources.items()}
            for row in self.whole_rows(results)
        ]

    def whole_rows(self, results: pa.Table) -> Iterator[JsonObject]:
        """Yields the rows as they are exported, but with every column, under its own name."""
        return self._widened(self._as_exported(results))

    def _as_exported(self, results: pa.Table) -> pa.Table:
        """With no `status` beside it, a rejected answer would be taken for a good one."""
        if not self._hides_failed_answers:
            return results
        is_ok = pc.equal(results["status"], Status.OK.value)
        for at, field in enumerate(results.schema):
            if field.name in _ANSWER_COLUMNS:
                answers = pc.if_else(is_ok, results[at], pa.scalar(None, field.type))
                results = results.set_column(at, field, answers)
        return results

    def fields(self, results: pa.Table) -> Iterator[JsonObject]:
        """Yields what an expression sees of each row: its columns, and what a later job would."""
        unwieldy = [name for name in results.column_names if name == "embedding"]
        for row in self._widened(results.drop_columns(unwieldy)):
            seen = fields_of(row)
            answers = {name: seen[name] for name in ("answer", "answers")}
            for name, value in with_cells(seen, None)["input"].items():
                if isinstance(value, Cell) and name in self._kept:
                    seen[self._kept[name]] = row[self._kept[name]] = value
            # A kept field named `answer` stays that, unless the job's own answer is JSON.
            if answers["answer"] is None:
                answers["answer"] = row.get("answer")
            yield seen | answers | {"finished_at": Moment.of(row["finished_at"])}

    def _flat(self, kept: JsonObject) -> JsonObject:
        """Puts earlier jobs' fields first. One that a later job's hides is named for its step."""
        flat: JsonObject = {}
        depth = 0
        while self.is_chained and isinstance(earlier := kept.get("input"), dict):
            own = {name: value for name, value in kept.items() if name != "input"}
            flat = self._unhidden(own, flat, depth) | flat
            kept, depth = earlier, depth + 1
        return self._unhidden(kept, flat, depth) | flat if depth else kept

    def _unhidden(self, fields: JsonObject, later: JsonObject, depth: int) -> JsonObject:
        """A field that a later job only passed on is given once."""
        found = {}
        for name, value in fields.items():
            if name not in later:
                self._depths.setdefault(name, depth)
                found[name] = value
            elif later[name] != value or name in _ANSWER_FIELDS:
                found[self._prefix(name, depth) + name] = value
        return found

    def _prefix(self, name: str, depth: int) -> str:
        """Returns the name of the step that made the field."""
        return f"{self._steps[depth]}_" if depth < len(self._steps) and name != "id" else "input_"

    def _widened(self, results: pa.Table) -> Iterator[JsonObject]:
        """Yields each row with its kept fields and its answer's properties."""
        for row in results.to_pylist():
            fields = self._flat(jsontext.parse(row["input"]))
            if self._respelt:
                fields = {self._respelt.get(name, name): value for name, value in fields.items()}
            answer = _answer_in(row) if self._answer else {}
            row |= {column: fields.get(name) for name, column in self._kept.items()}
            row |= {column: answer.get(name) for name, column in self._answer.items()}
            yield row

    def table(self, results: pa.Table) -> pa.Table:
        results = self._as_exported(results)
        rows = list(self._widened(results.select(["input", "status", "text"])))
        arrays = []
        for field in self.schema:
            source = self.source_of(field.name)
            if source in results.column_names:
                arrays.append(results[source])
            else:
                arrays.append(_array([row[source] for row in rows], field.type))
        return pa.table(arrays, schema=self.schema)


def declared_types(
    output: Output, files: list[InputFile], options: dict[str, Any]
) -> dict[str, pa.DataType]:
    """Returns the types of the input's fields, if all of it is Parquet and its files agree."""
    found: dict[str, set[pa.DataType]] = {}
    if any(file.origin or named_format(file.url) not in ("parquet", None) for file in files):
        return {}
    fields = list(given_table.removed_schema(output) or ())
    for file in files[:: max(1, len(files) // 50)]:
        # The input may be gone by now; types then follow from the values.
        with contextlib.suppress(BatchgenError, pa.ArrowException, OSError):
            stream = open_file(storage_for(file.url, options), file.url, file.size, 64 << 10)
            fields += pq.read_schema(stream)
    for field in fields:
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if not isinstance(kind, pa.BaseExtensionType):  # such as a UUID, which is text by now
            found.setdefault(normal(field.name), set()).add(kind)
    return {name: kinds.pop() for name, kinds in found.items() if len(kinds) == 1}


def _unparsed(rows: pa.Table) -> list[bool]:
    if "error_code" not in rows.column_names:
        return [False] * len(rows)
    return [code == ErrorCode.PARSE_ERROR for code in rows["error_code"].to_pylist()]


def _answer_in(row: JsonObject) -> JsonObject:
    with contextlib.suppress(ValueError):
        if row["status"] == "ok" and isinstance(answer := jsontext.parse(row["text"] or ""), dict):
            return answer
    return {}


def _free_name(name: str, prefix: str, taken: set[str], siblings: Iterable[str]) -> str:
    """Compares names without case, as DuckDB and spreadsheets do."""
    column = name
    while column.casefold() in taken or (column != name and column in siblings):
        column = prefix + column
    taken.add(column.casefold())
    return column


def _kind(value: Any) -> type:
    if isinstance(value, int) and not -(2**53) <= value < 2**53:
        return str  # it may be an id, which no float holds
    return float if isinstance(value, float) else type(value)


def _type_of(kinds: set[type]) -> pa.DataType:
    kinds = kinds - {type(None)}
    if kinds in ({int}, {bool}):
        return pa.int64() if kinds == {int} else pa.bool_()
    return pa.float64() if kinds and kinds <= {int, float} else pa.string()


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array([_typed(value, kind) for value in values], kind)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise BatchgenError(
            f"A value does not fit its column's type, {kind} ({error}). Export as JSONL instead."
        ) from None


def _typed(value: Any, kind: pa.DataType) -> Any:
    """Undoes the trip through JSON."""
    types = pa.types
    if value is None:
        return None
    if types.is_string(kind) or types.is_large_string(kind):
        return jsontext.as_text(value)
    if types.is_struct(kind):
        return {field.name: _typed(value.get(field.name), field.type) for field in kind}
    if types.is_map(kind):
        return [(_typed(k, kind.key_type), _typed(v, kind.item_type)) for k, v in value.items()]
    if types.is_nested(kind):
        return [_typed(item, kind.value_type) for item in value]
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return base64.b64decode(value)
    if types.is_time(kind):
        return pa.scalar(f"1970-01-01T{value}").cast(pa.timestamp("ns")).cast(kind)
    if types.is_decimal(kind) or (isinstance(value, str) and types.is_primitive(kind)):
        return pa.scalar(str(value)).cast(kind)
    if types.is_integer(kind) and isinstance(value, float) and value.is_integer():
        return int(value)  # to a JSON schema, 3.0 is an integer
    return float(value) if types.is_floating(kind) else value
