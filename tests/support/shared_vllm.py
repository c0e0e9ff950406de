"""Real models on real vLLM. Each starts once, with settings that serve all of its tests."""

from contextlib import ExitStack

import pytest

from tests.support.jobs import make_job
from tests.support.offline import CHAT_MODEL, EMBEDDING_MODEL, LARGER_CHAT_MODEL, RERANKER
from tests.support.shared_engine import SMALL, running

# The dtype is batchgen's choice, as it is for a reader of the manual. With the CPU's usual
# blocks of 128 tokens, short prompts would share nothing.
_GENERATING = {"max_model_len": 2048, "kv_cache_memory_bytes": 256 << 20, "block_size": 32}
_ARGS = {
    CHAT_MODEL: _GENERATING | {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"},
    LARGER_CHAT_MODEL: _GENERATING
    | {"structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}},
    EMBEDDING_MODEL: SMALL,
    RERANKER: SMALL,
}


class SharedVllm(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._engines = {}

    def engine(self, model):
        if model not in self._engines:
            job = make_job(self._folder, model=model, engine={"args": _ARGS[model]})
            self._engines[model] = self.enter_context(running(job))
        return self._engines[model]

    def build(self, config):
        """An `engine` for `in_process.submit` and `typed`. The job's own arguments must hold."""
        model = config.model.name
        assert config.engine.args.items() <= _ARGS[model].items(), "Add the job's args to _ARGS."
        return self.engine(model)


@pytest.fixture(scope="session")
def shared_vllm(tmp_path_factory):
    with SharedVllm(tmp_path_factory.mktemp("shared-vllm")) as engines:
        yield engines
