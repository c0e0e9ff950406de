"""`--format chat` leaves out the answers that are cut or empty."""

import json
import re

import pytest
from click.testing import CliRunner

import batchgen
from batchgen.cli.main import main
from batchgen.errors import UsageError
from tests.support.in_process import Echo, submit
from tests.support.jobs import make_job
from tests.support.server import answer, prompt_of


@pytest.fixture
def job(tmp_path):
    class Told(Echo):
        async def send(self, request):
            said = prompt_of(request.body)
            ended = "length" if said == "cut" else "stop"
            return answer(request.body, " \n" if said == "empty" else said, finish_reason=ended)

    marks = {"whole": 1, "cut": 3, "empty": 2}
    records = [{"id": "q", "prompt": said, "mark": mark} for said, mark in marks.items()]
    submit(job := make_job(tmp_path, records), Told)
    return job


def answers_in(path):
    return [json.loads(line)["messages"][-1]["content"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("options", "kept", "counted"),
    [
        ([], ["whole"], ["cut short", "empty"]),
        (["--allow-cut"], ["whole", "cut"], ["empty"]),
        (["--best", "mark"], ["whole"], ["cut short", "empty"]),
        (["--best", "mark", "--allow-cut"], ["cut"], ["empty"]),
        (["--where", "mark < 3"], ["whole"], ["empty"]),
        (["--answer", "{{ mark }}"], ["1", "2"], ["cut short"]),
    ],
)
def test_they_are_left_out_and_counted(job, tmp_path, options, kept, counted):
    file = tmp_path / "e.jsonl"
    command = ["export", job.output.path, str(file), "--format", "chat", *options]
    said = CliRunner().invoke(main, command).output
    assert answers_in(file) == kept
    assert re.findall(r"Left out 1 answers that \w+ (cut short|empty)", said) == counted


def test_python_warns_and_refuses_to_write_nothing(job, tmp_path):
    with pytest.warns(UserWarning, match="cut short") as caught:
        assert batchgen.export(job, tmp_path / "e.jsonl", format="chat") == 1
    assert caught[0].filename == __file__
    with pytest.raises(UsageError, match="--allow-cut"):
        batchgen.export(job, tmp_path / "e.jsonl", format="chat", where="mark == 3")
    assert answers_in(tmp_path / "e.jsonl") == ["whole"]
    assert batchgen.export(job, tmp_path / "e.jsonl") == 3
