"""The adapter against the source of the GPU release, which cannot be imported without CUDA."""

import ast
from importlib.metadata import distributions
from pathlib import Path

import pytest

from batchgen.engines import EngineConfig
from batchgen.engines.vllm.settings import engine_arguments
from batchgen.requests.kinds import KINDS
from batchgen.requests.vllm_parameters import VLLM_PARAMETERS
from tests.support.jobs import ROOT, make_job

RELEASE = ROOT / ".tools" / "vllm-gpu"
ADAPTER = ast.parse("".join(map(Path.read_text, (ROOT / "batchgen/engines").rglob("*.py"))))
IMPORTS = {
    alias.name: node.module
    for node in ast.walk(ADAPTER)
    if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm"
    for alias in node.names
}

pytestmark = pytest.mark.skipif(not RELEASE.exists(), reason="The GPU release is not unpacked")


def names_in(body):
    """The statement that binds each name in one scope."""
    found = {}
    for node in body:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                found[node.name] = node
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                found[name] = node
            case ast.ImportFrom():
                found |= {alias.asname or alias.name: node for alias in node.names}
            case ast.If() | ast.Try():
                found |= names_in(node.body + node.orelse)
    return found


def definition(module, name):
    path = RELEASE / module.replace(".", "/")
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    names = names_in(ast.parse(file.read_text()).body)
    assert name in names, f"{module} has no {name}"
    return names[name]


def test_the_unpacked_release_is_the_pinned_one():
    (release,) = distributions(name="vllm", path=[str(RELEASE)])
    assert f"vllm=={release.version}" in (ROOT / "requirements/gpu.txt").read_text().split()


def test_imported_names_exist():
    assert "AsyncLLM" in IMPORTS
    for name, module in IMPORTS.items():
        definition(module, name)


def test_the_engine_takes_the_keywords_that_it_is_given():
    (call,) = [
        node
        for node in ast.walk(ADAPTER)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "AsyncLLM.from_vllm_config"
    ]
    method = names_in(definition(IMPORTS["AsyncLLM"], "AsyncLLM").body)["from_vllm_config"]
    accepted = {argument.arg for argument in method.args.args + method.args.kwonlyargs}
    assert {keyword.arg for keyword in call.keywords} <= accepted


@pytest.mark.parametrize(
    ("module", "owner", "members"),
    [
        ("vllm.v1.engine.async_llm", "AsyncLLM", {"errored", "get_supported_tasks", "shutdown"}),
        ("vllm.v1.metrics.stats", "SchedulerStats", {"kv_cache_usage", "num_running_reqs"}),
        ("vllm.engine.arg_utils", "EngineArgs", {"from_cli_args", "create_engine_config"}),
        ("vllm.usage.usage_lib", "UsageContext", {"LLM_CLASS"}),
    ],
)
def test_members_exist(module, owner, members):
    assert members <= names_in(definition(module, owner).body).keys()


def test_the_handlers_keep_their_names():
    """The adapter reads them with getattr, so a new name would pass for a missing task."""
    files = (RELEASE / "vllm/entrypoints").rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}

    def coroutines(name):
        own = {node.name for node in classes[name].body if isinstance(node, ast.AsyncFunctionDef)}
        bases = {ast.unparse(base).partition("[")[0] for base in classes[name].bases}
        return own.union(*map(coroutines, bases & classes.keys()))

    def classes_built_for(attribute):
        return {
            call.func.id
            for node in nodes
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == f"state.{attribute}"
            for call in ast.walk(node.value)
            if isinstance(call, ast.Call) and ast.unparse(call.func) in classes
        }

    for kind in KINDS.values():
        definition(*kind.vllm.request_type.split(":"))
        (handler,) = classes_built_for(kind.vllm.attribute)
        assert kind.vllm.method in coroutines(handler), handler
        if kind.name in ("chat", "completion"):
            assert f"render_{kind.name}_request" in coroutines(handler)
    assert "create_completion" not in coroutines("OpenAIServingChat")


def test_the_arguments_that_batchgen_sets_exist_and_the_jobs_own_win(tmp_path):
    engine = {"tensor_parallel_size": 2, "args": {"watermark": 0}}
    job = make_job(tmp_path, engine=engine, model={"name": "a/m", "adapters": {"x": "a/x"}})
    arguments = engine_arguments(EngineConfig(job), "a/m", on_cpu=True)
    known = names_in(definition("vllm.engine.arg_utils", "EngineArgs").body)
    assert arguments.keys() - known.keys() == {"enable_prompt_tokens_details"}  # the server's
    assert (arguments["watermark"], arguments["enforce_eager"]) == (0, True)
    assert engine_arguments(EngineConfig(job), "a/m", on_cpu=False)["max_model_len"] == -1


@pytest.mark.parametrize("kind", ["chat", "completion"])
def test_no_parameter_of_the_release_is_called_unknown(kind):
    body = definition(*KINDS[kind].vllm.request_type.split(":")).body
    fields = {node.target.id for node in body if isinstance(node, ast.AnnAssign)}
    assert {"temperature"} <= {name for name in fields if name[0] != "_"} <= VLLM_PARAMETERS
