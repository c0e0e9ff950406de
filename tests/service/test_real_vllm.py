"""The service on real vLLM."""

import pytest

import batchgen
from tests.service.support import client, line, serving
from tests.support.jobs import ROOT
from tests.support.offline import CHAT_MODEL

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


def test_the_shipped_model_file_serves_real_vllm_and_teams_share_no_prefix(tmp_path, shared_vllm):
    text = "The parcel has not arrived, and nobody answers the telephone. " * 12
    requests = [line("a", text, model=CHAT_MODEL, max_tokens=4, temperature=0)]
    requests.append(line("bad", model=CHAT_MODEL, max_tokens=-1))
    file = str(ROOT / "jobs/serve/smollm.yaml")
    with serving(tmp_path, file, engine=shared_vllm.build) as port:
        teams = [client(port, team) for team in ("search", "ads", "search")]
        batches = [team.until(team.create(requests)) for team in teams]
        assert teams[0].answers(batches[0])[0][1]
    for batch in batches:
        assert batch.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 1}
    cached = [batch.usage.input_tokens_details.cached_tokens for batch in batches]
    assert cached[:2] == [0, 0] and cached[2] > 0
    assert batchgen.status(tmp_path / "state/batches" / batches[1].id).paths.direct == 1
