"""Runs `plan` as a Ray Data job, with one reader for each group of files."""

import pickle
from collections.abc import Iterator
from typing import Any

import ray

from batchgen.checks.duplicates import IdIndex
from batchgen.checks.plan_report import Counts, PlanReport, count_window
from batchgen.checks.tokens import TokenizerSource
from batchgen.errors import Failure
from batchgen.pipeline.context import Context
from batchgen.pipeline.execution import configure_ray_data
from batchgen.prepare.snapshots import group_files
from batchgen.prepare.windows import read_windows
from batchgen.state.documents import Cursor, InputFile


def plan_input(context: Context, files: list[InputFile], source: TokenizerSource) -> PlanReport:
    configure_ray_data()
    groups, first = [], 0
    for group in group_files(files):
        groups.append({"group": pickle.dumps((first, group))})
        first += len(group)
    windows = ray.data.from_items(groups, override_num_blocks=len(groups)).map_batches(
        _count_group, fn_args=(context, source), batch_size=1, batch_format="pyarrow"
    )
    total, ids = Counts(), IdIndex()
    for row in windows.iter_rows():
        found = pickle.loads(row["window"])
        if isinstance(found, Failure):
            raise found.error()
        total.add(found[0])
        ids.add(found[1])
    return total.report(len(files), source, ids.duplicates([file.url for file in files]))


def _count_group(batch: Any, context: Context, source: TokenizerSource) -> Iterator[dict[str, Any]]:
    context.enter()
    first, files = pickle.loads(batch["group"][0].as_py())
    try:
        for window in read_windows(context.job, files, Cursor()):
            ids = [
                (record.id, first + index, line)
                for index, records in window.records.items()
                for record, line in zip(records, window.lines[index], strict=True)
                if record.id != f"{record.source}:{record.row}"
            ]
            yield {
                "window": [pickle.dumps((count_window(context.job, source, files, window), ids))]
            }
    except Exception as error:
        yield {"window": [pickle.dumps(Failure.of(error))]}
