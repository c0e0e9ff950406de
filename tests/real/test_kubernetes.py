"""The manifests on a real API server, and the RayJobs' entrypoint on a real head."""

import pytest
import yaml

from tests.support.jobs import assert_each_once, prompts, wait_for, write_jsonl
from tests.support.kuberay import KubeRay
from tests.support.kubernetes import ApiServer, pod_object
from tests.support.manifests import MANIFESTS, RAY_JOBS, objects_in, pods_created_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        server.start()
        yield server


@pytest.fixture
def namespace(api):
    return api.add_restricted_namespace()


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_a_restricted_namespace_takes_the_manifest_and_its_pods(api, namespace, manifest):
    objects = objects_in(manifest)
    built_in = [item for kind, item in objects.items() if kind != "RayJob"]
    pods = [pod_object(f"pod-{n}", spec) for n, spec in enumerate(pods_created_for(objects))]
    assert api.apply(*built_in, *pods, namespace=namespace) == ""
    assert len(api.get("pods", namespace)["items"]) == len(pods)


def test_the_server_refuses_a_pod_below_the_level_and_a_misspelt_key(api, namespace):
    objects = objects_in("service.yaml")
    (pod,) = pods_created_for(objects)
    assert api.apply(objects["ServiceAccount"], namespace=namespace) == ""

    misspelt = pod_object("misspelt", pod | {"toleration": []})
    assert 'unknown field "spec.toleration"' in api.apply(misspelt, namespace=namespace)

    del pod["containers"][0]["securityContext"]
    assert "violates PodSecurity" in api.apply(pod_object("lax", pod), namespace=namespace)
    assert "would violate PodSecurity" in api.apply(objects["Deployment"], namespace=namespace)
    assert api.get("pods", namespace)["items"] == []


def mount_job(config_map, folder):
    """Writes the ConfigMap's job with local paths, and an engine that needs no real GPU."""
    job = yaml.safe_load(config_map["data"]["job.yaml"])
    job["input"] = str(folder / "in")
    job["output"] = str(folder / "out")
    job["engine"]["type"] = "tests.support.engines:Unreliable"
    job["engine"]["args"] = {"folder": str(folder), "starts": ["work"]}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))


@pytest.mark.parametrize("manifest", RAY_JOBS)
def test_a_ray_jobs_entrypoint_has_its_group_grow_from_zero_and_answers_each_record(
    api, namespace, manifest, tmp_path
):
    objects = objects_in(manifest)
    records = prompts(200)
    write_jsonl(tmp_path / "in/a.jsonl", records)
    mount_job(objects["ConfigMap"], tmp_path)
    entrypoint = objects["RayJob"]["spec"]["entrypoint"].replace("/etc/batchgen", str(tmp_path))
    assert api.apply(objects["ServiceAccount"], namespace=namespace) == ""

    with KubeRay(api, namespace, objects) as kuberay:
        kuberay.start_head()
        assert kuberay.workers_asked_for() == 0
        submitter = kuberay.submit(entrypoint)
        wait_for(
            lambda: kuberay.workers_asked_for() == 4 or submitter.poll() is not None, pause_s=1
        )
        assert submitter.poll() is None
        kuberay.start_worker()  # as when only one spot node is to be had
        assert submitter.wait(600) == 0
    assert_each_once(tmp_path / "out", records)
