import os

import pytest

from tests.support import made_up_model, vllm_forks


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return made_up_model.write(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def forked_vllm(restored_environment):
    """For a test whose job starts vLLM itself."""
    vllm_forks.start_fork_server()
    os.environ.update(vllm_forks.LIGHT)
