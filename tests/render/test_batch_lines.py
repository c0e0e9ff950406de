"""Other providers' batch lines, and request fields that stand in unusual places."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.render.renderer import Renderer
from batchgen.sources.base import RawRecord
from batchgen.spec.job import Job
from tests.support.in_process import Echo, submit
from tests.support.jobs import make_job

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "d", "parameters": SCHEMA}}
]
CALL = {"name": "weather", "arguments": '{"city":"Oslo"}'}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
# Each provider's line below says the same as this.
EXPECTED = {
    "model": "m",
    "tools": TOOLS,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}, IMAGE]},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "c1", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": '{"mm":3}'},
    ],
    "max_tokens": 9,
    "stop": ["END"],
    "temperature": 0,
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
}
ANTHROPIC = {
    "max_tokens": 9,
    "temperature": 0,
    "stop_sequences": ["END"],
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "weather", "description": "d", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "weather"},
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Rain?"},
                {
                    "type": "image",
                    "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
                },
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": '{"mm":3}'}],
        },
    ],
}
CONVERSE = {
    "system": [{"text": "Be brief."}],
    "inferenceConfig": {"maxTokens": 9, "temperature": 0, "stopSequences": ["END"]},
    "toolConfig": {
        "tools": [
            {"toolSpec": {"name": "weather", "description": "d", "inputSchema": {"json": SCHEMA}}}
        ],
        "toolChoice": {"tool": {"name": "weather"}},
    },
    "messages": [
        {
            "role": "user",
            "content": [
                {"text": "Rain?"},
                {"image": {"format": "png", "source": {"bytes": "AAAA"}}},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"toolUse": {"toolUseId": "c1", "name": "weather", "input": {"city": "Oslo"}}}
            ],
        },
        {
            "role": "user",
            "content": [{"toolResult": {"toolUseId": "c1", "content": [{"json": {"mm": 3}}]}}],
        },
    ],
}
GEMINI = {
    "system_instruction": {"parts": [{"text": "Be brief."}]},
    "generationConfig": {"max_output_tokens": 9, "temperature": 0, "stopSequences": ["END"]},
    "tools": [
        {
            "functionDeclarations": [
                {
                    "name": "weather",
                    "description": "d",
                    "parameters": {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}},
                }
            ]
        }
    ],
    "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["weather"]}},
    "contents": [
        {"parts": [{"text": "Rain?"}, {"inline_data": {"mime_type": "image/png", "data": "AAAA"}}]},
        {
            "role": "model",
            "parts": [{"functionCall": {"id": "c1", "name": "weather", "args": {"city": "Oslo"}}}],
        },
        {
            "role": "user",
            "parts": [{"functionResponse": {"id": "c1", "name": "weather", "response": {"mm": 3}}}],
        },
    ],
}
LINES = {
    "OpenAI": {"custom_id": "a", "url": "/v1/chat/completions", "body": EXPECTED},
    "Azure": {"custom_id": "a", "url": "/chat/completions", "body": EXPECTED},
    "Anthropic": {"custom_id": "a", "params": ANTHROPIC},
    "Claude on Bedrock": {"recordId": "a", "modelInput": ANTHROPIC | {"anthropic_version": "v"}},
    "Claude on Vertex": {"custom_id": "a", "request": ANTHROPIC | {"anthropic_version": "v"}},
    "Converse": {"recordId": "a", "modelInput": CONVERSE},
    "OpenAI on Bedrock": {"recordId": "a", "modelInput": EXPECTED},
    "Gemini": {"key": "a", "request": GEMINI},
}
HELLO = [{"role": "user", "content": "Hello"}]


def render(fields, **sections):
    """Returns the record, its body less the model, and the notes."""
    renderer = Renderer(Job(input="in", model="m", output="out", **sections))
    record = renderer.render(RawRecord(fields, None, 1, 1), "/in/a.jsonl", 0)
    body = json.loads(record.body or "{}")
    body.pop("model", None)
    return record, body, " ".join(renderer.notes.values())


def sent(job):
    bodies = []

    class Noting(Echo):
        async def send(self, request):
            bodies.append(request.body)
            return await super().send(request)

    summary = submit(job, Noting)
    return [body for body in bodies if body["messages"][-1]["content"] != "Hi"], summary


@pytest.mark.parametrize("provider", LINES)
def test_each_providers_line_is_the_same_request(provider):
    record, body, notes = render(LINES[provider])
    assert (record.id, body | {"model": "m"}, notes) == ("a", EXPECTED, "")


@pytest.mark.parametrize("provider", ["Anthropic", "Converse", "Gemini"])
def test_a_line_is_the_same_from_parquet_which_pads_it_with_nulls(tmp_path, provider):
    (tmp_path / "in").mkdir()
    line = json.loads(json.dumps(LINES[provider]))
    pq.write_table(pa.Table.from_pylist([line]), tmp_path / "in/a.parquet")
    assert sent(make_job(tmp_path, input={"path": "in", "keep": []}))[0] == [EXPECTED]


def test_schemas_that_parquet_has_padded_are_each_their_own(tmp_path):
    schemas = [
        SCHEMA,
        {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
    ]
    rows = [
        {"prompt": str(n), "params": {"structured_outputs": {"json": one}}}
        for n, one in enumerate(schemas)
    ]
    (tmp_path / "in").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in/a.parquet")
    bodies, _ = sent(make_job(tmp_path, retry={"max_attempts": 1}))
    bodies.sort(key=lambda body: body["messages"][0]["content"])
    assert [body["structured_outputs"]["json"] for body in bodies] == schemas
    written = {"structured_outputs": {"json": {"const": None}}}
    assert (
        render({"prompt": "a", "params": written})[1]
        == {"messages": [{"role": "user", "content": "a"}]} | written
    )


@pytest.mark.parametrize(
    ("line", "task", "body"),
    [
        (
            {"modelInput": {"prompt": "<s>Hello", "max_gen_len": 5}},
            "chat",
            {"prompt": "<s>Hello", "max_tokens": 5, "add_special_tokens": False},
        ),
        (
            {"modelInput": {"inputText": "Hello", "textGenerationConfig": {"maxTokenCount": 5}}},
            "chat",
            {"messages": HELLO, "max_tokens": 5},
        ),
        (
            {"modelInput": {"inputText": "Hello", "dimensions": 256}},
            "embedding",
            {"input": "Hello", "dimensions": 256},
        ),
        ({"request": {"contents": [{"parts": [{"text": "Hello"}]}]}}, "chat", {"messages": HELLO}),
        ({"prompt": HELLO}, "chat", {"messages": HELLO}),
        ({"prompt": json.dumps(HELLO)}, "completion", {"messages": HELLO}),
        (
            {"messages": HELLO, "tools": json.dumps(TOOLS)},
            "chat",
            {"messages": HELLO, "tools": TOOLS},
        ),
        (
            {"prompt": "Hello", "system": "Be brief."},
            "chat",
            {"messages": [EXPECTED["messages"][0], *HELLO]},
        ),
        (
            {"body": {"messages": HELLO, "guided_choice": ["a"]}},
            "chat",
            {"messages": HELLO, "structured_outputs": {"choice": ["a"]}},
        ),
        (
            {"body": {"messages": HELLO, "extra_body": {"guided_regex": "a", "top_k": 2}}},
            "chat",
            {"messages": HELLO, "top_k": 2, "structured_outputs": {"regex": "a"}},
        ),
    ],
)
def test_what_a_record_says_is_what_is_sent(line, task, body):
    assert render(line, request={"task": task})[1:] == (body, "")


def test_an_answer_that_was_begun_is_continued_and_geminis_schema_holds():
    begun = [*HELLO, {"role": "assistant", "content": "{"}]
    assert render({"params": {"messages": begun}})[1]["continue_final_message"]
    schema = {"type": "ARRAY", "maxItems": "2", "items": {"type": "STRING", "nullable": True}}
    request = {
        "contents": {"parts": {"text": "Hello"}},
        "generation_config": {"response_schema": schema},
    }
    wanted = render({"request": request})[1]["response_format"]["json_schema"]["schema"]
    assert wanted == {"type": "array", "maxItems": 2, "items": {"type": ["string", "null"]}}


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ({"messages": HELLO, "dimensions": 2}, "`dimensions` does not suit chat"),
        (
            {"prompt": "a", "params": {"store": True}},
            "vLLM has no parameter `store`",
        ),
        ({"id": 1, "question": {"text": "a"}}, "`question` is sent as JSON text"),
    ],
)
def test_what_is_ignored_is_said_at_the_start(tmp_path, line, says):
    shown = []
    submit(make_job(tmp_path, [line]), show=lambda summary: shown.append(summary.warnings))
    assert says in " ".join(shown[0])


@pytest.mark.parametrize(
    ("line", "code", "says"),
    [
        (
            {"request": {"contents": [{"parts": [{"fileData": {"mimeType": "application/pdf"}}]}]}},
            "bad_request",
            "application/pdf",
        ),
        ({"request": GEMINI | {"tools": [{"googleSearch": {}}]}}, "bad_request", "googleSearch"),
        (
            {"params": {"messages": [{"role": "user", "content": [{"type": "document"}]}]}},
            "bad_request",
            "document",
        ),
        ({"params": {"messages": ["Hello"]}}, "bad_request", "as its provider defines it"),
        (
            {"messages": [EXPECTED["messages"][0], {"role": "user", "content": " "}]},
            "empty_prompt",
            "",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}]}]},
            "empty_prompt",
            "",
        ),
        ({"prompt": "", "system": "Be brief."}, "empty_prompt", ""),
    ],
)
def test_a_prompt_that_cannot_be_sent_whole_is_not_sent(line, code, says):
    record, body, _ = render(line)
    assert (record.error_code, body) == (code, {}) and says in record.error_message
