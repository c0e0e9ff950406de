"""Whole jobs on the code of the vLLM release that GPU users get, over the simulated accelerator."""

import json
import os
from importlib.metadata import distributions

import pytest

from tests.support import both_paths, simulated
from tests.support.jobs import ROOT, cli, job_file, rows_of
from tests.support.offline import EMBEDDING_MODEL

RELEASE = ROOT / ".tools" / "vllm-gpu"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.vllm,
    pytest.mark.skipif(not RELEASE.exists(), reason="The GPU release is not unpacked"),
]


@pytest.fixture
def version():
    (release,) = distributions(name="vllm", path=[str(RELEASE)])
    return f"{release.version}+cpu"


@pytest.fixture
def environment(tmp_path, version):
    """Installs the release's code as a CPU build, with a plugin that names its platform."""
    (info := tmp_path / "site" / f"vllm-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nkernelless = plugin:name\n")
    platform = "tests.support.kernelless_platform.Kernelless"
    (info.parent / "plugin.py").write_text(f"def name(): return {platform!r}")
    (info.parent / "vllm").symlink_to(RELEASE / "vllm")
    return os.environ | {"PYTHONPATH": f"{info.parent}:{ROOT}"}


@pytest.mark.parametrize("task", ["chat", "embedding"])
def test_a_job_gives_the_same_rows_on_both_paths(tmp_path, environment, version, task):
    if task == "chat":
        kind = "byte-level BPE"
        model, size = simulated.model_section(tmp_path, kind), "1B"
        specials = simulated.TOKENIZERS[kind][1]
        records, left = both_paths.records(task, specials), 2 * both_paths.LEFT_TO_SERVING
        records += [
            {"url": "/v1/completions", "body": {"prompt": record["prompt"]} | record["params"]}
            for record in both_paths.records("completion", specials)
            if "params" in record
        ] + [{"url": "/v1/completions", "body": {"prompt": "word " * 3000}}]
    else:
        model, size, left = EMBEDDING_MODEL, "110M", 1
        records = [{"prompt": text[-250:]} for text in both_paths.texts(["[SEP]"])]
        records += [{"prompt": "word " * 300}]
    rows = []
    for direct, served in ((True, left), (False, len(records))):
        job = job_file(
            folder := tmp_path / str(direct),
            records,
            model=model,
            request={"task": task},
            engine=simulated.engine_section(tmp_path, size),
            optimize={"direct": direct},
            output={"path": "out", "max_failed_fraction": 0.1},
        )
        summary = json.loads(cli("submit", job, "--json", env=environment).stdout)
        assert summary["versions"]["vllm"] == version
        assert summary["paths"] == {"direct": len(records) - served, "serving": served}
        rows.append([*map(both_paths.comparable, rows_of(folder / "out"))])
    for record, ours, theirs in zip(records, *rows, strict=True):
        assert ours == theirs, record
