"""A job notices a change to any of a model's files that decides answers."""

import json
from types import SimpleNamespace

import pytest

from batchgen.errors import UsageError
from batchgen.pool.pool_spec import engine_key
from tests.run.test_identity import run_with
from tests.support.jobs import make_job

FILES = [
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer.json",
    "tokenizer_config.json",
    "merges.txt",
    "spiece.model",
    "generation_config.json",
    "preprocessor_config.json",
    "modules.json",
]


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_text("weights")
    return folder


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def assert_noticed(folder, path, engine, **sections):
    write(path, "before")
    run_with(folder, engine, **sections)
    key = engine_key(make_job(folder, engine=engine, **sections))
    write(path, "after")
    assert engine_key(make_job(folder, engine=engine, **sections)) != key
    with pytest.raises(UsageError, match="--same-model"):
        run_with(folder, engine, **sections)


@pytest.mark.parametrize("name", FILES)
def test_a_models_settings_count_as_its_weights_do(tmp_path, model, name):
    assert_noticed(tmp_path, model / name, {}, model="./model")


def test_so_does_a_tokenizer_in_a_folder_of_its_own(tmp_path):
    engine = {"args": {"tokenizer": str(tmp_path / "other")}}
    assert_noticed(tmp_path, tmp_path / "other/tokenizer.json", engine)


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja"])
def test_so_does_the_folder_that_a_launched_server_loads(tmp_path, model, name):
    engine = {"type": "openai", "command": ["echo", f"--model={model}", "{port}"]}
    assert_noticed(tmp_path, model / name, engine)


def test_notes_and_later_checkpoints_do_not_count(tmp_path, model):
    run_with(tmp_path, {}, model="./model")
    for name in ("README.md", "trainer_state.json", "train.py", "checkpoint-9/tokenizer.json"):
        write(model / name, "new")
    assert run_with(tmp_path, {}, model="./model").records.ok == 2


def test_a_job_that_recorded_only_its_weights_resumes_and_is_guarded_from_then_on(tmp_path, model):
    write(model / "chat_template.jinja", "before")
    run_with(tmp_path, {}, model="./model")
    (path,) = (tmp_path / "out/_state/runs").iterdir()
    record = json.loads(path.read_text())
    # As commit 5864397 wrote them for this folder.
    record["engine"] = {"engine.type": "vllm", "the model's files": "28856e83ae2877a6"}
    record["digests"] = {"engine.type": "ec8207a3dde607f7", "the model's files": "74907bb970cde468"}
    path.write_text(json.dumps(record))
    assert run_with(tmp_path, {}, model="./model").records.ok == 2
    write(model / "chat_template.jinja", "after")
    with pytest.raises(UsageError, match="chat template"):
        run_with(tmp_path, {}, model="./model")


def test_an_adapter_on_the_hub_is_told_by_its_files(tmp_path, monkeypatch):
    blobs = {"adapter_model.safetensors": "1", "README.md": "1"}

    def model_info(name, **options):
        files = [SimpleNamespace(rfilename=file, blob_id=blob) for file, blob in blobs.items()]
        return SimpleNamespace(siblings=files)

    monkeypatch.setattr("huggingface_hub.model_info", model_info)
    model = {"name": "a/base", "adapters": {"support": "a/support"}}
    run_with(tmp_path, {}, model=model)
    blobs["README.md"] = "2"
    run_with(tmp_path, {}, model=model)
    blobs["adapter_model.safetensors"] = "2"
    with pytest.raises(UsageError, match="the adapter support"):
        run_with(tmp_path, {}, model=model)
