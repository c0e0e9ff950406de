import pytest

from tests.support.jobs import make_job
from tests.support.offline import CHAT_MODEL
from tests.support.shared_engine import SMALL, running, vllm_server


@pytest.fixture(scope="session")
def chat_server(tmp_path_factory):
    """vLLM's own server, started through `engine.command`."""
    section = vllm_server(CHAT_MODEL, SMALL)
    job = make_job(tmp_path_factory.mktemp("server"), model=CHAT_MODEL, engine=section)
    with running(job) as engine:
        yield engine
