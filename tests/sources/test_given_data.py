"""`submit(data=...)`, with each library's own tables."""

import datetime
import json
import subprocess
import sys

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.errors import LimitError, UsageError
from batchgen.run.clean import clean_job
from batchgen.run.given_data import with_data
from batchgen.state.output import Output
from tests.support.in_process import submit
from tests.support.jobs import ROOT, assert_each_once, prompts, rows_of

RECORDS = prompts(300)
TABLES = {
    "pandas": lambda records: pd.DataFrame(records, index=range(900, 900 - len(records), -1)),
    "pandas with an index": lambda records: pd.DataFrame(records).set_index("id"),
    "Polars": pl.DataFrame,
    "lazy Polars": pl.LazyFrame,
    "Arrow": pa.Table.from_pylist,
    "datasets": lambda records: datasets.Dataset.from_list(records[::-1]).select(
        range(len(records) - 1, -1, -1)
    ),
}
ON_RAY = """
import sys, ray, batchgen
from tests.support.jobs import prompts
ray.init(address=sys.argv[2])
data = ray.data.from_items(prompts(300), override_num_blocks=7).map(lambda row: row)
assert batchgen.submit(sys.argv[1], data=data).records.ok == 300
"""


def job_in(folder, **sections):
    return batchgen.Job(model="m", output=folder / "out", **sections)


@pytest.mark.parametrize("library", TABLES)
def test_rows_join_back_and_only_the_same_data_resumes(tmp_path, library):
    table = TABLES[library]
    with pytest.raises(LimitError):
        submit(with_data(job_in(tmp_path, limits={"max_tokens": 500}), table(RECORDS)))
    for other in (RECORDS[1:], RECORDS[::-1]):
        with pytest.raises(UsageError, match="on other data"):
            with_data(job_in(tmp_path), table(other))
    submit(job := with_data(job_in(tmp_path), table(RECORDS)))
    assert [(row["row"], row["id"]) for row in rows_of(job)] == [(n, f"p{n}") for n in range(300)]
    assert json.loads(rows_of(job)[0]["input"]) == RECORDS[0]


def test_data_that_was_refused_can_be_corrected(tmp_path):
    job = job_in(tmp_path, request={"prompt": "{{ prompt }}"})
    for data, says in (
        ([1], "not a list"),
        (pa.table({"a": []}), "no rows"),
        (pd.DataFrame({"a": [1, "x"]}), "as a table"),
    ):
        with pytest.raises(UsageError, match=says):
            with_data(job, data)
    with pytest.raises(UsageError, match="uses the field `prompt`"):
        submit(with_data(job, pa.table({"a": ["x"]})))
    submit(with_data(job, pa.Table.from_pylist(RECORDS)))
    assert_each_once(job, RECORDS)
    with pytest.raises(UsageError, match="no input"):
        batchgen.submit(job)


def test_clean_removes_the_table_and_the_job_is_the_same_without_it(tmp_path):
    records = [record | {"day": datetime.date(2026, 1, 2)} for record in prompts(3)]
    submit(job := with_data(job_in(tmp_path), pa.Table.from_pylist(records)))
    clean_job(Output.open(job.output))
    for again in (job, with_data(job_in(tmp_path), pl.DataFrame(records))):
        for sync in (False, True):
            submit(again, lambda config: pytest.fail("an engine was started"), sync_input=sync)
            assert_each_once(job, records)
    assert not list(tmp_path.glob("out/_state/**/*.parquet"))
    with pytest.raises(UsageError, match="on other data"):
        with_data(job_in(tmp_path), pl.DataFrame(records[1:]))
    with pytest.raises(UsageError, match="no input"):
        batchgen.submit(job_in(tmp_path))
    batchgen.export(job, tmp_path / "e.parquet")
    assert pq.read_table(tmp_path / "e.parquet")["day"].to_pylist()[0] == records[0]["day"]


@pytest.mark.slow
def test_a_ray_dataset_runs_from_a_job_file_with_no_input(tmp_path, server, minio, bucket, cluster):
    engine = {"type": "openai", "base_url": server.url}
    output = {"path": f"{bucket}/out", "storage_options": minio}
    (job := tmp_path / "job.yaml").write_text(
        json.dumps({"model": "m", "engine": engine, "output": output})
    )
    command = [sys.executable, "-c", ON_RAY, job, cluster.address]
    subprocess.run(command, cwd=ROOT, env=cluster.environment, check=True)
    assert [row["id"] for row in rows_of(job)] == [record["id"] for record in RECORDS]
    assert batchgen.submit(job, data=pd.DataFrame(RECORDS)).exit_code == 0
    assert server.seen.total() == 300
