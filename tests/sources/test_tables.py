"""Delta and Iceberg tables, written and changed by their own libraries."""

import json
import shutil
import struct
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestWriterV2
from pyiceberg.manifest import ManifestContent as Content
from pyiceberg.typedef import Record
from pyroaring import BitMap64

from batchgen.errors import UsageError
from batchgen.render import windows
from tests.support.in_process import Echo, submit
from tests.support.jobs import make_job, rows_of
from tests.support.server import WARM_UP, prompt_of


def rows(*numbers):
    days = [n % 2 for n in numbers]
    return pa.table({"id": numbers, "prompt": [f"p{n}" for n in numbers], "day": days})


def run(job, **options):
    """Returns the prompts that were sent, and the ids in the results."""
    sent = []

    class Noting(Echo):
        async def send(self, request):
            sent.append(prompt_of(request.body))
            return await super().send(request)

    submit(job, Noting, **options)
    return sorted(set(sent) - {WARM_UP}), sorted(int(row["id"]) for row in rows_of(job))


class Delta:
    def __init__(self, root, options, folder):
        self.root = self.path = root
        self._options = options and {
            "AWS_ENDPOINT_URL": options["endpoint_url"],
            "AWS_ACCESS_KEY_ID": options["key"],
            "AWS_SECRET_ACCESS_KEY": options["secret"],
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
        }

    def append(self, table):
        write_deltalake(
            self.root, table, mode="append", partition_by="day", storage_options=self._options
        )

    def delete(self, condition):
        DeltaTable(self.root, storage_options=self._options).delete(condition)


class Iceberg:
    def __init__(self, root, options, folder):
        settings = options and {
            "s3.endpoint": options["endpoint_url"],
            "s3.access-key-id": options["key"],
            "s3.secret-access-key": options["secret"],
            "s3.region": "us-east-1",
        }
        catalog = SqlCatalog("test", uri=f"sqlite:///{folder}/catalog.db", **settings)
        catalog.create_namespace("n")
        self.root, self.table = root, catalog.create_table("n.t", rows(1).schema, location=root)
        with self.table.update_spec() as update:
            update.add_identity("day")
        self.append, self.delete = self.table.append, self.table.delete

    @property
    def path(self):
        return self.table.metadata_location


def without_catalog(root):
    """Names a local table's metadata files as a writer with no catalog does."""
    for number, file in enumerate(sorted(root.glob("metadata/*.metadata.json")), 1):
        file.rename(file.with_name(f"v{number}.metadata.json"))


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "my table"), {}
    return request.getfixturevalue("bucket") + "/table", request.getfixturevalue("minio")


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_the_live_rows_run_then_only_new_ones_and_other_changes_are_named(tmp_path, place, kind):
    table = kind(*place, tmp_path)
    table.append(rows(1, 2, 3))
    table.delete("id = 3")

    def job(output="out", **source):
        source = {"path": table.path, "storage_options": place[1]} | source
        return make_job(tmp_path, input=source, output=output)

    assert run(job()) == (["p1", "p2"], [1, 2])
    assert sorted(json.loads(row["input"])["day"] for row in rows_of(job())) == [0, 1]
    table.append(rows(4, 5))
    assert run(job()) == (["p4", "p5"], [1, 2, 4, 5])
    table.delete("id = 1")
    with pytest.raises(UsageError, match="no longer in its table"):
        run(job(allow_removed=True))
    assert run(job(), sync_input=True) == ([], [2, 4, 5])
    partition = {"path": f"{table.root}/day=1"} if kind is Delta else {"where": "day == 1"}
    assert run(job("odd", **partition)) == (["p5"], [5])


def commit(root, *actions):
    log = root / "_delta_log"
    (log / f"{len(list(log.glob('*.json'))):020}.json").write_text(
        "\n".join(map(json.dumps, actions))
    )


def delete_by_vector(root, positions):
    """deltalake reads deletion vectors but writes none, so this follows Delta's protocol."""
    lines = [
        json.loads(line)
        for f in sorted(root.glob("_delta_log/*.json"))
        for line in f.read_text().splitlines()
    ]
    old = [line["add"] for line in lines if "add" in line][-1]
    bitmap = struct.pack("<I", 1681511377) + BitMap64(positions).serialize()
    file = root / f"vector-{len(positions)}.bin"
    file.write_bytes(
        b"\x01" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(positions)}
    removed = {key: old[key] for key in ("path", "deletionVector") if key in old}
    commit(
        root, {"remove": removed | {"dataChange": True}}, {"add": old | {"deletionVector": vector}}
    )


def test_deletion_vectors_hold_from_any_cursor(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    root = tmp_path / "a b"
    write_deltalake(root, rows(*range(9)), configuration={"delta.enableDeletionVectors": "true"})
    (file,) = root.glob("*.parquet")
    pq.write_table(pq.read_table(file), file, row_group_size=3)
    delete_by_vector(root, [0, 3, 4, 5])
    job = make_job(tmp_path, input={"path": str(root), "format": "delta"})
    assert run(job)[1] == [1, 2, 6, 7, 8]
    delete_by_vector(root, [0, 3, 4, 5, 8])
    with pytest.raises(UsageError, match="deleted or replaced some of its rows"):
        run(job)
    assert run(job, sync_input=True)[1] == [1, 2, 6, 7]


def test_a_delta_table_with_mapped_columns_is_read_by_its_own_names(tmp_path):
    mapped = {"delta.columnMapping.mode": "name"}
    write_deltalake(tmp_path / "in", rows(1, 2), partition_by="day", configuration=mapped)
    assert "prompt" not in pq.read_schema(next((tmp_path / "in").rglob("*.parquet"))).names
    assert run(make_job(tmp_path, request={"prompt": "{{ prompt }} {{ day + 1 }}"}))[0] == [
        "p1 2",
        "p2 1",
    ]


def test_what_cannot_be_read_is_refused_by_name(tmp_path):
    write_deltalake(tmp_path / "in", rows(1))
    features = {"readerFeatures": ["timeTravel9"], "writerFeatures": ["timeTravel9"]}
    commit(tmp_path / "in", {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    with pytest.raises(UsageError, match="timeTravel9"):
        run(make_job(tmp_path))
    with pytest.raises(UsageError, match="no iceberg table"):
        run(make_job(tmp_path, input={"path": "in", "format": "iceberg"}))


def add_deletes(table, monkeypatch, content, positions):
    """pyiceberg reads delete files but writes none, so its writer is told that these are such."""
    (task,) = table.scan().plan_files()
    path = f"{table.location()}/data/deletes.parquet"
    pq.write_table(
        pa.table({"file_path": [task.file.file_path] * len(positions), "pos": positions}), path
    )
    file = DataFile.from_args(
        content=content,
        file_path=path,
        file_format=FileFormat.PARQUET,
        partition=Record(1),
        record_count=len(positions),
        file_size_in_bytes=1,
    )
    file.spec_id = table.spec().spec_id
    monkeypatch.setattr(ManifestWriterV2, "content", lambda self: Content.DELETES)
    with table.transaction() as change, change.update_snapshot().fast_append() as adding:
        adding.append_data_file(file)


def test_icebergs_deletes_and_renames_hold_in_a_table_that_was_moved(tmp_path, monkeypatch):
    table = Iceberg(str(tmp_path / "first"), {}, tmp_path).table
    table.append(rows(1, 3, 5))
    earlier = table.metadata_location.replace("first", "in")
    with table.update_schema() as update:
        update.rename_column("prompt", "question")
    add_deletes(table, monkeypatch, DataFileContent.POSITION_DELETES, [1])
    shutil.move(tmp_path / "first", tmp_path / "in")
    latest = table.metadata_location.replace("first", "in")
    job = make_job(tmp_path, input=latest, request={"prompt": "{{ question }}"})
    assert run(job) == (["p1", "p5"], [1, 5])
    assert run(make_job(tmp_path, input=earlier, output="earlier"))[1] == [1, 3, 5]


def test_icebergs_equality_deletes_are_refused_by_name(tmp_path, monkeypatch):
    table = Iceberg(str(tmp_path / "in"), {}, tmp_path).table
    table.append(rows(1, 3))
    add_deletes(table, monkeypatch, DataFileContent.EQUALITY_DELETES, [1])
    with pytest.raises(UsageError, match="equality deletes"):
        run(make_job(tmp_path, input=table.metadata_location))
