"""Run with the GPU release of vLLM first on the path: holds its two paths against each other."""

import sys
from pathlib import Path

from tokenizers import Tokenizer

from batchgen.engines import EngineConfig
from batchgen.engines.vllm.launch import begin_import
from batchgen.engines.vllm.settings import installed_version
from tests.support import both_paths, simulated
from tests.support.jobs import make_job
from tests.support.offline import EMBEDDING_MODEL, RERANKER
from tests.support.shared_engine import running


def compare(engine, folder, records, task, left_to_serving, **request):
    direct, served, left = both_paths.answer(engine, folder / task, records, task=task, **request)
    for record, ours, theirs in zip(records, direct, served, strict=True):
        assert ours == theirs, (record, ours, theirs)
    assert left == left_to_serving, left
    assert sum(row["status"] == "ok" for row in direct) > len(records) / 2


def main(folder, version):
    begin_import(EngineConfig(make_job(folder)))  # batchgen's own fork server, not the tests'
    kind = "byte-level BPE"
    model, specials = simulated.model_section(folder, kind), simulated.TOKENIZERS[kind][1]
    tokenizer = Tokenizer.from_file(f"{model['name']}/tokenizer.json")
    tokenizer.add_tokens(["<not_in_the_model>"])
    tokenizer.save(f"{model['name']}/tokenizer.json")
    with running(make_job(folder, model=model, engine=simulated.engine_section(folder))) as engine:
        unknown = [{"prompt": "A <not_in_the_model>"}]
        direct, served, _ = both_paths.answer(engine, folder / "unknown", unknown)
        assert direct == served and direct[0]["status"] == "invalid", direct
        for task in ("chat", "completion"):
            records = both_paths.records(task, specials)
            compare(engine, folder, records, task, both_paths.LEFT_TO_SERVING)
            both_paths.check_choices(engine, folder / "choices" / task, 8, task)
        for request, records in both_paths.weighed(specials):
            task = request.get("task", "chat")
            request = {key: value for key, value in request.items() if key != "task"}
            compare(engine, folder / "weighed", records, task, 0, **request)
    records = [{"prompt": text[-250:]} for text in both_paths.texts(["[SEP]"])]
    section = simulated.engine_section(folder, "110M")
    with running(make_job(folder, model=EMBEDDING_MODEL, engine=section)) as engine:
        compare(engine, folder, [*records, {"prompt": "word " * 300}], "embedding", 1)
    with running(make_job(folder, model=RERANKER, engine=section)) as engine:
        compare(engine, folder, both_paths.pairs(), "score", 1)
        compare(engine, folder, records, "classify", 0)
    assert installed_version() == version
    print(sys.modules["vllm"].__file__)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
