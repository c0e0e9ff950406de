"""Tables whose live rows cannot be known from their folder."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from batchgen.errors import UsageError
from tests.sources.test_tables import Iceberg, rows, run
from tests.support.jobs import make_job

PATHS = ["lake", "lake/t", "lake/**/*.parquet", "lake/t/day=1", "lake/t/day=1/*.parquet"]


@pytest.mark.parametrize("format_", ["auto", "parquet"])
@pytest.mark.parametrize("path", [*PATHS, "lake/t/day=1/f-0_0-1-1_001.parquet"])
def test_a_hudi_table_is_refused_however_the_path_leads_to_it(tmp_path, path, format_):
    root = tmp_path / "lake/t"
    for table in (root, root / ".hoodie/metadata"):
        (table / ".hoodie").mkdir(parents=True)
        (table / ".hoodie/hoodie.properties").write_text("hoodie.table.name=t\n")
    (root / "day=1").mkdir()
    pq.write_table(rows(1, 3), root / "day=1/f-0_0-1-1_001.parquet")
    pq.write_table(rows(1), root / "day=1/f-0_0-2-2_002.parquet")
    with pytest.raises(UsageError, match=f"Hudi table {root} "):
        run(make_job(tmp_path, input={"path": path, "format": format_}))
    pq.write_table(rows(7), tmp_path / "lake/beside.parquet")
    assert run(make_job(tmp_path, input="lake/*.parquet"))[1] == [7]


def test_a_commit_that_icebergs_catalog_never_took_does_not_run(tmp_path):
    table = Iceberg(str(tmp_path / "lake/t"), {}, tmp_path).table
    table.append(rows(1))
    current = table.metadata_location
    shutil.copy(tmp_path / "catalog.db", tmp_path / "before.db")
    table.append(rows(3))
    shutil.copy(tmp_path / "before.db", tmp_path / "catalog.db")
    for path in ("lake", "lake/t", "lake/**/*.parquet", "lake/t/data/day=1"):
        with pytest.raises(UsageError, match="belongs to a catalog") as refusal:
            run(make_job(tmp_path, input=path))
        assert current in str(refusal.value)
    assert Path(table.metadata_location).exists()
    assert run(make_job(tmp_path, input=current)) == (["p1"], [1])
