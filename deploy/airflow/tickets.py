"""Summarises each day's support tickets into a folder of that day's own.

Airflow Variables: `tickets_root`, such as s3://acme, and `ray_address`, such as http://head:8265.
With no `ray_address`, the job runs on the Airflow worker.
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.sdk import DAG, CronDataIntervalTimetable, task

from batchgen.airflow import BatchgenOperator

with DAG(
    "tickets",
    # A run starts when its day is over, and `ds` is that day.
    schedule=CronDataIntervalTimetable("@daily", timezone="UTC"),
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    catchup=False,
):
    summarise = BatchgenOperator(
        task_id="summarise",
        job=Path(__file__).with_name("tickets.yaml"),
        overrides={
            "input.path": "{{ var.value.tickets_root }}/tickets/{{ ds }}/",
            "output.path": "{{ var.value.tickets_root }}/summaries/{{ ds }}/",
        },
        address="{{ var.value.get('ray_address', '') }}",
        retries=3,
        retry_delay=timedelta(minutes=5),
    )

    @task
    def announce(summary: dict) -> str:
        return f"{summary['records']['ok']} summaries are in {summary['output']}"

    announce(summarise.output)
