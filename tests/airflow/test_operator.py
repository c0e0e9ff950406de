"""The operator and the example DAG, run by real Airflow from an environment of its own."""

import asyncio
import json
import os
import shutil
import subprocess
import tempfile
import urllib.request
from contextlib import suppress

import psutil
import pytest

import batchgen
from tests.support.jobs import (
    ROOT,
    assert_each_once,
    free_port,
    job_file,
    prompts,
    wait_for,
    write_jsonl,
)
from tests.support.server import prompt_of

BIN = ROOT / ".venv-airflow" / "bin"
TOKEN = "a-token-for-tests"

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

    def write_dag(self, **tasks):
        """A DAG called `test`. Each task is given as the source of its arguments."""
        lines = [
            "from datetime import timedelta",
            "from airflow.sdk import DAG",
            "from batchgen.airflow import BatchgenOperator",
            "with DAG('test', default_args={'retries': 1, 'retry_delay': timedelta(0)}):",
            *(f"    BatchgenOperator(task_id={name!r}, {text})" for name, text in tasks.items()),
        ]
        (self.dags / "test.py").write_text("\n".join(lines))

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

    def start_dag(self, dag_id="test", **variables):
        script = ROOT / "tests/support/airflow_run.py"
        return self.start(script, dag_id, self.home / "tasks.json", **variables)

    def wait_until(self, condition):
        wait_for(lambda: self.processes[-1].poll() is not None or condition())
        assert self.processes[-1].poll() is None, self.log

    def finish(self, process):
        assert process.wait(500) == 0, self.log

    def tasks_after(self, process):
        self.finish(process)
        return json.loads((self.home / "tasks.json").read_text())

    @property
    def log(self):
        return (self.home / "log").read_text()


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    airflow = Airflow(tmp_path_factory.mktemp("airflow"))
    airflow.finish(airflow.start("-m", "airflow", "db", "migrate"))
    return airflow.home


@pytest.fixture
def airflow(database, tmp_path):
    airflow = Airflow(tmp_path / "airflow")
    for file in database.glob("airflow.db*"):
        shutil.copy(file, airflow.home)
    yield airflow
    for process in airflow.processes:
        process.kill()
        process.wait()


def ask_ray(address, path):
    request = urllib.request.Request(address + path, headers={"Authorization": f"Bearer {TOKEN}"})
    with urllib.request.urlopen(request, timeout=30) as response:
        return json.load(response)


@pytest.fixture
def ray_address(airflow):
    """A cluster that demands a token, which Airflow has."""
    airflow.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}
    port, folder = free_port(), tempfile.mkdtemp(prefix="ray-")
    options = {
        "node-ip-address": "127.0.0.1",
        "port": free_port(),
        "dashboard-port": port,
        "dashboard-agent-listen-port": free_port(),
        "ray-client-server-port": free_port(),
        "min-worker-port": 0,
        "max-worker-port": 0,
        "num-cpus": 4,
        "object-store-memory": 200 << 20,
        "temp-dir": folder,
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    head = airflow.start(BIN / "ray", "start", "--head", "--block", *words)
    airflow.wait_until(lambda: "Ray runtime started" in airflow.log)
    yield f"http://127.0.0.1:{port}"
    for process in psutil.Process(head.pid).children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


def engine(server):
    return {"type": "openai", "base_url": server.url, "max_concurrency": 1}


def hold(server, is_held):
    """The first try of a prompt that `is_held` gets no answer."""
    server.script = lambda body, tries: (
        asyncio.sleep(600) if tries == 1 and is_held(prompt_of(body)) else None
    )


def test_example_dag_resumes_after_a_failed_try(airflow, server, tmp_path):
    example = (ROOT / "deploy/airflow/tickets.py").read_text()
    (airflow.dags / "tickets.py").write_text(example.replace("minutes=5", "seconds=0"))
    job_file(airflow.dags, engine=engine(server)).rename(airflow.dags / "tickets.yaml")
    records, output = prompts(20), tmp_path / "summaries/2026-03-04"
    write_jsonl(tmp_path / "tickets/2026-03-04/a.jsonl", records)
    write_jsonl(tmp_path / "tickets/2026-03-05/a.jsonl", prompts(3, "tomorrow"))
    hold(server, lambda prompt: server.seen.total() == 11)

    run = airflow.start_dag("tickets", AIRFLOW_VAR_TICKETS_ROOT=str(tmp_path))
    airflow.wait_until(lambda: server.seen.total() == 11)
    assert batchgen.cancel(output)
    tasks = airflow.tasks_after(run)

    assert (tasks["summarise"]["state"], tasks["summarise"]["tries"]) == ("success", 2)
    assert tasks["announce"]["return_value"] == f"20 summaries are in {output}"
    assert_each_once(output, records)
    assert server.seen.total() == 21  # only the request that was cut off went twice


def test_no_retry_when_it_would_end_the_same_way(airflow, server, tmp_path):
    job = str(job_file(tmp_path, [{"id": "a", "prompt": ""}], engine=engine(server)))
    airflow.write_dag(
        bad_key=f"job={job!r}, overrides={{'engine.replicaz': 2}}",
        no_input=f"job={job!r}, overrides={{'input': {str(tmp_path / 'none')!r}}}",
        no_address=f"job={job!r}, deferrable=True",
        bad_records=f"job={job!r}",
    )
    tasks = airflow.tasks_after(airflow.start_dag())

    assert [(task["state"], task["tries"]) for task in tasks.values()] == [("failed", 1)] * 4
    assert tasks["bad_records"]["summary"]["exit_code"] == 3
    assert "Did you mean `replicas`?" in airflow.log
    assert "deferrable=True needs the address" in airflow.log


def test_killing_the_task_stops_the_job(airflow, server, tmp_path):
    job = job_file(tmp_path, prompts(5), engine=engine(server))
    airflow.write_dag(killed=f"job={str(job)!r}, retries=0")
    hold(server, lambda prompt: server.seen.total() == 3)

    run = airflow.start_dag()
    airflow.wait_until(lambda: server.seen.total() == 3)
    run.terminate()

    assert airflow.tasks_after(run)["killed"]["state"] == "failed"
    summary = batchgen.status(job)
    assert (summary.state, summary.exit_code) == ("interrupted", 143)


def test_deferred_tasks_end_as_their_ray_jobs_do(airflow, ray_address, server, tmp_path):
    records = prompts(5)
    job = str(job_file(tmp_path, records, engine=engine(server)))
    reading = {"input": str(tmp_path / "out"), "request": {"prompt": "and {{ text }}"}}
    (tmp_path / "second").mkdir()
    second = str(job_file(tmp_path / "second", engine=engine(server), **reading))
    endless = job_file(tmp_path / "endless", prompts(1, "held"), engine=engine(server))
    missing = {"input": str(tmp_path / "none"), "output": str(tmp_path / "other")}
    deferred = f"address={ray_address!r}, deferrable=True, poll_interval=0.2"
    airflow.write_dag(
        killed=f"job={[job, second]!r}, {deferred}",
        no_input=f"job={job!r}, overrides={missing}, {deferred}",
        late=f"job={str(endless)!r}, retries=0, execution_timeout=timedelta(seconds=9), {deferred}",
    )
    hold(server, lambda prompt: prompt in ("p2", "held0"))

    run = airflow.start_dag()
    airflow.wait_until(lambda: server.seen["p2"])
    # `dag.test()` has no triggerer to clear a task in, so this makes the triggerer's call.
    (live,) = [found for found in ask_ray(ray_address, "/api/jobs/") if not found["end_time"]]
    kill = (
        "import asyncio; from batchgen.airflow.trigger import RayJobTrigger; "
        f"asyncio.run(RayJobTrigger({ray_address!r}, {live['submission_id']!r}, 1).on_kill())"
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
    ends = sorted(found["status"] for found in ask_ray(ray_address, "/api/jobs/"))
    assert ends == ["FAILED", "STOPPED", "STOPPED", "SUCCEEDED"]
