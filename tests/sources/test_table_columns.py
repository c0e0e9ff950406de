"""A table's rows are those that its own reader gives, however its columns have changed."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, QueryBuilder, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import StaticTable
from pyiceberg.types import StringType

from batchgen import jsontext
from batchgen.errors import UnreadableFileError, UsageError
from batchgen.render.renderer import Renderer
from batchgen.sources.base import OpenFile
from batchgen.sources.files import list_input
from batchgen.sources.reading import read_records
from batchgen.state.documents import Cursor
from tests.sources.test_tables import without_catalog
from tests.support.jobs import make_job

PAIR = {"a": "1", "b": "2"}
NESTED = pa.table(
    {
        "id": [1, 2],
        "note": ["old", "old"],
        "one": [PAIR, None],
        "many": [[PAIR, PAIR], []],
        "named": pa.array([[("k", PAIR)], []], pa.map_(pa.string(), pa.scalar(PAIR).type)),
    }
)


def read(folder, **source):
    job = make_job(folder, input={"path": "in"} | source)
    files = [OpenFile(f, job.input, Renderer(job)) for f in list_input(job.input, job.output)]
    found = [raw.fields for file in files for raw in read_records(file, Cursor())]
    return sorted(json.loads(jsontext.dumps(found)), key=lambda row: row["id"])


def listed(table):
    return sorted(table.to_pylist(maps_as_pydicts="strict"), key=lambda row: row["id"])


def iceberg(folder, schema):
    catalog = SqlCatalog("test", uri=f"sqlite:///{folder}/catalog.db")
    catalog.create_namespace("n")
    return catalog.create_table("n.t", schema, location=str(folder / "in"))


def without_old_schemas(table):
    path = table.metadata_location
    with open(path) as file:
        metadata = json.load(file)
    metadata["schemas"] = metadata["schemas"][-1:]
    for snapshot in metadata["snapshots"]:
        snapshot["schema-id"] = metadata["current-schema-id"]
    with open(path, "w") as file:
        json.dump(metadata, file)
    return StaticTable.from_metadata(path)


@pytest.mark.parametrize("has_ids", [True, False])
def test_icebergs_columns_are_found_by_id_or_by_its_name_mapping(tmp_path, has_ids):
    table = iceberg(tmp_path, NESTED.schema)
    if has_ids:
        table.append(NESTED)
    else:
        pq.write_table(NESTED, tmp_path / "added.parquet")
        table.add_files([str(tmp_path / "added.parquet")])
    with table.update_schema() as update:
        update.delete_column("note")
        update.delete_column("one.a")
        update.rename_column("many.element.a", "c")
        update.rename_column("named.value.b", "d")
    with table.update_schema() as update:
        update.rename_column("one", "first")
        update.add_column("extra", StringType())
        update.add_column("note", StringType())
    expected = listed(without_old_schemas(table).scan().to_arrow())
    assert expected[0]["first"] == {"b": "2"} and not (has_ids and expected[0]["note"])
    assert read(tmp_path, path=table.metadata_location) == expected


def test_a_column_that_only_icebergs_partitions_hold_is_filled_in(tmp_path):
    values = {"day": datetime.date(2026, 1, 2), "n": 7, "price": decimal.Decimal("1.50")}
    rows = pa.Table.from_pylist([{"id": 1} | values])
    table = iceberg(tmp_path, rows.schema)
    with table.update_spec() as update:
        for name in values:
            update.add_identity(name)
    table.append(rows)
    assert read(tmp_path, path=table.metadata_location)[0]["price"] == 1.5
    (file,) = (tmp_path / "in").rglob("*.parquet")
    pq.write_table(pq.ParquetFile(file).read(["id"]), file)
    assert listed(table.scan().to_arrow()) == listed(rows)
    found = read(tmp_path, path=table.metadata_location)
    assert found == [{"id": 1, "day": "2026-01-02", "n": 7, "price": "1.50"}]


def test_a_stale_version_hint_is_not_trusted(tmp_path):
    table = iceberg(tmp_path, NESTED.schema)
    table.append(NESTED[:1])
    table.append(NESTED[1:])
    without_catalog(tmp_path / "in")
    (tmp_path / "in/metadata/version-hint.text").write_text("2")
    assert read(tmp_path) == listed(NESTED)


def test_a_folder_that_has_held_two_iceberg_tables_is_refused(tmp_path):
    iceberg(tmp_path, NESTED.schema).append(NESTED)
    (tmp_path / "catalog.db").unlink()
    iceberg(tmp_path, NESTED.schema)
    with pytest.raises(UsageError, match="belongs to a catalog"):
        read(tmp_path)


def delta_rows(root):
    query = QueryBuilder().register("t", DeltaTable(root)).execute("select * from t")
    return listed(pa.table(query.read_all()))


@pytest.mark.parametrize("mode", ["id", "name"])
def test_deltas_columns_are_mapped_at_any_depth(tmp_path, mode):
    write_deltalake(tmp_path / "in", NESTED, configuration={"delta.columnMapping.mode": mode})
    assert read(tmp_path) == listed(NESTED)


def test_deltas_id_mode_goes_by_id_whatever_a_file_calls_its_columns(tmp_path):
    rows = pa.table({"id": [1], "a": ["x"], "b": ["y"]})
    write_deltalake(tmp_path / "in", rows, configuration={"delta.columnMapping.mode": "id"})
    (log,) = tmp_path.glob("in/_delta_log/*.json")
    log.write_text(log.read_text().replace("col-", "new-"))
    assert read(tmp_path) == delta_rows(tmp_path / "in") == listed(rows)


def test_a_column_that_delta_has_gained_is_null_in_older_rows(tmp_path):
    write_deltalake(tmp_path / "in", pa.table({"id": [1], "one": [{"a": "1"}]}))
    wider = pa.table({"id": [2], "one": [PAIR], "new": ["x"]})
    write_deltalake(tmp_path / "in", wider, mode="append", schema_mode="merge")
    assert read(tmp_path) == delta_rows(tmp_path / "in")


def test_rows_are_counted_when_their_file_has_no_column_that_is_used(tmp_path):
    write_deltalake(
        tmp_path / "in", pa.table({"id": [1, 1], "a": [1, 2], "b": [1, 2]}), partition_by="id"
    )
    assert read(tmp_path, keep=[]) == [{"id": 1, "a": None, "b": None}] * 2


def test_delta_minds_no_case_in_a_files_names(tmp_path):
    write_deltalake(tmp_path / "in", pa.table({"id": [1]}))
    (file,) = tmp_path.glob("in/*.parquet")
    pq.write_table(pa.table({"ID": [1]}), file)
    assert read(tmp_path) == [{"id": 1}]


def write_arrow(table, path):
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write(table)


TWINS = pa.StructArray.from_arrays([pa.array(["a"]), pa.array(["b"])], ["text", "text"])


@pytest.mark.parametrize("write", [pq.write_table, write_arrow])
@pytest.mark.parametrize(
    ("columns", "name"),
    [
        (TWINS.flatten(), "text"),
        ([TWINS], "text.text"),
        ([pa.ListArray.from_arrays([0, 1], TWINS)], "text.text"),
    ],
)
def test_two_columns_with_one_name_are_refused_unless_unused(tmp_path, write, columns, name):
    names = ["id", "prompt"] + ["text"] * len(columns)
    write(pa.table([[1], ["p"], *columns], names), str(tmp_path / "in"))
    with pytest.raises(UnreadableFileError, match=f"two columns named `{name}`"):
        read(tmp_path)
    assert read(tmp_path, keep=["id"]) == [{"id": 1, "prompt": "p", "text": None}]
