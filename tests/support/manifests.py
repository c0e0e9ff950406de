"""Reads the Dockerfile and the Kubernetes manifests."""

import re

import yaml

from tests.support.jobs import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
FOLDER = ROOT / "deploy/kubernetes"
MANIFESTS = sorted(file.name for file in FOLDER.iterdir())
RAY_JOBS = ["rayjob-eks.yaml", "rayjob-gke.yaml"]


def image_environment():
    lines = re.findall(r"^ENV (.+)$", DOCKERFILE.replace("\\\n", " "), re.M)
    return dict(pair.split("=", 1) for line in lines for pair in line.split())


def image_home_files():
    """The text of each file that the Dockerfile writes into the home folder, by name."""
    found = re.findall(r"^RUN echo '(.+)' > \"\$HOME/(.+)\"$", DOCKERFILE, re.M)
    return {name: text for text, name in found}


def objects_in(manifest):
    found = yaml.safe_load_all((FOLDER / manifest).read_text())
    return {item["kind"]: item for item in found}


def pods_in(objects):
    """The pod that runs the command comes first, and the one with the GPUs last."""
    if "CronJob" in objects:
        return [objects["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]]
    if "Deployment" in objects:
        return [objects["Deployment"]["spec"]["template"]["spec"]]
    cluster = objects["RayJob"]["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    return [group["template"]["spec"] for group in groups]


def pods_created_for(objects):
    """As `pods_in`, with the containers and the pod that KubeRay 1.5 to 1.7 add to a RayJob's."""
    if "RayJob" not in objects:
        return pods_in(objects)
    ray_job = objects["RayJob"]["spec"]
    head, *workers = pods_in(objects)
    image = head["containers"][0]["image"]

    options = ray_job["rayClusterSpec"].get("autoscalerOptions", {})
    autoscaler = {"name": "autoscaler", "image": image, **_security_context_of(options)}
    pods = [head | {"containers": [*head["containers"], autoscaler]}]
    for worker in workers:
        copied = _security_context_of(worker["containers"][0])
        pods.append(
            worker | {"initContainers": [{"name": "wait-gcs-ready", "image": image, **copied}]}
        )

    default = {"spec": {"containers": [{"name": "ray-job-submitter", "image": image}]}}
    return [*pods, ray_job.get("submitterPodTemplate", default)["spec"]]


def _security_context_of(owner):
    return {"securityContext": owner.get("securityContext", {})}
