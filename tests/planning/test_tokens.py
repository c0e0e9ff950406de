"""Which tokenizer counts and cuts a job's texts, and how it is fetched."""

import json
import shutil
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import huggingface_hub as hub
import pytest
from huggingface_hub import errors

from batchgen.engines import hub_retries, models
from batchgen.errors import BatchgenError
from batchgen.planning.tokens import Tokenizer, as_pinned, find_tokenizer
from batchgen.preflight.checks import Preflight
from batchgen.render import chunking
from batchgen.spec.fingerprint import fingerprint
from batchgen.state.documents import FORMAT_VERSION, JobState
from batchgen.state.output import Output
from batchgen.survey.survey import Survey
from tests.support.jobs import make_job
from tests.support.offline import CHAT_MODEL

OLD, NEW = "a" * 40, "b" * 40
CHUNKED = {"path": "in", "chunk": {"field": "text", "tokens": 8}}


def busy():
    reply = httpx.Response(429, request=httpx.Request("GET", "http://127.0.0.1/"))
    return errors.HfHubHTTPError("429 Too Many Requests", response=reply)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Stands for a hub whose main branch is at NEW. It refuses the first `refusals` downloads."""
    source = Path(hub.hf_hub_download(CHAT_MODEL, "config.json")).parent
    state = SimpleNamespace(revisions=set(), refusals=0)

    def download(repo, file, revision=None, token=None):
        state.refusals -= 1
        if state.refusals >= 0:
            raise errors.LocalEntryNotFoundError("Not cached") from busy()
        state.revisions.add(revision := revision or NEW)
        if not (source / file).exists():
            raise errors.EntryNotFoundError(file)
        (tmp_path / revision).mkdir(exist_ok=True)
        return shutil.copy(source / file, tmp_path / revision)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr("tenacity.nap.time", mock.Mock())
    chunking._load.cache_clear()
    return state


@pytest.mark.parametrize("args", [{}, {"tokenizer": "a/m"}])
def test_a_begun_job_counts_and_cuts_at_its_own_commit(tmp_path, downloads, args):
    job = make_job(tmp_path, model="a/m", engine={"args": args}, input=CHUNKED)
    assert find_tokenizer(job).revision == NEW
    output = Output.open(job.output)
    output.create_once(output.job, JobState(FORMAT_VERSION, fingerprint(job), OLD, "2026-01-01"))
    downloads.revisions.clear()
    assert find_tokenizer(job).revision == OLD
    chunking.tokenizer_of(as_pinned(job))
    assert downloads.revisions == {OLD}


@pytest.mark.parametrize(("stored", "pinned"), [(None, NEW), (OLD, OLD)])
def test_a_servers_model_is_pinned_if_its_tokenizer_cuts(tmp_path, downloads, stored, pinned):
    engine = {"type": "openai", "base_url": "http://127.0.0.1:9/v1"}
    no_ray = mock.Mock(is_private=True, **{"connect.side_effect": BatchgenError("no Ray")})
    job = make_job(tmp_path, model="a/m", engine=engine, input=CHUNKED)
    checks = Preflight(no_ray, job)
    list(checks.run(Survey(job, []), stored))
    assert checks.model.revision == pinned


@pytest.mark.parametrize("fetch", [models.look_up, chunking.tokenizer_of])
def test_a_busy_hub_is_asked_again(tmp_path, downloads, monkeypatch, fetch):
    downloads.refusals = 3
    assert fetch(make_job(tmp_path, model="a/m"))
    downloads.refusals = 3
    monkeypatch.setattr(hub_retries, "_PATIENCE_S", 0)
    with pytest.raises(BatchgenError, match="too busy to give a/other"):
        fetch(make_job(tmp_path, model="a/other"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "name", "hi"),
    [
        ("tekken_240718.json", "tekken.json", 37133),
        ("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3", 16127),
    ],
)
def test_mistrals_tokenizers_count_as_vllm_does(tmp_path, source, name, hi):
    (model := tmp_path / "model").mkdir()
    shutil.copy(files("mistral_common") / "data" / source, model / name)
    (model / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    job = make_job(tmp_path, model="./model")
    tokenizer = Tokenizer(job, find_tokenizer(job))
    chat = tokenizer.texts("chat", {"messages": [{"role": "user", "content": "Hi"}]})
    assert tokenizer.encode(chat, "chat") == [[1, 3, hi, 4]]
    assert tokenizer.encode(["Hi"], "completion") == [[1, hi]]
