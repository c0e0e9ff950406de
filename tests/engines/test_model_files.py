"""What is learnt and fetched of a model before it loads."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from batchgen.engines import models
from batchgen.errors import BatchgenError
from batchgen.planning.tokens import find_tokenizer
from batchgen.preflight.checks import Preflight
from batchgen.storage.base import Entry
from batchgen.storage.opening import storage_for
from batchgen.survey.survey import Survey
from tests.support.jobs import make_job
from tests.support.offline import CHAT_MODEL, COMPLETION_MODEL, EMBEDDING_MODEL


def test_an_embedding_models_limit_is_the_one_that_vllm_takes(tmp_path):
    assert find_tokenizer(make_job(tmp_path, model=EMBEDDING_MODEL)).max_length == 256
    assert find_tokenizer(make_job(tmp_path, model=COMPLETION_MODEL)).max_length == 1024


def test_a_cross_encoder_is_refused_before_it_loads(tmp_path):
    (tmp_path / "ranker").mkdir()
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    (tmp_path / "ranker/config.json").write_text(json.dumps(config))
    job = make_job(tmp_path, model="./ranker", request={"task": "embedding"})
    no_ray = mock.Mock(is_private=True, **{"connect.side_effect": BatchgenError("no Ray")})
    first = next(f for f in Preflight(no_ray, job).run(Survey(job, []), None) if f.level == "error")
    assert first.exit_code == 2 and "is a reranker" in first.message


def test_another_repositorys_tokenizer_and_config_do_not_get_the_models_commit(tmp_path):
    args = {"tokenizer": COMPLETION_MODEL, "hf_config_path": COMPLETION_MODEL}
    found = models.companions(make_job(tmp_path, model=CHAT_MODEL, engine={"args": args}))
    assert (found["tokenizer"], found["tokenizer_revision"]) == (COMPLETION_MODEL, "main")
    assert os.path.isfile(f"{found['hf_config_path']}/config.json")
    own = make_job(tmp_path, model=CHAT_MODEL, engine={"args": {"tokenizer": CHAT_MODEL}})
    assert models.companions(own) == {}


@pytest.mark.parametrize("size", [1000, 100 << 20])
def test_weights_are_told_by_their_content_and_not_by_their_time_or_place(tmp_path, size):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")
    with (model / "model.safetensors").open("wb") as file:
        file.truncate(size)
    job = make_job(tmp_path, model="./model")
    first = models.look_up(job).weights
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "README.md").write_text("Notes")
    assert first and models.weights_digest(str(copy), job) == first
    (copy / "config.json").write_text("[]")
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(size // 2)
        file.write(b"x" * (size // 100))
    assert len({first, models.look_up(job).weights, models.weights_digest(str(copy), job)}) == 3
    assert models.weights_digest(CHAT_MODEL, job) is None


@pytest.mark.parametrize(("args", "count"), [({}, 1), ({"load_format": "hf"}, 3)])
def test_mistrals_weights_are_fetched_once(tmp_path, monkeypatch, args, count):
    names = ["consolidated.safetensors", "model-1-of-2.safetensors", "model-2-of-2.safetensors"]
    bucket = mock.Mock(**{"read.return_value": b"x"})
    bucket.files.return_value = [Entry(f"s3://b/m/{name}", 1, "v", "tag") for name in names]
    monkeypatch.setattr(models, "storage_for", lambda *_: bucket)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = models.local_copy("s3://b/m", make_job(tmp_path, engine={"args": args}))
    assert sorted(os.listdir(folder)) == names[:count]


@pytest.mark.slow
def test_only_what_vllm_reads_is_fetched(tmp_path, minio, bucket, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    wanted = {"config.json", "model.safetensors", "tokenizer.model", "2_Dense/pytorch_model.bin"}
    spare = {"original/consolidated.00.pth", "pytorch_model.bin", "onnx/a.json", "tf_model.h5"}
    for name in wanted | spare:
        storage_for(bucket, minio).put(f"{bucket}/m/{name}", b"{}")
    job = make_job(tmp_path, input={"path": "in", "storage_options": minio})
    folder = Path(models.local_copy(f"{bucket}/m", job))
    assert {str(f.relative_to(folder)) for f in folder.rglob("*") if f.is_file()} == wanted
