"""Makes the code of the vLLM release that GPU users get importable, as a CPU build."""

from importlib.metadata import distributions

from tests.support.jobs import ROOT

RELEASE = ROOT / ".tools" / "vllm-gpu"


def version():
    (release,) = distributions(name="vllm", path=[str(RELEASE)])
    return f"{release.version}+cpu"


def python_path(folder):
    """Installs it under `folder`, with a plugin that names its platform."""
    (info := folder / "site" / f"vllm-{version()}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version()}\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nkernelless = plugin:name\n")
    platform = "tests.support.kernelless_platform.Kernelless"
    (info.parent / "plugin.py").write_text(f"def name(): return {platform!r}")
    (info.parent / "vllm").symlink_to(RELEASE / "vllm")
    return f"{info.parent}:{ROOT}"
