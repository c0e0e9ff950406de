"""The Dockerfile, the manifests and the crontab, as far as they go with no Docker or cluster."""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import batchgen
from batchgen.cli.main import main
from batchgen.service.models import Models
from tests.support.jobs import (
    ROOT,
    assert_each_once,
    finish,
    job_file,
    prompts,
    wait_for,
    write_jsonl,
)
from tests.support.manifests import (
    DOCKERFILE,
    MANIFESTS,
    RAY_JOBS,
    image_home_files,
    objects_in,
    pods_created_for,
    pods_in,
)

BIN = Path(sys.executable).parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements/gpu.txt").read_text(), re.M))


def volume_at(pod, path):
    (name,) = [m["name"] for m in pod["containers"][0]["volumeMounts"] if m["mountPath"] == path]
    return next(volume for volume in pod["volumes"] if volume["name"] == name)


def test_dockerfile_passes_hadolint():
    finish(subprocess.Popen([BIN / "hadolint", ROOT / "Dockerfile"]))


def test_base_image_is_the_pinned_vllm():
    assert re.findall(r"^FROM (\S+)", DOCKERFILE, re.M) == [f"vllm/vllm-openai:v{PINS['vllm']}"]


def test_image_does_not_run_as_root():
    assert int(re.findall(r"^USER (\d+)", DOCKERFILE, re.M)[-1]) > 0


def test_image_keeps_rays_head_from_calling_the_metadata_addresses():
    assert yaml.safe_load(image_home_files()["ray_bootstrap_config.yaml"])["provider"]


def test_pins_meet_the_projects_requirements():
    extras = ["vllm", *re.search(r'"\.\[(.+)\]"', DOCKERFILE)[1].split(",")]
    lines = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    for needed in map(Requirement, PROJECT["dependencies"] + lines):
        assert PINS[canonicalize_name(needed.name)] in needed.specifier, needed


def test_copied_files_are_in_the_build_context():
    kept = re.findall(r"^!(\S+)", (ROOT / ".dockerignore").read_text(), re.M)
    copied = " ".join(re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.M)).split()
    assert sorted(copied) == sorted(kept)
    assert PROJECT["readme"] in copied
    assert all((ROOT / path).exists() for path in copied)


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_manifest_meets_the_kubernetes_schema(manifest):
    """No package ships KubeRay's schema, so a RayJob is checked as the pods that it holds."""
    objects = objects_in(manifest)
    pods = [{"apiVersion": "v1", "kind": "Pod", "spec": pod} for pod in pods_created_for(objects)]
    for item in [item for kind, item in objects.items() if kind != "RayJob"] + pods:
        kubernetes_validate.validate({"metadata": {"name": "pod"}} | item, "1.35", strict=True)


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_every_pod_asks_for_what_the_restricted_level_demands(manifest):
    for pod in pods_created_for(objects_in(manifest)):
        assert pod["securityContext"]["runAsNonRoot"] is True
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        for container in pod["containers"]:
            assert container["securityContext"]["allowPrivilegeEscalation"] is False
            assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_manifest_runs_its_job_on_pods_that_fit_it(manifest, tmp_path):
    objects = objects_in(manifest)
    pods = pods_in(objects)
    words = pods[0]["containers"][0].get("command") or shlex.split(
        objects["RayJob"]["spec"]["entrypoint"]
    )
    name, *arguments = words[words.index("batchgen") + 1 :]
    given = main.commands[name].make_context(name, arguments).params
    path = Path(given["files"][0] if name == "serve" else given["job"])
    config = objects["ConfigMap"]
    assert volume_at(pods[0], str(path.parent))["configMap"]["name"] == config["metadata"]["name"]
    (tmp_path / path.name).write_text(config["data"][path.name])
    if name == "serve":
        (job,) = Models([str(tmp_path / path.name)], given["state"], {"team"}).jobs.values()
    else:
        job = batchgen.load_job(tmp_path / path.name)

    limits = pods[-1]["containers"][0]["resources"]["limits"]
    assert limits["nvidia.com/gpu"] == job.engine.tensor_parallel_size
    assert "nvidia.com/gpu" in [toleration["key"] for toleration in pods[-1]["tolerations"]]
    for pod in pods:
        assert volume_at(pod, "/dev/shm")["emptyDir"]["medium"] == "Memory"
        assert pod["serviceAccountName"] == objects["ServiceAccount"]["metadata"]["name"]


@pytest.mark.parametrize("manifest", RAY_JOBS)
def test_ray_job_names_the_images_ray(manifest):
    assert objects_in(manifest)["RayJob"]["spec"]["rayClusterSpec"]["rayVersion"] == PINS["ray"]


@pytest.mark.parametrize("manifest", RAY_JOBS)
def test_ray_job_has_kuberay_make_the_token_without_which_no_head_starts(manifest):
    cluster = objects_in(manifest)["RayJob"]["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}


def test_example_dags_job_file_loads():
    job = batchgen.load_job(ROOT / "deploy/airflow/tickets.yaml", {"input.path": "s3://acme/day/"})
    assert job.input.id_column == "ticket_id"


def start_as_cron(job, log):
    """The example's line with its three paths changed, as cron would start it."""
    text = (ROOT / "deploy/cron/crontab").read_text()
    (line,) = re.findall(r"^[*\d]\S*(?: \S+){4} (.+)$", text, re.M)
    assert "%" not in line  # cron would make it a newline
    paths = {"BATCHGEN": str(BIN / "batchgen"), "JOB": str(job), "LOG": str(log)}
    assert re.findall(r"^(\w+)=/", text, re.M) == list(paths)
    home = os.environ["HOME"]
    bare = {"HOME": home, "LOGNAME": "batch", "PATH": "/usr/bin:/bin", "SHELL": "/bin/sh"}
    return subprocess.Popen(
        ["/bin/sh", "-c", line],
        env=bare | paths,
        cwd=home,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.slow
def test_crontab_is_silent_on_an_overlap_and_runs_only_new_files(server, tmp_path):
    first, later, log = prompts(5), prompts(3, "later"), tmp_path / "log"
    job = job_file(tmp_path, first, engine={"type": "openai", "base_url": server.url})
    released = threading.Event()

    async def hold(body, tries):
        while body["messages"][-1]["content"] == "p0" and not released.is_set():
            await asyncio.sleep(0.05)

    server.script = hold
    running = start_as_cron(job, log)
    try:
        wait_for(lambda: server.seen["p0"] or running.poll() is not None)
        assert finish(start_as_cron(job, log)).stdout == ""
        assert running.poll() is None, log.read_text()
    finally:
        released.set()
    assert finish(running).stdout == ""

    write_jsonl(tmp_path / "in" / "b.jsonl", later)
    assert finish(start_as_cron(job, log)).stdout == ""
    assert_each_once(job, first + later)
    assert server.seen.total() == 8


@pytest.mark.slow
def test_crontab_speaks_up_on_a_failure(tmp_path):
    mail = finish(start_as_cron(tmp_path / "none.yaml", tmp_path / "log")).stdout
    assert "exit code 2" in mail
    assert "none.yaml" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("manifest", RAY_JOBS)
def test_a_group_that_scales_from_zero_declares_the_jobs_gpu(manifest):
    objects = objects_in(manifest)
    (group,) = objects["RayJob"]["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    (declared,) = shlex.split(group["rayStartParams"]["resources"])
    wanted = yaml.safe_load(objects["ConfigMap"]["data"]["job.yaml"])["engine"]["accelerator_type"]
    assert (group["minReplicas"], json.loads(declared)) == (0, {f"accelerator_type:{wanted}": 1})


def test_the_expert_parallel_example_reserves_a_node():
    assert batchgen.load_job(ROOT / "jobs/expert-parallel.yaml").engine.parallel_size == 8
