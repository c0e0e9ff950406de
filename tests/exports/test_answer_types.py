"""The columns that a JSON answer's schema gives."""

import datetime
import enum
import json
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

import batchgen
from batchgen.results.distributions import distributions_of
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from tests.exports.test_export import finished


class Mood(enum.Enum):
    GLAD = "glad"


class Room(pydantic.BaseModel):
    area: float | None
    painted: datetime.date


class Flat(pydantic.BaseModel):
    floor: int | None
    lift: bool | None
    mood: Mood | None
    stars: Literal[1, 2]
    rent: int | float
    seen: datetime.datetime | None
    main: Room | None
    rooms: list[Room]
    corner: tuple[int, int]
    either: int | str
    extras: dict[str, int]


class Topic(pydantic.BaseModel):
    rank: int
    under: list["Topic"]
    twin: "Topic | None" = None


ROOM = {"area": 9.5, "painted": "2026-01-02"}
FLAT = {"floor": 3, "lift": True, "mood": "glad", "stars": 2, "rent": 5, "main": ROOM}
FLAT |= {"seen": "2026-01-02T03:00:00+01:00", "rooms": [ROOM], "corner": [1, 2]}
FLAT |= {"either": 1, "extras": {"a": 1}}


def answered(folder, schema, *answers):
    records = [{"prompt": json.dumps(one)} for one in answers]
    job = finished(folder, records, request={"json_schema": schema})
    assert batchgen.export(job, folder / "e.parquet", status="ok") == len(answers)
    return job, pq.read_table(folder / "e.parquet")


def test_a_pydantic_model_gives_typed_columns_and_the_reports_counts(tmp_path):
    nulls = dict.fromkeys(["floor", "lift", "mood", "seen", "main"])
    job, table = answered(tmp_path, Flat.model_json_schema(), FLAT, FLAT | nulls)
    room = ROOM | {"painted": datetime.date(2026, 1, 2)}
    seen = datetime.datetime(2026, 1, 2, 2, tzinfo=datetime.UTC)
    typed = FLAT | {"seen": seen, "main": room, "rooms": [room], "either": "1"}
    typed |= {"extras": '{"a": 1}'}
    assert table.select(list(FLAT)).to_pylist() == [typed, typed | nulls]
    assert (table["floor"].type, table["rent"].type) == (pa.int64(), pa.float64())
    labels, scores = distributions_of(output := Output.open(job.output), Ledger(output))
    assert {one.name for one in labels} == {"answer.lift", "answer.mood", "answer.stars"}
    assert {one.name for one in scores} == {"answer.floor", "answer.rent"}


def test_a_recursive_schema_ends_in_json_text(tmp_path):
    leaf = {"rank": 3, "under": []}
    said = {"rank": 1, "under": [{"rank": 2, "under": [leaf]}, leaf]}
    (row,) = answered(tmp_path, Topic.model_json_schema(), said)[1].to_pylist()
    first, second = row["under"]
    assert (row["rank"], first["rank"], second["under"]) == (1, 2, [])
    assert list(map(json.loads, first["under"])) == [leaf]


def test_the_members_of_a_union_at_the_root_all_give_columns(tmp_path):
    named = {"n": {"$anchor": "n", "type": "integer"}}
    first = {"properties": {"a": {"allOf": [{"$ref": "#n"}]}}}
    second = {"properties": {"b": {"type": "array", "items": {"$ref": "#/anyOf/1/properties/b"}}}}
    _, table = answered(tmp_path, {"$defs": named, "anyOf": [first, second]}, {"a": 1, "b": [[[]]]})
    assert table.select(["a", "b"]).to_pylist() == [{"a": 1, "b": [["[]"]]}]


@pytest.mark.parametrize(
    ("schema", "usual", "odd", "kept"),
    [
        ({"type": "integer"}, 12, 94 * 10**20 + 17, ["12", "9400000000000000000017"]),
        ({"type": "integer"}, 12, 2**63 - 1, [12, 2**63 - 1]),
        ({"type": "number"}, 0.5, 2**53 + 1, ["0.5", "9007199254740993"]),
        ({"type": "string", "format": "date"}, "2026-01-02", "soon", ["2026-01-02", "soon"]),
        ({"type": "string", "format": "date"}, None, "0000-01-01", [None, "0000-01-01"]),
        ({"type": "string", "format": "date-time"}, None, "2026-01-02", [None, "2026-01-02"]),
        (
            {
                "type": "array",
                "items": {"properties": {"n": {"type": "integer"}, "m": {"enum": [1]}}},
            },
            [{"n": 1, "m": 1}],
            [{"n": 10**22}],
            [[{"n": "1", "m": 1}], [{"n": str(10**22), "m": None}]],
        ),
        ({"properties": {"n": {}}}, {"n": 1}, {"m": 2}, ['{"n": 1}', '{"m": 2}']),
    ],
)
def test_a_value_that_its_type_cannot_hold_is_kept_as_text(tmp_path, schema, usual, odd, kept):
    answers = [{} if value is None else {"a": value} for value in (usual, odd)]
    assert answered(tmp_path, {"properties": {"a": schema}}, *answers)[1]["a"].to_pylist() == kept
