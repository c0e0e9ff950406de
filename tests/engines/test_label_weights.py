"""Labels' probabilities, from a made-up model whose tokens are characters."""

import asyncio
import math

import pytest

from batchgen.engines.logprobs import LogprobReader
from batchgen.records import InvalidRecord, Request
from tests.support.in_process import row_of

END = "$"
QUESTION = [{"role": "user", "content": "Is it?"}]


class Model(LogprobReader):
    """`chances` gives each token's probability wherever it comes. Any other has 0.5."""

    def __init__(self, chances=None, *, is_mistral=False):
        super().__init__()
        self.chances, self.is_mistral, self.chats = chances or {}, is_mistral, []

    async def tokenize(self, body):
        if "prompt" in body:
            return list(body["prompt"].encode())
        self.chats.append(body)
        text = "".join(turn["content"] + END for turn in body["messages"])
        if body.get("continue_final_message"):
            return list(text[:-1].encode())
        if self.is_mistral and body["messages"][-1]["role"] == "assistant":
            raise InvalidRecord("Expected last role User or Tool")
        return list(text.encode())

    async def prompt_logprobs(self, model, ids):
        raise NotImplementedError

    async def next_token_logprobs(self, model, ids, candidates):
        return {one: math.log(self.chances.get(chr(one), 0.5)) for one in candidates}, None


def ask(model, labels=("Y", "N"), **body):
    body = {"model": "m", "structured_outputs": {"choice": list(labels)}} | body
    request = Request("chat_labels" if "messages" in body else "completion_labels", body)
    return request, asyncio.run(model.answer(request))


@pytest.mark.parametrize("is_mistral", [False, True])
def test_a_label_ends_with_its_turn(is_mistral):
    model = Model({"Y": 0.3, "N": 0.1, END: 0.2}, is_mistral=is_mistral)
    _, response = ask(model, messages=QUESTION)
    assert [one["probability"] for one in response["probabilities"]] == pytest.approx([0.75, 0.25])
    assert response["label_weight"] == pytest.approx(0.08)


@pytest.mark.parametrize(
    ("own", "options"),
    [
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
        ({"reasoning_effort": "low"}, {"enable_thinking": True}),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            {"enable_thinking": False},
        ),
    ],
)
def test_reasoning_effort_reaches_the_template(own, options):
    ask(model := Model(), messages=QUESTION, **own)
    effort = own["reasoning_effort"]
    assert model.chats[0]["reasoning_effort"] == effort
    assert model.chats[0]["chat_template_kwargs"] == options | {"reasoning_effort": effort}


@pytest.mark.parametrize(
    ("chances", "labels", "prompt", "is_ok"),
    [
        ({"Y": 1e-9, "N": 1e-10}, "YN", {"messages": QUESTION}, False),  # it would think first
        ({"Y": 1e-3, "N": 1e-3, END: 1e-6}, "YN", {"messages": QUESTION}, False),  # it is thinking
        ({"Y": 1e-9, "N": 1e-10}, "YN", {"prompt": "So:"}, False),
        ({"Y": 1e-3, "N": 1e-10}, "YN", {"messages": QUESTION}, True),
        ({}, ["Y" * 40, "N" * 40], {"prompt": "So:"}, True),
    ],
)
def test_labels_that_the_model_would_not_write_are_no_answer(chances, labels, prompt, is_ok):
    row = row_of(*ask(Model(chances), labels, **prompt))
    if is_ok:
        assert (row.status, row.text) == ("ok", labels[0])
    else:
        assert (row.error_code, row.text, row.probabilities) == ("bad_output", None, None)
        assert "reasoning_effort" in row.error_message and row.prompt_tokens
        assert "one word" in row.error_message


@pytest.mark.parametrize(
    ("labels", "prompt", "wanted"),
    [
        (["y", "n"], {"messages": QUESTION}, [0.8, 0.2]),
        ([" y", " n"], {"prompt": "So:"}, [0.8, 0.2]),
        (["y", "Y", "n"], {"messages": QUESTION}, [0.02, 0.78, 0.2]),
    ],
)
def test_a_capitalised_spelling_counts_for_its_label_unless_it_is_a_label(labels, prompt, wanted):
    row = row_of(*ask(Model({"y": 0.01, "Y": 0.39, "n": 0.06, "N": 0.04}), labels, **prompt))
    assert [one["label"] for one in row.probabilities] == labels
    assert [one["probability"] for one in row.probabilities] == pytest.approx(wanted)
    assert row.text == labels[wanted.index(max(wanted))]
