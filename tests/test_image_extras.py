"""The image can run any job."""

import re
import tomllib

from tests.support.jobs import ROOT


def test_the_image_installs_every_extra_that_a_job_can_need():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installed = re.search(r'"\.\[(.+)\]"', (ROOT / "Dockerfile").read_text())[1].split(",")
    # vLLM comes with the base image, and Airflow runs outside it.
    assert set(installed) == project["optional-dependencies"].keys() - {"vllm", "airflow"}
