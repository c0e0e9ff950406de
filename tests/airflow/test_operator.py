"""The operator and the example DAG, run by real Airflow from an environment of its own."""

import asyncio
import json
import os
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest

import batchgen
from tests.support.jobs import (
    ROOT,
    assert_each_once,
    job_file,
    prompts,
    wait_for,
    write_jsonl,
)
from tests.support.server import Server, prompt_of

BIN = ROOT / ".venv-airflow" / "bin"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (BIN / "airflow").exists(), reason="Airflow is not installed"),
]


class Airflow:
    def __init__(self, home):
        self.home, self.dags = home, home / "dags"
        self.dags.mkdir(parents=True)
        self.processes = []
        self.environment = os.environ | {
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__METRICS__OTEL_ON": "false",
            "AIRFLOW__METRICS__STATSD_ON": "false",
            "AIRFLOW__TRACES__OTEL_ON": "false",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        self.finish(self.start("-m", "airflow", "db", "migrate"))

    def write_dag(self, dag_id, **tasks):
        """Each task is given as the source of its arguments."""
        lines = [
            "from datetime import timedelta",
            "from airflow.sdk import DAG",
            "from batchgen.airflow import BatchgenOperator",
            "retrying = {'retries': 1, 'retry_delay': timedelta(0)}",
            f"with DAG({dag_id!r}, default_args=retrying):",
            *(f"    BatchgenOperator(task_id={name!r}, {text})" for name, text in tasks.items()),
        ]
        (self.dags / f"{dag_id}.py").write_text("\n".join(lines))

    def start(self, *arguments, **variables):
        with (self.home / "log").open("a") as log:
            process = subprocess.Popen(
                [BIN / "python", "-P", *arguments],
                env=self.environment | variables,
                stdout=log,
                stderr=log,
            )
        self.processes.append(process)
        return process

    def start_dags(self, *dag_ids, **variables):
        script = ROOT / "tests/support/airflow_run.py"
        return self.start(script, self.home / "tasks.json", *dag_ids, **variables)

    def wait_until(self, condition):
        wait_for(lambda: self.processes[-1].poll() is not None or condition())
        assert self.processes[-1].poll() is None, self.log

    def finish(self, process):
        assert process.wait(500) == 0, self.log

    def tasks_after(self, process):
        self.finish(process)
        return json.loads((self.home / "tasks.json").read_text())

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()

    @property
    def log(self):
        return (self.home / "log").read_text()


@pytest.fixture
def airflow(tmp_path):
    with closing(Airflow(tmp_path / "airflow")) as airflow:
        yield airflow


def engine(server):
    return {"type": "openai", "base_url": server.url, "max_concurrency": 1}


def hold(server, is_held):
    """The first try of a prompt that `is_held` gets no answer."""
    server.script = lambda body, tries: (
        asyncio.sleep(600) if tries == 1 and is_held(prompt_of(body)) else None
    )


def write_example(airflow, server, folder):
    example = (ROOT / "deploy/airflow/tickets.py").read_text()
    (airflow.dags / "tickets.py").write_text(example.replace("minutes=5", "seconds=0"))
    job_file(airflow.dags, engine=engine(server)).rename(airflow.dags / "tickets.yaml")
    write_jsonl(folder / "tickets/2026-03-04/a.jsonl", prompts(20))
    write_jsonl(folder / "tickets/2026-03-05/a.jsonl", prompts(3, "tomorrow"))


def write_mistakes(airflow, server, folder):
    job = str(job_file(folder, [{"id": "a", "prompt": ""}], engine=engine(server)))
    airflow.write_dag(
        "mistakes",
        bad_key=f"job={job!r}, overrides={{'engine.replicaz': 2}}",
        no_input=f"job={job!r}, overrides={{'input': {str(folder / 'none')!r}}}",
        no_address=f"job={job!r}, deferrable=True",
        bad_records=f"job={job!r}",
    )


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Airflow is slow to start, so one process runs three DAGs. Two of them are interrupted."""
    folder, server = tmp_path_factory.mktemp("dags"), Server()
    with closing(Airflow(folder / "airflow")) as airflow:
        write_example(airflow, server, folder)
        write_mistakes(airflow, server, folder / "mistakes")
        endless = job_file(folder / "endless", prompts(1, "held"), engine=engine(server))
        airflow.write_dag("endless", killed=f"job={str(endless)!r}, retries=0")
        hold(server, lambda prompt: prompt in ("p10", "held0"))

        dag_ids = "tickets", "mistakes", "endless"
        run = airflow.start_dags(*dag_ids, AIRFLOW_VAR_TICKETS_ROOT=str(folder))
        airflow.wait_until(lambda: server.seen["p10"])
        assert batchgen.cancel(folder / "summaries/2026-03-04")
        airflow.wait_until(lambda: server.seen["held0"])
        run.terminate()
        tasks = airflow.tasks_after(run)
    server.stop()
    return SimpleNamespace(folder=folder, tasks=tasks, log=airflow.log, seen=server.seen)


def test_example_dag_resumes_after_a_failed_try(ran):
    output = ran.folder / "summaries/2026-03-04"
    assert (ran.tasks["summarise"]["state"], ran.tasks["summarise"]["tries"]) == ("success", 2)
    assert ran.tasks["announce"]["return_value"] == f"20 summaries are in {output}"
    assert_each_once(output, prompts(20))
    assert [prompt for prompt, count in ran.seen.items() if count > 1] == ["p10"]


def test_no_retry_when_it_would_end_the_same_way(ran):
    for name in ("bad_key", "no_input", "no_address", "bad_records"):
        assert (ran.tasks[name]["state"], ran.tasks[name]["tries"]) == ("failed", 1)
    assert ran.tasks["bad_records"]["summary"]["exit_code"] == 3
    assert "Did you mean `replicas`?" in ran.log
    assert "deferrable=True needs the address" in ran.log


def test_killing_the_task_stops_the_job(ran):
    assert ran.tasks["killed"]["state"] == "failed"
    summary = batchgen.status(ran.folder / "endless/out")
    assert (summary.state, summary.exit_code) == ("interrupted", 143)


def test_deferred_tasks_end_as_their_ray_jobs_do(airflow, cluster, server, tmp_path):
    def ray_jobs():
        return [found for found in cluster.get("/api/jobs/") if found["submission_id"] not in old]

    old = {None} | {found["submission_id"] for found in cluster.get("/api/jobs/")}
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
        airflow.environment[name] = cluster.environment[name]
    records = prompts(5)
    job = str(job_file(tmp_path, records, engine=engine(server)))
    reading = {"input": str(tmp_path / "out"), "request": {"prompt": "and {{ text }}"}}
    (tmp_path / "second").mkdir()
    second = str(job_file(tmp_path / "second", engine=engine(server), **reading))
    endless = job_file(tmp_path / "endless", prompts(1, "held"), engine=engine(server))
    missing = {"input": str(tmp_path / "none"), "output": str(tmp_path / "other")}
    deferred = f"address={cluster.url!r}, deferrable=True, poll_interval=0.2"
    airflow.write_dag(
        "deferred",
        killed=f"job={[job, second]!r}, {deferred}",
        no_input=f"job={job!r}, overrides={missing}, {deferred}",
        late=f"job={str(endless)!r}, retries=0, execution_timeout=timedelta(seconds=9), {deferred}",
    )
    hold(server, lambda prompt: prompt in ("p2", "held0"))

    run = airflow.start_dags("deferred")
    airflow.wait_until(lambda: server.seen["p2"])
    # `dag.test()` has no triggerer to clear a task in, so this makes the triggerer's call.
    (live,) = [found for found in ray_jobs() if not found["end_time"]]
    kill = (
        "import asyncio; from batchgen.airflow.trigger import RayJobTrigger; "
        f"asyncio.run(RayJobTrigger({cluster.url!r}, {live['submission_id']!r}, 1).on_kill())"
    )
    airflow.finish(airflow.start("-c", kill))
    tasks = airflow.tasks_after(run)

    assert {name: (task["state"], task["tries"]) for name, task in tasks.items()} == {
        "killed": ("success", 2),
        "no_input": ("failed", 1),
        "late": ("failed", 1),
    }, airflow.log
    assert [step["records"]["ok"] for step in tasks["killed"]["return_value"]["steps"]] == [5, 5]
    assert_each_once(job, records)
    assert "ran past execution_timeout" in airflow.log
    ends = sorted(found["status"] for found in ray_jobs())
    assert ends == ["FAILED", "STOPPED", "STOPPED", "SUCCEEDED"]
