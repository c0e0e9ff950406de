"""What every engine must do. The vLLM tests hold their engines to `Contract` as well."""

import asyncio
import json
import sys
from contextlib import contextmanager

import psutil
import pytest

from batchgen.engines import Engine, ErrorCode, InvalidRecord
from batchgen.records import Request
from tests.support import dialects
from tests.support.jobs import make_job, wait_for
from tests.support.server import answer, prompt_of
from tests.support.shared_engine import running

GREEDY = {"temperature": 0, "max_tokens": 3}
QUESTION = {"prompt": "Name three rivers of Europe."}


class Answers:
    """Needs an `engine` fixture."""

    @pytest.mark.parametrize("task", ["chat", "completion"])
    def test_an_answer_has_its_text_usage_and_whole_response(self, engine, tmp_path, task):
        [row] = engine.answer(tmp_path, [QUESTION], task=task, params=GREEDY)
        assert (row["status"], row["attempts"], row["finish_reason"]) == ("ok", 1, "length")
        assert row["prompt_tokens"] >= 5 and row["completion_tokens"] == 3
        [choice] = json.loads(row["response"])["choices"]
        said = choice["message"]["content"] if task == "chat" else choice["text"]
        assert row["text"] and row["text"] == said

    def test_requests_in_flight_together_get_their_own_answers(self, engine, tmp_path):
        records = [QUESTION | {"params": {"max_tokens": count}} for count in (4, 1, 3, 2)]
        rows = engine.answer(tmp_path, records, params=GREEDY)
        assert [row["completion_tokens"] for row in rows] == [4, 1, 3, 2]
        assert all(rows[0]["text"].startswith(row["text"]) for row in rows)

    @contextmanager
    def holding_a_request(self, engine):
        """Yields parameters that make a request last, and a test of whether one is under way.

        A real server shows that by the time that its processes spend.
        """
        server = psutil.Process(engine.engine._server._process.pid)
        family = [server, *server.children(recursive=True)]

        def spent_s():
            return sum(process.cpu_times().user for process in family)

        before = spent_s()
        yield {"max_tokens": 240}, lambda: spent_s() > before + 0.1

    def test_a_cancelled_request_leaves_it_working(self, engine, tmp_path):
        async def cancel(params, is_under_way):
            body = {"model": engine.config.model.name} | QUESTION | GREEDY | params
            sending = asyncio.create_task(engine.engine.send(Request("completion", body)))
            await asyncio.to_thread(wait_for, lambda: sending.done() or is_under_way())
            assert sending.cancel(), "it was answered before it could be cancelled"
            with pytest.raises(asyncio.CancelledError):
                await sending

        with self.holding_a_request(engine) as held:
            engine.call(cancel(*held))
        assert engine.answer(tmp_path, [QUESTION], params=GREEDY)[0]["status"] == "ok"


class Contract(Answers):
    """For an engine that checks its requests, with a context of 256 tokens."""

    def test_bad_records_are_invalid_and_spare_their_neighbours(self, engine, tmp_path):
        records = [{"prompt": "word " * 300}, QUESTION | {"params": {"temperature": -1}}, QUESTION]
        rows = engine.answer(tmp_path, records, params=GREEDY)
        assert [(row["status"], row["error_code"], row["attempts"]) for row in rows] == [
            ("invalid", "context_length", 1),
            ("invalid", "bad_request", 1),
            ("ok", None, 1),
        ]
        assert "temperature" in rows[1]["error_message"]

    def test_a_long_prompt_is_cut_to_fit_on_request(self, engine, tmp_path):
        records = [{"prompt": "word " * 300}, QUESTION]
        cut, whole = engine.answer(tmp_path, records, params=GREEDY, on_overflow="truncate")
        assert (cut["status"], cut["prompt_truncated"], cut["attempts"]) == ("ok", True, 1)
        assert 220 < cut["prompt_tokens"] <= 256
        assert (whole["status"], whole["prompt_truncated"]) == ("ok", False)


class VllmContract(Contract):
    @pytest.mark.parametrize("task", ["chat", "completion"])
    def test_truncating_leaves_the_answer_all_of_its_max_tokens(self, engine, tmp_path, task):
        records = [{"prompt": "word " * count} for count in (600, 220)]
        request = {"task": task, "params": GREEDY | {"max_tokens": 40, "ignore_eos": True}}
        rows = engine.answer(tmp_path / "cut", records, on_overflow="truncate", **request)
        assert [(r["completion_tokens"], r["prompt_truncated"]) for r in rows] == [(40, True)] * 2
        assert all(190 < row["prompt_tokens"] <= 216 and not row["error_message"] for row in rows)
        _, short = engine.answer(tmp_path / "whole", records, **request)
        assert short["completion_tokens"] < 40 and "The context" in short["error_message"]

    def test_a_completion_with_no_max_tokens_runs_to_the_context_limit(self, engine, tmp_path):
        prompts = ["word " * 234, "word " * 248, [100] * 250, "word " * 300]
        records, params = [{"prompt": prompt} for prompt in prompts], {"ignore_eos": True}
        *rows, long = engine.answer(tmp_path, records, task="completion", params=params)
        assert [row["prompt_tokens"] + row["completion_tokens"] for row in rows] == [256] * 3
        assert rows[0]["completion_tokens"] > 16
        assert long["error_code"] == "context_length"


class TestDocumentedServers(Contract):
    @pytest.fixture(params=["Tgi", "TensorRt", "RayServe", "SageMaker"])
    def engine(self, request, server, monkeypatch, tmp_path):
        section = dialects.engine_for(getattr(dialects, request.param)(), server, monkeypatch)
        self.server = server
        with running(make_job(tmp_path, engine=section)) as engine:
            yield engine

    @contextmanager
    def holding_a_request(self, engine):
        dialect, self.server.script = self.server.script, lambda *_: asyncio.sleep(60)
        yield {}, lambda: self.server.in_flight
        self.server.script = dialect


class Parrot(Engine):
    is_holding = False

    async def send(self, request):
        if request.body.get("hold"):
            self.is_holding = True
            await asyncio.sleep(60)
        words = prompt_of(request.body).split()
        if len(words) > self.config.engine.args["context"]:
            raise InvalidRecord("Too many words.", ErrorCode.CONTEXT_LENGTH)
        if request.body.get("temperature", 0) < 0:
            raise InvalidRecord("The temperature is negative.")
        said = words[: request.body["max_tokens"]]
        usage = {"prompt_tokens": len(words), "completion_tokens": len(said)}
        return answer(request.body, " ".join(said), "length") | {"usage": usage}


class TestOwnEngine(Contract):
    @pytest.fixture
    def engine(self, tmp_path):
        section = {"type": f"{__name__}:Parrot", "args": {"context": 256}}
        with running(make_job(tmp_path, engine=section)) as engine:
            yield engine

    @contextmanager
    def holding_a_request(self, engine):
        yield {"hold": True}, lambda: engine.engine.is_holding


@pytest.mark.slow
@pytest.mark.vllm
class TestTransformersServe(Answers):
    """A second real server. Refusals are left out: the test sets no context limit on it."""

    @pytest.fixture(scope="class")
    @staticmethod
    def engine(tmp_path_factory, tiny_model):
        command = [sys.executable, "-m", "transformers.cli.transformers", "serve", tiny_model]
        command += ["--host", "127.0.0.1", "--port", "{port}", "--dtype", "float32"]
        section = {"type": "openai", "command": command}
        job = make_job(tmp_path_factory.mktemp("serve"), model=tiny_model, engine=section)
        with running(job) as engine:
            yield engine
