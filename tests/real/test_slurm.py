"""`batchgen submit` in allocations of real Slurm."""

import time

import pytest

import batchgen
from batchgen.state import lease
from batchgen.state.output import Output
from tests.real.slurm import Slurm
from tests.support.jobs import ROOT, job_file, prompts, rows_of, wait_for

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "deploy/slurm/batchgen.sbatch"
RECORDS = prompts(3000)


@pytest.fixture
def slurm():
    cluster = Slurm()
    yield cluster
    cluster.close()


def slow_job(folder):
    """It has a replica on each GPU, and takes minutes unless it is told to `hurry`."""
    engine = {"type": "tests.support.engines:Placed", "resources": {"GPU": 1}, "max_concurrency": 2}
    return job_file(folder, RECORDS, engine=engine | {"args": {"folder": str(folder)}})


def wait_for_replicas(job, count):
    def answering():
        time.sleep(0.5)
        if not (job.parent / "out/summary.json").exists():
            return 0
        return sum(1 for replica in batchgen.status(job).replicas if replica.records)

    wait_for(lambda: answering() == count)


def hurry(job):
    (job.parent / "hurry").touch()


def places_of(job):
    """Checks that each record has one row. Returns the node, GPU and requeue count of each."""
    rows = rows_of(job)
    assert [(row["id"], row["status"]) for row in rows] == [(r["id"], "ok") for r in RECORDS]
    return {tuple(row["text"].split()) for row in rows}


def assert_stopped_cleanly(job):
    summary = batchgen.status(job)
    assert (summary.state, summary.exit_code) == ("interrupted", 143), summary.error
    assert lease.latest_holder(Output.open(batchgen.load_job(job).output)).released


def wait_until_only_the_script_is_left(slurm):
    def others():
        commands = slurm.processes_of_jobs()
        return [one for one in commands if ".batch]" not in one and "slurm_script" not in one]

    wait_for(lambda: not others(), 40)


def test_the_script_uses_two_nodes_and_resumes_after_a_warning_and_a_preemption(slurm, tmp_path):
    job = slow_job(tmp_path)
    job_id = slurm.sbatch("--gpus-per-node=2", SCRIPT, job)
    wait_for_replicas(job, 4)
    slurm.run("scancel", "--batch", "--signal=USR1", job_id)  # as two minutes before the limit
    wait_for(lambda: slurm.field_of(job_id, "Restarts") == "1")
    assert_stopped_cleanly(job)
    slurm.start_requeued(job_id)

    wait_for_replicas(job, 4)
    urgent = slurm.sbatch("--partition=high", "--nodes=3", "--exclusive", "--wrap=true")
    assert slurm.wait_until_ended(urgent) == "COMPLETED"
    assert_stopped_cleanly(job)
    hurry(job)
    slurm.start_requeued(job_id)

    assert slurm.wait_until_ended(job_id) == "COMPLETED", slurm.printed_by(job_id)
    places = places_of(job)
    assert {requeues for _, _, requeues in places} == {"0", "1", "2"}
    first_gpus = {(node, gpu) for node, gpu, requeues in places if requeues == "0"}
    assert len(first_gpus) == 4
    wait_for(lambda: not slurm.processes_of_jobs(), 20)


def test_two_jobs_share_nodes_and_each_keeps_to_its_own_gpus(slurm, tmp_path):
    jobs = [slow_job(tmp_path / "across"), slow_job(tmp_path / "within")]
    across = ["--nodelist=n1,n2", "--nodes=2", "--gpus-per-node=1"]
    # These come along when a job is submitted from inside another's step.
    across.append("--export=ALL,SLURM_STEP_ID=0,SLURM_STEP_NUM_TASKS=4")
    job_ids = [slurm.sbatch(*across, f"--wrap=batchgen submit {jobs[0]}")]
    wait_for_replicas(jobs[0], 2)
    job_ids.append(slurm.sbatch("--nodelist=n1", "--gpus=1", f"--wrap=batchgen submit {jobs[1]}"))
    wait_for_replicas(jobs[1], 1)
    for job, job_id in zip(jobs, job_ids, strict=True):
        hurry(job)
        assert slurm.wait_until_ended(job_id) == "COMPLETED", slurm.printed_by(job_id)
    assert places_of(jobs[0]) == {("n1", "0", "0"), ("n2", "0", "0")}
    assert places_of(jobs[1]) == {("n1", "1", "0")}
    wait_for(lambda: not slurm.processes_of_jobs(), 20)


def test_a_lost_node_costs_only_its_share_and_no_process_outlives_the_command(slurm, tmp_path):
    job = slow_job(tmp_path)
    uneven = ["--nodes=2", "--gpus=3", "--no-kill"]
    then_wait = f"batchgen submit {job} && touch {tmp_path}/done && sleep 600"
    slurm.sbatch(*uneven, f"--wrap={then_wait}")
    wait_for_replicas(job, 3)
    slurm.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    wait_for_replicas(job, 2)
    hurry(job)
    wait_for((tmp_path / "done").exists)
    assert {place[:2] for place in places_of(job)} >= {("n1", "0"), ("n1", "1")}
    wait_until_only_the_script_is_left(slurm)


@pytest.mark.parametrize("signalling", [["--signal=USR1"], []], ids=["warning to steps", "cancel"])
def test_a_signal_that_is_not_for_the_script_alone_stops_it_cleanly(slurm, tmp_path, signalling):
    job = slow_job(tmp_path)
    job_id = slurm.sbatch("--nodes=2", "--gpus-per-node=1", f"--wrap=exec batchgen submit {job}")
    wait_for_replicas(job, 2)
    slurm.run("scancel", *signalling, job_id)
    slurm.wait_until_ended(job_id)
    assert_stopped_cleanly(job)
    wait_for(lambda: not slurm.processes_of_jobs(), 20)


def test_a_run_resumes_after_its_shell_was_cancelled(slurm, tmp_path):
    """SIGTERM ends a shell with no trap, and Slurm then kills what it started, without a wait."""
    job = slow_job(tmp_path)
    options = ["--nodelist=n1,n2", "--nodes=2", "--gpus-per-node=1"]
    options.append(f"--wrap=batchgen submit {job}")
    job_id = slurm.sbatch(*options)
    wait_for_replicas(job, 2)
    slurm.run("scancel", job_id)
    wait_for(lambda: not slurm.processes_of_jobs(), 40)
    hurry(job)
    job_id = slurm.sbatch(*options)
    assert slurm.wait_until_ended(job_id) == "COMPLETED", slurm.printed_by(job_id)
    assert {node for node, _, _ in places_of(job)} == {"n1", "n2"}


def test_a_killed_driver_leaves_no_process_on_any_node(slurm, tmp_path):
    job = slow_job(tmp_path)
    script = f"batchgen submit {job} & echo $! > {tmp_path}/pid; sleep 600"
    slurm.sbatch("--nodes=2", "--gpus-per-node=1", f"--wrap={script}")
    wait_for_replicas(job, 2)
    slurm.run("bash", "-c", f"kill -KILL $(cat {tmp_path}/pid)")
    wait_until_only_the_script_is_left(slurm)


def test_under_salloc_it_runs_on_the_node_and_under_srun_it_says_how(slurm, tmp_path):
    job = slow_job(tmp_path)
    refused = slurm.run("srun", "--nodes=2", "batchgen", "submit", job, check=False)
    assert refused.returncode == 2 and "with no `srun`" in refused.stderr
    assert not (tmp_path / "out").exists()
    hurry(job)
    slurm.run("salloc", "--nodelist=n3", "--gpus=1", "batchgen", "submit", job)
    assert places_of(job) == {("n3", "0", "0")}
