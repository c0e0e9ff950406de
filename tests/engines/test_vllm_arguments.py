"""Arguments that vLLM's own launchers act on, with real vLLM over the simulated accelerator."""

import pytest

from batchgen.engines.vllm import launch
from tests.support import simulated
from tests.support.jobs import make_job, prompts
from tests.support.offline import CHAT_MODEL
from tests.support.shared_engine import running

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

TOOLS = """
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.abstract_tool_parser import ToolParser

@ToolParserManager.register_module("own")
class Own(ToolParser):
    pass
"""
REASONING = """
from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.identity_reasoning_parser import IdentityReasoningParser

@ReasoningParserManager.register_module("own")
class Own(IdentityReasoningParser):
    def extract_reasoning(self, model_output, request):
        return "my thought", model_output
"""


def test_parser_plugins_load_and_every_data_parallel_rank_works(tmp_path, monkeypatch, forked_vllm):
    # batchgen leaves these processes to vLLM, which would spawn three that each import it again.
    for module in ("utils", "coordinator"):
        monkeypatch.setattr(f"vllm.v1.engine.{module}.get_mp_context", launch._Context)
    (tmp_path / "own_tools.py").write_text(TOOLS)
    (tmp_path / "own_reasoning.py").write_text(REASONING)
    section = simulated.engine_section(
        tmp_path,
        data_parallel_size=2,
        tool_parser_plugin="own_tools.py",
        tool_call_parser="own",
        enable_auto_tool_choice=True,
        reasoning_parser_plugin="own_reasoning.py",
        reasoning_parser="own",
    )
    with running(make_job(tmp_path, model=CHAT_MODEL, engine=section)) as engine:
        rows = engine.answer(tmp_path / "job", prompts(40), params={"max_tokens": 8})
        assert all(rank.steps for rank in engine.engine._ranks) and len(engine.engine._ranks) == 2
    assert {(row["status"], row["reasoning"]) for row in rows} == {("ok", "my thought")}
