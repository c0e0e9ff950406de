"""The manual and the schemas say what the code does."""

import ast
import json
import re
import shlex
import subprocess
import sys

import click
import jsonschema
import pytest
import yaml

import batchgen
from batchgen.cli.main import main
from tests.support.generated import generated_files
from tests.support.in_process import submit
from tests.support.jobs import ROOT, job_file, make_job, prompts

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    return [
        text
        for page in pages
        for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]


def schema(name):
    return json.loads((ROOT / "schemas" / name).read_text())


def test_generated_files_are_current():
    for name, text in generated_files().items():
        assert (ROOT / name).read_text() == text, "run `make schemas`"


def test_a_summary_meets_its_schema(tmp_path):
    submit(make_job(tmp_path, [*prompts(2), {"prompt": ""}]))
    jsonschema.validate(
        json.loads((tmp_path / "out/summary.json").read_text()), schema("summary.json")
    )


def test_example_jobs_meet_the_schema_and_a_misspelt_key_does_not():
    paths = [path for path in ROOT.glob("jobs/**/*.yaml") if path.parent.name != "serve"]
    assert len(paths) > 10
    jsonschema.Draft202012Validator.check_schema(schema("job.json"))
    validator = jsonschema.Draft202012Validator(schema("job.json"))
    for path in paths:
        validator.validate(yaml.safe_load(path.read_text()))
    with pytest.raises(jsonschema.ValidationError):
        validator.validate({"input": "a", "model": "b", "output": {"paht": "c"}})


def test_the_job_files_in_the_docs_load(tmp_path, monkeypatch):
    texts = [text for text in blocks("yaml") if "apiVersion" not in text]
    assert len(texts) > 3
    for text in texts:
        for name in re.findall(r"\$\{(\w+)\}", text):
            monkeypatch.setenv(name, "x")
        for sections in yaml.safe_load_all(text):
            for name in re.findall(r"json_schema: (\S+\.json)", text):
                (tmp_path / name).parent.mkdir(exist_ok=True)
                (tmp_path / name).write_text("{}")
            batchgen.load_job(job_file(tmp_path, **sections))


def test_the_commands_in_the_docs_parse():
    joined = "\n".join(blocks("sh")).replace("\\\n", "")
    lines = [line for line in joined.splitlines() if line.startswith("batchgen ")]
    assert len(lines) > 5
    for line in lines:
        _, name, *arguments = shlex.split(line, comments=True)
        main.commands[name].make_context(name, arguments, click.Context(main))


def test_links_lead_somewhere():
    links = [
        (page, path, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 20
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name}: {path}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor


def test_the_files_that_the_docs_name_exist():
    named = re.findall(r"`([\w/]+/\w+\.py)`", "".join(page.read_text() for page in PAGES))
    assert len(named) > 15
    assert [n for n in named if not ((ROOT / n).exists() or (ROOT / "batchgen" / n).exists())] == []


def test_troubleshooting_quotes_real_messages():
    """Only strings in the code count, and not its comments or docstrings."""
    nodes = [
        n for path in ROOT.glob("batchgen/**/*.py") for n in ast.walk(ast.parse(path.read_text()))
    ]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
    lines = (ROOT / "docs/troubleshooting.md").read_text().splitlines()
    _header, _rule, *rows = (line for line in lines if line.startswith("|"))
    assert len(rows) > 10
    for row in rows:
        message = row.split("|")[1].strip(" `")
        assert message and any(message in text for text in texts), message


@pytest.mark.slow
def test_the_python_in_the_docs_runs(tmp_path, server, cluster):
    job_file(tmp_path, prompts(3), engine={"type": "openai", "base_url": server.url})
    examples = blocks("python", [ROOT / "docs/python.md", ROOT / "docs/results.md"])
    assert all(any(word in text for text in examples) for word in ("pandas", "duckdb", "ray.data"))
    each_on_its_own = "import sys\nfor text in sys.argv[1:]: exec(text, {})"
    environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
    command = [sys.executable, "-c", each_on_its_own, *examples]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
