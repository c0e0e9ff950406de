"""The commands of the manual's page on chains, on real vLLM."""

import json
import shlex
import shutil

import pytest

from tests.support.in_process import typed
from tests.support.jobs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


def test_the_manuals_examples_run_as_it_gives_them(tmp_path, monkeypatch, shared_vllm):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    page = (ROOT / "docs/chains.md").read_text().replace("\\\n", "").partition("\n## How ")[0]
    commands = [shlex.split(line) for line in page.splitlines() if line.startswith("batchgen ")]
    for words in commands:
        typed(*words[1:], engine=shared_vllm.build)
    assert sum(words[1] == "submit" for words in commands) == 1

    def lines(name):
        return [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]

    best = max(lines("passages.jsonl"), key=lambda row: row["score"])
    assert best["path"].endswith("returns.md") and len(lines("passages.jsonl")) == 2
