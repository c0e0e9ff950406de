"""Run by Airflow's Python: runs DAGs with `dag.test()`, and writes each task's end as JSON."""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path

from airflow.dag_processing.dagbag import DagBag
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import select

report, *dag_ids = sys.argv[1:]
bag = DagBag()
assert not bag.import_errors, bag.import_errors
tasks = {}
for dag_id in dag_ids:
    run = bag.dags[dag_id].test(logical_date=datetime(2026, 3, 4, tzinfo=UTC))
    with create_session() as session:
        for task in run.get_task_instances(session=session):
            tasks[task.task_id] = {"state": task.state, "tries": task.try_number}
        for xcom in session.scalars(select(XComModel).where(XComModel.dag_id == dag_id)):
            tasks[xcom.task_id][xcom.key] = XComModel.deserialize_value(xcom)
Path(report).write_text(json.dumps(tasks))
