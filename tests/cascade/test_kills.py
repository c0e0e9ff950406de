"""Resumes a cascade from each prefix of a run's writes."""

import io
import json
import re

import pyarrow.parquet as pq
import pytest

from batchgen.cascade import promise
from batchgen.order import ordering
from batchgen.render import windows
from batchgen.state import lease
from batchgen.state.output import Output
from tests.cascade.support import PROMPT, Models, cascade_job, tickets
from tests.support.faults import Memory, Recording
from tests.support.in_process import submit


def objects_in(store, folder):
    return {url: data for url, (data, _) in store.objects.items() if folder in url}


def rows_in(store, folder):
    files = map(io.BytesIO, objects_in(store, folder).values())
    return [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]


def labels_in(store):
    return sorted((row["id"], row["text"], row["model"]) for row in rows_in(store, "/results/"))


def distinct(states):
    """Leaves out the writes that no stage looks at, such as the lease's and the summary's."""
    by_files = {}
    for objects in states:
        files = frozenset(url for url in objects if re.search("/(cascade|journal|results)/", url))
        by_files[files] = Memory(objects)
    return list(by_files.values())


@pytest.mark.parametrize("task", ["embedding", "chat"])
def test_every_kill_resumes_with_the_same_audit_and_the_same_cut(tmp_path, monkeypatch, task):
    monkeypatch.setattr(promise, "TRAINING_RECORDS", 40)
    monkeypatch.setattr(ordering, "MIN_TASK_REQUESTS", 130)
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 130)
    monkeypatch.setattr(lease, "SILENCE_S", 0)
    records = tickets(260)
    job = cascade_job(tmp_path, records, task, cascade={"agreement": 0.85})
    whole = Recording()
    assert submit(job, first := Models(), Output(job.output.path, whole)).cascade.cheap > 100
    assert len(objects_in(whole, "/results/")) > 1

    stores = [store for store in distinct(whole.states) if objects_in(store, "/audits/")]
    assert len(stores) > 15
    for store in stores:
        saved_sample = len(rows_in(store, "/sample/parts/"))
        published = [json.loads(row["input"])["body"] for row in rows_in(store, "/results/")]
        has_cheap_answers = bool(objects_in(store, "/sample/") or objects_in(store, "/cuts/"))
        summary = submit(job, models := Models(), Output(job.output.path, store))
        assert (summary.state, summary.records.ok) == ("succeeded", len(records))
        assert labels_in(store) == labels_in(whole)
        for folder in ("/audits/", "/cuts/", "/labellings/"):
            assert objects_in(store, folder) == objects_in(whole, folder)
        assert not objects_in(store, "/cascade/work/") and not objects_in(store, "/journal/")
        assert models.sent["large"].total() <= first.sent["large"].total() - saved_sample
        assert not any(PROMPT + body in models.sent["large"] for body in published)
        assert not (has_cheap_answers and models.sent["small"])
