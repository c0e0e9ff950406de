"""Works out an export's columns: the result's, the kept fields and a JSON answer's properties."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from batchgen import jsontext
from batchgen.errors import BatchgenError, UsageError, suggest
from batchgen.exports.column_types import inferred_type, python_type_of, typed_array
from batchgen.exports.earlier_steps import FieldFlattener
from batchgen.exports.times import ComparableTime
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, Status
from batchgen.render.cells import Cell, with_cells
from batchgen.results.answer_types import answer_properties, widen_to_fit
from batchgen.sources.names import normal
from batchgen.sources.result_fields import fields_of
from batchgen.state.documents import JobState
from batchgen.state.tables import RESULT_SCHEMA, SCORE_COLUMNS, result_schema

_MAX_FIELDS = 2000
_MAX_NAMES_IN_MESSAGE = 60
_ANSWER_COLUMNS = ("text", "texts", "reasoning", "score", "probabilities", "embedding")


class Columns:
    """Turns result rows into an export's rows, and into the fields that its expressions see."""

    def __init__(
        self,
        state: JobState,
        all_rows: Iterable[pa.Table],
        declared_types: dict[str, pa.DataType],
        step_names: Sequence[str] = (),
    ) -> None:
        """Reads every row's `input` and `score`, since a file's header must name all the fields.

        If the rows have `status` and `text` too, the answer's types are made to hold every answer.
        `step_names` are those of the jobs before this one, latest first.
        """
        self.is_chained = bool(step_names)
        self._flattener = FieldFlattener(step_names)
        scan = _FieldScan(state, self._flattener)
        for rows in all_rows:
            scan.add(rows)
        self._respellings = scan.respellings()
        kept_types = {
            name: declared_types.get(normal(name)) or inferred_type(python_types)
            for name, python_types in scan.kept_types().items()
        }
        answer_types = scan.answer_types()

        # With no scores, those columns' names are free for a kept field or an answer's property.
        self.stored_names: list[str] = result_schema(scan.has_scores).names
        taken = set(self.stored_names)
        self._kept_columns = {  # by the name of the field
            name: _take_free_name(name, self._flattener.prefix_of(name), taken, kept_types)
            for name in kept_types
        }
        self._answer_columns = {  # by the name of the property
            name: _take_free_name(name, "answer_", taken, answer_types) for name in answer_types
        }
        self.kept_fields = {column: name for name, column in self._kept_columns.items()}
        # This column has the text of the lines that could not be parsed.
        self.unparsed_column = self._kept_columns["raw"] if scan.is_raw_only_unparsed() else None
        self.schema = self._whole_schema(kept_types, answer_types, scan.has_scores)

        # An expression may use these names, and those inside the objects `input` and `answer`.
        self._field_names = [*self.schema.names, "input", "answer", "answers"]
        self.names_inside = {"input": [*kept_types, "input"]}
        if answer_types:
            self.names_inside["answer"] = list(answer_types)

        # `choose` sets the rest.
        self._chosen: dict[str, str] = {}  # each name in the export, and the column that it shows
        self.renamed: set[str] = set()
        self._hides_failed_answers = False

    def _whole_schema(
        self,
        kept_types: dict[str, pa.DataType],
        answer_types: dict[str, pa.DataType],
        has_scores: bool,
    ) -> pa.Schema:
        """Puts the id first, then the kept fields, then the answer, and the bookkeeping last."""
        outcome = ["status", "text"]
        if has_scores:
            outcome += SCORE_COLUMNS
        bookkeeping = [name for name in self.stored_names if name not in ("id", "input", *outcome)]

        fields = [RESULT_SCHEMA.field("id")]
        for name, column in self._kept_columns.items():
            fields.append(pa.field(column, kept_types[name]))
        fields += map(RESULT_SCHEMA.field, outcome)
        for name, column in self._answer_columns.items():
            fields.append(pa.field(column, answer_types[name]))
        fields += map(RESULT_SCHEMA.field, bookkeeping)
        return pa.schema(fields)

    def choose(self, entries: Sequence[str]) -> None:
        """Keeps only these columns, in this order. Expressions still see all.

        An entry such as `topic=text` renames one.
        """
        for entry in entries:
            new_name, column = self._parse_entry(entry)
            name = new_name or column
            if name.casefold() in map(str.casefold, self._chosen):
                raise UsageError(f"--columns names `{name}` twice.")
            self._chosen[name] = column
            if new_name:
                self.renamed.add(new_name)
        self._hides_failed_answers = "status" not in self._chosen.values()
        self.schema = pa.schema(
            self.schema.field(column).with_name(name) for name, column in self._chosen.items()
        )

    def _parse_entry(self, entry: str) -> tuple[str | None, str]:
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
            f"--columns names `{wanted}`, which is not a column.{hint}\n{_listing(names)}"
        )

    def require_field(self, option: str, path: Sequence[str]) -> None:
        """Raises UsageError if an option uses a field that no row has, such as `input.topc`."""
        if ".".join(path) in self._field_names:
            return
        if path[0] in self.names_inside and len(path) > 1:
            name = path[1]
            whole_name = f"{path[0]}.{name}"
            known = self.names_inside[path[0]]
        else:
            name = path[0]
            whole_name = name
            known = self._field_names
        if name not in known:
            raise UsageError(
                f"{option} uses `{whole_name}`, which no row has.{suggest(name, known)}\n"
                f"{_listing(known)}"
            )

    @property
    def is_chosen(self) -> bool:
        return bool(self._chosen)

    def column_shown_as(self, name: str) -> str:
        """Returns the column that the export shows under this name."""
        return self._chosen.get(name, name)

    @property
    def spreadsheet_names(self) -> list[str]:
        """`response` would overflow a spreadsheet's cells, so it is there only on request."""
        return [name for name in self.schema.names if name != "response" or self.is_chosen]

    def rows(self, results: pa.Table) -> list[JsonObject]:
        """Returns the export's rows."""
        columns = {name: self.column_shown_as(name) for name in self.schema.names}
        rows = []
        for row in self.whole_rows(results):
            rows.append({name: row[column] for name, column in columns.items()})
        return rows

    def whole_rows(self, results: pa.Table) -> Iterator[JsonObject]:
        """Yields the rows as they are exported, but with every column, under its own name."""
        return self._expanded(self._hide_failed_answers(results))

    def table(self, results: pa.Table) -> pa.Table:
        """Returns the export's rows, with the types of its schema."""
        results = self._hide_failed_answers(results)
        rows = list(self._expanded(results.select(["input", "status", "text"])))
        arrays = []
        for field in self.schema:
            column = self.column_shown_as(field.name)
            if column in results.column_names:
                arrays.append(results[column])
            else:
                arrays.append(typed_array([row[column] for row in rows], field.type))
        return pa.table(arrays, schema=self.schema)

    def fields(self, results: pa.Table) -> Iterator[JsonObject]:
        """Yields what an expression sees of each row: its columns, and what a later job would."""
        if "embedding" in results.column_names:  # it is slow to turn into Python's lists
            results = results.drop_columns("embedding")
        for row in self._expanded(results):
            fields = fields_of(row)
            json_answer = fields["answer"]
            json_answers = fields["answers"]
            # A field that was a table's cell acts as one in its own column too.
            for name, value in with_cells(fields, None)["input"].items():
                if isinstance(value, Cell) and name in self._kept_columns:
                    column = self._kept_columns[name]
                    fields[column] = value
                    row[column] = value
            # A kept field named `answer` stays that, unless the job's own answer is JSON.
            fields["answer"] = row.get("answer") if json_answer is None else json_answer
            fields["answers"] = json_answers
            fields["finished_at"] = ComparableTime.of(row["finished_at"])
            yield fields

    def _hide_failed_answers(self, results: pa.Table) -> pa.Table:
        """With no `status` beside it, a rejected answer would be taken for a good one."""
        if not self._hides_failed_answers:
            return results
        is_ok = pc.equal(results["status"], Status.OK.value)
        for index, field in enumerate(results.schema):
            if field.name in _ANSWER_COLUMNS:
                answers = pc.if_else(is_ok, results[index], pa.scalar(None, field.type))
                results = results.set_column(index, field, answers)
        return results

    def _expanded(self, results: pa.Table) -> Iterator[JsonObject]:
        """Yields each row, with a column for each kept field and each property of its answer."""
        for row in results.to_pylist():
            kept = self._flattener.flatten(jsontext.parse(row["input"]))
            if self._respellings:
                kept = {self._respellings.get(name, name): value for name, value in kept.items()}
            answer = _json_answer_in(row) if self._answer_columns else {}
            row |= {column: kept.get(name) for name, column in self._kept_columns.items()}
            row |= {column: answer.get(name) for name, column in self._answer_columns.items()}
            yield row


class _FieldScan:
    """Notes which fields the rows have, and the Python types of each field's values."""

    def __init__(self, state: JobState, flattener: FieldFlattener) -> None:
        self._flattener = flattener
        self._has_program = "request.program" in state.settings
        self.has_scores = False
        self._parsed: dict[str, set[type]] = {}  # the kept fields of ordinary records
        self._unparsed: dict[str, set[type]] = {}  # and those of records with a `parse_error`
        self._returned: dict[str, set[type]] = {}  # a program has no schema, so its answers decide
        properties = answer_properties(state.settings)
        self._schema_types = {name: schema.column_type() for name, schema in properties.items()}

    def add(self, rows: pa.Table) -> None:
        if "text" in rows.column_names:
            for row in rows.select(["status", "text"]).to_pylist():
                self._add_answer(_json_answer_in(row))
        if rows["score"].null_count < len(rows):
            self.has_scores = True
        for text, is_unparsed in zip(rows["input"].to_pylist(), _are_unparsed(rows), strict=True):
            types = self._unparsed if is_unparsed else self._parsed
            for name, value in self._flattener.flatten(jsontext.parse(text)).items():
                if name not in types and len(types) == _MAX_FIELDS:
                    raise BatchgenError(
                        f"The records have over {_MAX_FIELDS:,} different fields, too many "
                        "for columns. Export with --format openai, or read results/ directly."
                    )
                types.setdefault(name, set()).add(python_type_of(value))

    def _add_answer(self, answer: JsonObject) -> None:
        if self._has_program:
            for name in itertools.islice(answer, _MAX_FIELDS):
                if name in self._returned or len(self._returned) < _MAX_FIELDS:
                    self._returned.setdefault(name, set()).add(python_type_of(answer[name]))
        for name, data_type in self._schema_types.items():
            self._schema_types[name] = widen_to_fit(data_type, answer.get(name))

    def is_raw_only_unparsed(self) -> bool:
        return "raw" in self._unparsed and "raw" not in self._parsed

    def respellings(self) -> dict[str, str]:
        """Returns the job's spelling of each field that only unparsed records spell as they do.

        Other records were given the job's spelling when they were rendered.
        """
        spellings = {normal(name): name for name in self._parsed}
        unknown = [name for name in self._unparsed if name not in self._parsed]
        return {name: spellings.get(normal(name), name) for name in unknown}

    def kept_types(self) -> dict[str, set[type]]:
        respellings = self.respellings()
        kept = dict(self._parsed)
        for name, types in self._unparsed.items():
            spelling = respellings.get(name, name)
            kept[spelling] = kept.get(spelling, set()) | types
        return kept

    def answer_types(self) -> dict[str, pa.DataType]:
        returned = {name: inferred_type(types) for name, types in self._returned.items()}
        return self._schema_types | returned


def _are_unparsed(rows: pa.Table) -> list[bool]:
    if "error_code" not in rows.column_names:
        return [False] * len(rows)
    return [code == ErrorCode.PARSE_ERROR for code in rows["error_code"].to_pylist()]


def _json_answer_in(row: JsonObject) -> JsonObject:
    """Returns an empty object unless the row is `ok`, and its text is a JSON object."""
    if row["status"] != Status.OK:
        return {}
    try:
        answer = jsontext.parse(row["text"] or "")
    except ValueError:
        return {}
    return answer if isinstance(answer, dict) else {}


def _take_free_name(name: str, prefix: str, taken: set[str], siblings: Iterable[str]) -> str:
    """Puts the prefix before the name until it is free, and adds the result to `taken`.

    Names are compared without case, as DuckDB and spreadsheets do. A prefixed name also avoids the
    `siblings`, which have the first claim to their own names.
    """
    column = name
    while column.casefold() in taken or (column != name and column in siblings):
        column = prefix + column
    taken.add(column.casefold())
    return column


def _listing(names: Sequence[str]) -> str:
    return f"There are: {', '.join(names[:_MAX_NAMES_IN_MESSAGE])}."
