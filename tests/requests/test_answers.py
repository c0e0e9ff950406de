"""A row is `ok` only if its reply is known to be a whole answer that meets its constraint."""

import base64
import json
import math

import pytest

from batchgen.engines import Engine, TryAgain
from batchgen.errors import UsageError
from batchgen.records import CUT_BY_CONTEXT, Request
from batchgen.requests.chat import Chat, is_chat
from tests.support.engines import Repeating
from tests.support.in_process import row_of, submit
from tests.support.jobs import make_job, rows_of
from tests.support.server import WARM_UP, answer, prompt_of

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
ENVELOPE = {"name": "count", "strict": True, "schema": SCHEMA}
JSON = {"response_format": {"type": "json_schema", "json_schema": ENVELOPE}}
YES_NO = {"structured_outputs": {"choice": ["yes", "no"]}}
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "Six sevens."}]}


def choice(content, reason="stop", index=None, **message):
    return {"index": index, "message": {"content": content} | message, "finish_reason": reason}


def read(kind, body, response):
    return row_of(Request(kind, {"model": "m"} | body), response)


def chat(*choices, **body):
    return read("chat", {"n": len(choices)} | body, {"choices": list(choices)})


def pattern(text):
    return {"structured_outputs": {"regex": text}}


def schema(given):
    return {"structured_outputs": {"json": given}}


@pytest.mark.parametrize(
    ("reason", "stored", "code"),
    [
        ("end_turn", "stop", None),
        ("STOP", "stop", None),
        ("MAX_TOKENS", "length", None),
        ("model_length", "length", None),
        ("model_context_window_exceeded", "length", None),
        ("repetition", "length", None),
        ("SAFETY", "stop", "bad_output"),
    ],
)
def test_a_finish_reason_counts_in_any_choice(reason, stored, code):
    result = chat(choice("a"), choice("b", reason))
    assert (result.finish_reason, result.error_code, result.texts) == (stored, code, ["a", "b"])
    assert code or chat(choice("a", reason)).finish_reason == stored


def test_a_cut_that_more_tokens_would_not_mend_says_so():
    assert chat(choice("a a", "repetition"), max_tokens=9).error_message == CUT_BY_CONTEXT
    assert chat(choice("a a", "length"), max_tokens=9).error_message is None


@pytest.mark.parametrize(
    ("choices", "says"),
    [
        ([choice("a"), choice("b", "abort")], "finish_reason is abort"),
        ([choice("a", "insufficient_system_resource"), choice("b")], "insufficient"),
        ([choice("a"), choice("b", None)], "finish_reason is missing"),
        ([choice("a"), choice(None)], "content is null"),
        ([choice("a"), choice([])], "content is null"),
        ([choice("a"), choice("b", "tool_calls", tool_calls=[])], "holds no call"),
        ([choice("a")], "for 2 answers"),
        ([choice("a", index=1), choice("b", index=1)], "not numbered"),
    ],
)
def test_what_is_not_known_to_be_whole_is_tried_again(choices, says):
    with pytest.raises(TryAgain, match=says):
        chat(*choices, n=2)


@pytest.mark.parametrize("reason", ["length", "stop"])
def test_a_probe_needs_no_content_and_a_greedy_record_is_retried_for_it(tmp_path, reason):
    class Silent(Engine):
        async def send(self, request):
            is_probe = prompt_of(request.body) == WARM_UP
            return {"choices": [choice(None, reason if is_probe else "stop")]}

    job = make_job(
        tmp_path,
        [{"prompt": "Label it"}],
        request={"params": {"temperature": 0}},
        retry={"max_attempts": 2},
    )
    submit(job, Silent)
    assert [(row["status"], row["attempts"]) for row in rows_of(job)] == [("failed", 2)]


def test_choices_are_put_in_order():
    result = chat(choice("b", index=1), choice("a", index=0))
    assert (result.text, result.texts) == ("a", ["a", "b"])
    assert json.loads(result.response)["choices"][0]["index"] == 0


@pytest.mark.parametrize("thought", [THOUGHT, {"type": "reasoning", "text": "Six sevens."}])
def test_thinking_parts_are_reasoning(thought):
    result = chat(choice([thought, {"type": "text", "text": "42"}]))
    assert (result.status, result.text, result.reasoning) == ("ok", "42", "Six sevens.")


@pytest.mark.parametrize(
    "said",
    [
        choice([THOUGHT]),
        choice([THOUGHT], "length"),
        choice("<think>Six sevens.</think>\n"),
        choice("<think>Six"),
        choice(None, "length"),
        choice([{"type": "refusal", "refusal": "No."}]),
        choice(None, "length", tool_calls=[{"function": {"arguments": '{"of": "Rh'}}]),
    ],
)
def test_these_are_no_answers(said):
    assert chat(said).error_code == "bad_output"


@pytest.mark.parametrize(
    ("body", "said", "text"),
    [
        (YES_NO, "yes", "yes"),
        (YES_NO, " no\n", "no"),
        (YES_NO, "<think>Is it?</think>\n\nno", "no"),
        (YES_NO, "Yes, it is.", None),
        ({"guided_choice": [1, 2]}, "2", "2"),
        ({"guided_choice": [1, 2]}, "3", None),
        ({"guided_regex": "[1-5]/5"}, "I say 4/5", None),
        (pattern("[1-5]/5"), "4/5 at best", None),
        (pattern("a|b"), "ab", None),
        (pattern(r"^\p{L}+$"), "Malmö\n", "Malmö"),
        (pattern(r"(?=a)\w+"), "abc", "abc"),
        (pattern(r"(\w+\s?)*"), "a sentence of ordinary words that ends badly!", None),
        (pattern(r"(?=a)(a|aa)+\1"), "a" * 80 + "!", None),
        (pattern(".+"), "<think>Hm.</think>So", "So"),
        # vLLM gives each of these.
        (pattern("a.b"), "a\nb", "a\nb"),
        (pattern(r"a\W"), "aé", "aé"),
        (pattern(r"\w+@\w+\n") | {"stop": ["\n"]}, "a@b", "a@b"),
        (pattern(r"\w+@\w+\n") | {"stop": ["\n"]}, "nobody", None),
        (pattern(r"<think>.+</think>\d"), "<think>a</think>1", "<think>a</think>1"),
        (YES_NO | {"echo": True, "prompt": "So: "}, "So: no", "So: no"),
        (JSON, '```json\n{"n": 6}\n```', '{"n": 6}'),
        (JSON, '```{"n": 6}```\n', '{"n": 6}'),
        (JSON, 'Legs.</think>\n```JSON\r\n{"n": 6}\r\n```', '{"n": 6}'),
        (JSON, '{"n": 6, "s": "</think>```"}', '{"n": 6, "s": "</think>```"}'),
        (JSON, '```json\n{"n": "six"}\n```', None),
        (JSON, 'Not known, but as in ```json\n{"n": 6}\n```', None),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "{}", None),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "{}", None),
        (schema(ENVELOPE), "{}", None),
        (schema({"multipleOf": 0.01}), "19.99", "19.99"),
        (schema({"multipleOf": 0.01}), "19.995", None),
        (schema({"pattern": r"^[\p{L} -]+$"}), '"Malmö"', '"Malmö"'),
        (schema({"pattern": r"^[\p{L} -]+$"}), '"4"', None),
    ],
)
def test_an_answer_is_held_to_its_constraint(body, said, text):
    result = chat(choice(said), **body)
    assert (result.error_code, result.text) == ((None, text) if text else ("bad_output", said))


def test_each_constrained_choice_is_unwrapped_and_its_thinking_kept():
    result = chat(choice('<think>Legs.</think>{"n": 6}'), choice('```\n{"n": 8}\n```'), **JSON)
    assert (result.texts, result.reasoning) == (['{"n": 6}', '{"n": 8}'], "Legs.")


def test_a_label_that_was_cut_names_max_tokens():
    result = chat(choice("y", "length"), max_tokens=1, **YES_NO)
    assert (result.status, result.error_message[-17:]) == ("failed", "Raise max_tokens.")


@pytest.mark.parametrize("body", [YES_NO, {"structured_outputs": {"regex": "yes|no"}}])
@pytest.mark.parametrize(("said", "is_curable"), [("Well,", False), (" ye", True), ("```", True)])
def test_max_tokens_is_blamed_only_if_more_could_help(body, said, is_curable):
    message = chat(choice(said, "length"), max_tokens=1, **body).error_message
    assert ("max_tokens" in message, "may ignore" in message) == (is_curable, not is_curable)


@pytest.mark.parametrize(
    ("request_", "record"),
    [
        ({"json_schema": ENVELOPE}, {}),
        ({"json_schema": JSON["response_format"]}, {}),
        ({"json_schema": {"custom_id": "a", "body": JSON}}, {}),
        ({"json_schema": {"type": "function", "function": {"parameters": SCHEMA}}}, {}),
        ({}, {"response_format": {"type": "json_schema", "json_schema": {"schema": ENVELOPE}}}),
    ],
)
def test_the_schema_inside_an_envelope_is_sent_and_checked(tmp_path, request_, record):
    class Checking(Engine):
        async def send(self, request):
            if prompt_of(request.body) != WARM_UP:
                assert request.body["response_format"]["json_schema"]["schema"] == SCHEMA
            return answer(request.body, prompt_of(request.body))

    records = [{"prompt": text, "params": record} for text in ('{"n": 1}', '{"feeling": 3}')]
    submit(job := make_job(tmp_path, records, request=request_), Checking)
    assert [row["error_code"] for row in rows_of(job)] == [None, "bad_output"]


@pytest.mark.parametrize(
    ("request_", "says"),
    [
        ({"json_schema": {"name": {"type": "string"}, "text": {"type": "string"}}}, "nothing"),
        ({"json_schema": {"pattern": "(unclosed"}}, "not valid"),
        ({"regex": "(unclosed"}, "regex is not valid"),
    ],
)
def test_a_constraint_that_cannot_be_checked_is_refused(tmp_path, request_, says):
    with pytest.raises(UsageError, match=says):
        submit(make_job(tmp_path, [{"prompt": "a"}], request=request_), Repeating)


def test_a_responses_reply_is_read_as_a_chat_is():
    def respond(*items, **rest):
        return read("responses", JSON, {"status": "completed", "output": list(items)} | rest)

    def said(text):
        return {"type": "message", "content": [{"type": "output_text", "text": text}]}

    assert respond(said('```json\n{"n": 6}\n```')).text == '{"n": 6}'
    assert respond({"type": "web_search_call"}, said("Six")).error_code == "bad_output"
    assert respond(said('{"n": 6}') | {"status": "incomplete"}).finish_reason == "length"
    with pytest.raises(TryAgain, match="content is null"):
        respond()
    with pytest.raises(TryAgain, match="interrupted"):
        respond(said('{"n": 6}'), status="incomplete", incomplete_details={"reason": "interrupted"})


@pytest.mark.parametrize(
    ("dtype", "endianness", "data"),
    [
        (None, None, "0000003f 000080be 0000803f 0000003e"),
        ("float32", "big", "3f000000 be800000 3f800000 3e000000"),
        ("float16", "little", "0038 00b4 003c 0030"),
        ("float16", "big", "3800 b400 3c00 3000"),
        ("bfloat16", "native", "003f 80be 803f 003e"),
        ("bfloat16", "big", "3f00 be80 3f80 3e00"),
        ("fp8_e5m2", None, "38 b4 3c 30"),
        ("fp8_e4m3", None, "30 a8 38 20"),
    ],
)
def test_a_base64_vector_is_read_as_it_was_asked_for(dtype, endianness, data):
    reply = {"data": [{"embedding": base64.b64encode(bytes.fromhex(data)).decode()}]}
    result = read("embedding", {"embed_dtype": dtype, "endianness": endianness}, reply)
    assert (list(result.embedding), result.embedding.dtype) == ([0.5, -0.25, 1, 0.125], "float32")


PAIR = {"text_1": "q", "text_2": "a"}
TWO = {"input": ["a", "b"]}


@pytest.mark.parametrize(
    ("kind", "body", "reply"),
    [
        ("embedding", {}, {"data": [{"embedding": "AADAfw=="}]}),
        ("embedding", {}, {"data": [{"embedding": [1e300]}]}),
        ("embedding", {"dimensions": 1}, {"data": [{"embedding": [1, 2]}]}),
        ("embedding", TWO, {"data": [{"embedding": [1]}]}),
        ("embedding", TWO, {"data": [{"embedding": [1]}, {"embedding": [math.nan]}]}),
        ("classify", {"input": "a"}, {"data": [{"probs": [0.5, math.nan]}]}),
        ("classify", TWO, {"data": [{"probs": [0.5]}]}),
        ("score", PAIR, {"data": [{"score": math.nan}]}),
        ("score", PAIR | {"text_2": ["a", "b"]}, {"data": [{"score": 1}]}),
        ("rerank", {"documents": ["a"]}, {"results": [{"relevance_score": math.inf}]}),
        ("rerank", {"documents": ["a", "b"]}, {"results": [{"relevance_score": 1}]}),
        ("likelihood", {}, {"logprobs": [-1, math.nan]}),
        ("transcription", {}, {"text": None}),
    ],
)
def test_numbers_that_are_missing_or_not_finite_are_no_answer(kind, body, reply):
    with pytest.raises(TryAgain):
        read(kind, body, reply)


def test_vectors_are_put_in_the_order_of_their_inputs():
    result = read("embedding", TWO, {"data": [{"index": 1, "embedding": [1]}, {"embedding": [0]}]})
    assert [one["embedding"] for one in json.loads(result.response)["data"]] == [[0], [1]]


TURNS = [
    {"role": "system", "content": 'It\'s "brief" } { nan array(\n'},
    {"role": "user", "content": [{"type": "text", "text": "Name a fish."}]},
]


@pytest.mark.parametrize(
    "saved",
    [
        repr(TURNS),
        repr([{"name": None} | turn for turn in TURNS]),
        f"[{TURNS[0]}\n {{'role': 'user', 'content': array({TURNS[1]['content']},\n"
        "      dtype=object), 'name': nan}]",
    ],
)
@pytest.mark.parametrize("field", ["prompt", "messages"])
def test_a_chat_that_pandas_saved_is_a_chat(tmp_path, server, saved, field):
    engine = {"type": "openai", "base_url": server.url}
    submit(make_job(tmp_path, [{field: saved}], engine=engine), None)
    assert [body["messages"] for body in server.bodies] == [TURNS]


def test_other_text_is_no_chat_and_is_never_run():
    assert Chat().prompt_of_body(repr(TURNS)) == TURNS
    assert not is_chat(f"{TURNS} What does this mean?")
    assert not is_chat("[{'role': 'admin'}]")
    assert not is_chat("[{'role': 'user', 'content': str(1)}]")
