"""What is read of an allocation. The variables and lines are as Slurm 22.05 gave them."""

import os

import pytest

from batchgen.errors import UsageError
from batchgen.launch.slurm import allocation
from tests.support.jobs import cli, job_file, prompts

BATCH = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_CPUS_ON_NODE": "3"}
TWO_NODES = BATCH | {"SLURM_JOB_NUM_NODES": "2"}
DETAILS = """\
JobId=71 ArrayJobId=7 ArrayTaskId=0 JobName=other
     Nodes=n9 CPU_IDs=0 Mem=0 GRES=gpu:8(IDX:0-7)
JobId=7 ArrayJobId=7 ArrayTaskId=1 JobName=b.sh
   NumNodes=4 NumCPUs=5 NumTasks=4 CPUs/Task=1 ReqB:S:C:T=0:0:*:*
   JOB_GRES=gpu:7
     Nodes=n[1-2] CPU_IDs=2-3 Mem=0 GRES=gpu:2(IDX:0-1)
     Nodes=n3 CPU_IDs=0 Mem=0 GRES=gpu:a100:2(IDX:0,3),gpu:3g.40gb:1(IDX:2),nic:4(IDX:0-3)
     Nodes=n4 CPU_IDs=0 Mem=0 GRES=
"""


@pytest.mark.parametrize(
    ("environment", "spans"),
    [
        ({}, False),
        (BATCH | {"SLURM_JOB_NUM_NODES": "1"}, False),
        (TWO_NODES, True),
        (TWO_NODES | {"SLURM_STEP_ID": "0"}, False),
        (TWO_NODES | {"SLURM_STEP_ID": "5"}, True),  # of the job that submitted this one
        (TWO_NODES | {"SLURM_STEP_ID": "4294967290"}, True),  # the shell of `salloc`, on a node
        ({"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}, True),  # and on a login node
    ],
)
def test_which_allocations_need_a_step_on_each_node(monkeypatch, environment, spans):
    monkeypatch.setattr(allocation, "step_exists", lambda name: name == "7.0")
    assert allocation.spans_machines(environment) == spans


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({}, 0),
        ({"CUDA_VISIBLE_DEVICES": "1,3", "SLURM_GPUS_ON_NODE": "2"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, 0),
        ({"SLURM_GPUS_ON_NODE": "4"}, 4),
    ],
)
def test_a_node_offers_only_what_it_was_given(variables, gpus):
    assert allocation.share_of_machine(BATCH | variables) == (3, gpus)
    assert allocation.share_of_machine(variables) is None


def test_each_nodes_gpus_are_read_for_this_job_of_an_array_alone():
    assert allocation.gpus_by_node_list(DETAILS, "7") == [("n[1-2]", 2), ("n3", 3), ("n4", 0)]


def test_an_interactive_shell_of_several_tasks_is_not_refused(monkeypatch):
    monkeypatch.setattr(allocation, "step_exists", lambda name: True)
    step = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8"}
    allocation.refuse_several_tasks(step | {"SLURM_PTY_PORT": "40000"})
    with pytest.raises(UsageError, match="8 times"):
        allocation.refuse_several_tasks(step)


@pytest.mark.slow
def test_a_servers_client_stays_on_this_machine(tmp_path, server):
    job = job_file(tmp_path, prompts(1), engine={"type": "openai", "base_url": server.url})
    assert "1 of 1 ok" in cli("submit", job, env=os.environ | TWO_NODES | {"PATH": ""}).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "options", "code", "said"),
    [
        ({"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "PATH": ""}, [], 2, "with no `srun`"),
        ({}, ["--keep-warm", "9"], 2, "does not work across the nodes"),
        ({"PATH": ""}, [], 1, "unset SLURM_JOB_ID"),
    ],
)
def test_what_cannot_work_is_explained_before_anything_is_written(
    tmp_path, variables, options, code, said
):
    job = job_file(tmp_path, prompts(1), engine={"type": "tests.support.engines:Repeating"})
    environment = os.environ | TWO_NODES | variables
    assert said in cli("submit", job, *options, env=environment, code=code).stderr
    assert not (tmp_path / "out").exists()
