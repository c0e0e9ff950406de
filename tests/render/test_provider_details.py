"""Each part of a provider's line is carried over or refused, unless it changes no answer."""

import json

import pytest

from tests.render.test_batch_lines import HELLO, SCHEMA, render

SAID = [{"role": "user", "content": [{"text": "Hello"}]}]
CONTENTS = [{"parts": [{"text": "Hello"}]}]
TOOL = {"name": "f", "input_schema": SCHEMA}
SPEC = {"name": "f", "inputSchema": {"json": SCHEMA}}


def anthropic(*blocks, **rest):
    return {"params": {"messages": [{"role": "user", "content": list(blocks) or "Hello"}], **rest}}


def converse(*blocks, **rest):
    turns = [{"role": "user", "content": list(blocks)}] if blocks else SAID
    return {"modelInput": {"messages": turns, **rest}}


def gemini(*parts, **rest):
    return {"request": {"contents": [{"parts": list(parts)}] if parts else CONTENTS, **rest}}


def body_of(line):
    record, body, notes = render(line)
    assert (record.error_message, notes) == (None, "")
    return body


@pytest.mark.parametrize(
    ("prompt", "adds_one"),
    [
        ("<s>[INST] Hello [/INST]", False),
        ("\n<|begin_of_text|><|start_header_id|>user", False),
        ("<\uff5cbegin\u2581of\u2581sentence\uff5c>Hello", False),
        ("[INST] What is <s>? [/INST]", True),
    ],
)
def test_a_prompt_has_one_start_token(prompt, adds_one):
    body = body_of({"modelInput": {"prompt": prompt}})
    assert (body["prompt"], body.get("add_special_tokens", True)) == (prompt, adds_one)


@pytest.mark.parametrize(
    "line",
    [
        anthropic(tools=[TOOL | {"strict": True}]),
        converse(toolConfig={"tools": [{"toolSpec": SPEC | {"strict": True}}]}),
        gemini(
            tools={"functionDeclarations": [{"name": "f", "parameters": SCHEMA}]},
            toolConfig={"functionCallingConfig": {"mode": "VALIDATED"}},
        ),
    ],
)
def test_a_strict_tool_stays_strict(line):
    function = body_of(line)["tools"][0]["function"]
    assert function == {"name": "f", "parameters": SCHEMA, "strict": True}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *(
            (
                {"items": {ref: f"#/{defs}/A"}, defs: {"A": {"type": "STRING"}}},
                {"items": {"$ref": "#/$defs/A"}, "$defs": {"A": {"type": "string"}}},
            )
            for ref, defs in [("ref", "defs"), ("$ref", "$defs")]
        ),
        ({"properties": {"ref": {"type": "STRING"}}}, {"properties": {"ref": {"type": "string"}}}),
        (
            {"additional_properties": {"type": "NUMBER"}},
            {"additionalProperties": {"type": "number"}},
        ),
        ({"type": "INTEGER", "enum": ["1", "2"]}, {"type": "integer", "enum": [1, 2]}),
        (
            {"type": "STRING", "enum": ["a"], "nullable": True},
            {"type": ["string", "null"], "enum": ["a", None]},
        ),
        (
            {"anyOf": [{"type": "STRING"}], "nullable": True},
            {"anyOf": [{"anyOf": [{"type": "string"}]}, {"type": "null"}]},
        ),
    ],
)
def test_geminis_schema_means_the_same_as_json_schema(given, meant):
    body = body_of(gemini(generationConfig={"responseSchema": given}))
    assert body["response_format"]["json_schema"]["schema"] == meant


def test_converses_schema_and_a_tools_examples_are_carried():
    wanted = {"type": "json_schema", "structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}}}
    body = body_of(converse(outputConfig={"textFormat": wanted}))
    assert body["response_format"]["json_schema"]["schema"] == SCHEMA
    body = body_of(anthropic(tools=[TOOL | {"input_examples": [{"city": "Oslo"}]}]))
    assert body["tools"][0]["function"]["parameters"]["examples"] == [{"city": "Oslo"}]


FAILED = {"type": "tool_result", "tool_use_id": "c", "content": "3", "is_error": True}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "c"}}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("line", "first"),
    [
        (anthropic(FAILED), {"role": "tool", "tool_call_id": "c", "content": "Error: 3"}),
        (
            converse(
                {"toolResult": {"toolUseId": "c", "content": [{"text": "3"}], "status": "error"}}
            ),
            {"role": "tool", "tool_call_id": "c", "content": "Error: 3"},
        ),
        (
            anthropic(DOCUMENT | {"title": "a", "context": "b"}),
            {"role": "user", "content": "a\n\nb\n\nc"},
        ),
        ({"modelInput": {"system": "Be brief.", "messages": HELLO}}, SYSTEM),
        ({"modelInput": {"system": [{"text": "Be brief."}], "messages": HELLO}}, SYSTEM),
        (gemini(contents=[{"role": "system", "parts": {"text": "Be brief."}}, *CONTENTS]), SYSTEM),
    ],
)
def test_all_that_a_message_says_is_sent(line, first):
    assert body_of(line)["messages"][0] == first


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (anthropic(DOCUMENT | {"citations": {"enabled": True}}), "messages.content.citations"),
        (anthropic({"type": "thinking", "thinking": "Hm"}, "Hello"), "thinking"),
        (anthropic(tools=[TOOL | {"defer_loading": True}]), "tools.defer_loading"),
        (converse({"reasoningContent": {"a": 1}}, {"text": "a"}), "reasoningContent"),
        (
            gemini({"text": "a", "mediaResolution": {"level": "LOW"}}),
            "contents.parts.mediaResolution",
        ),
        (
            gemini(tools={"functionDeclarations": [{"name": "f", "response": SCHEMA}]}),
            "tools.functionDeclarations.response",
        ),
    ],
)
def test_what_cannot_be_carried_is_refused_at_any_depth(line, name):
    record, _, _ = render(line)
    assert record.error_code == "bad_request" and f"{name}`" in record.error_message


GUARDRAIL = {"guardrailIdentifier": "g", "guardrailVersion": "1"}
HATE = {"category": "HARM_CATEGORY_HATE_SPEECH"}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (converse(guardrailConfig=GUARDRAIL), "guardrailConfig"),
        (converse(messages=HELLO, guardrail_config=GUARDRAIL), "guardrail_config"),
        *(
            (
                {"modelInput": body | {"amazon-bedrock-guardrailConfig": GUARDRAIL}},
                "guardrailConfig",
            )
            for body in ({"messages": HELLO}, {"prompt": "a"}, {"inputText": "a"})
        ),
        (converse(additionalModelRequestFields={"reasoning_config": "high"}), "reasoning_config"),
        (anthropic(thinking={"type": "enabled", "budget_tokens": 2048}), "thinking"),
        (anthropic(output_config={"effort": "low"}), "effort"),
        (gemini(safetySettings=[HATE | {"threshold": "BLOCK_ONLY_HIGH"}]), "safetySettings"),
        (gemini(generationConfig={"thinkingConfig": {"thinkingBudget": 9}}), "thinkingBudget"),
        (gemini({"text": "Hm", "thought": True}, {"text": "a"}), "thought"),
    ],
)
def test_a_line_is_not_sent_without_one_of_its_settings(line, name):
    record, _, _ = render(line)
    assert record.error_code == "bad_request" and name in record.error_message


@pytest.mark.parametrize(
    "line",
    [
        anthropic(metadata={"user_id": "7"}, service_tier="auto", thinking={"type": "disabled"}),
        converse(requestMetadata={"team": "a"}, guardrailConfig={}),
        gemini(labels={"team": "a"}, safetySettings=[HATE | {"threshold": "BLOCK_NONE"}]),
        gemini(generation_config={"thinking_config": {"thinking_budget": 0}}),
    ],
)
def test_what_asks_for_nothing_is_left_out(line):
    assert body_of(line) == {"messages": HELLO}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (gemini(cachedContent="caches/1"), "cachedContent"),
        (gemini(generationConfig={"responseMimeType": "application/xml"}), "application/xml"),
        (gemini({"functionResponse": {"name": "f", "response": {}, "parts": [{}]}}), "parts"),
        (anthropic(mcp_servers=[{"name": "a"}]), "mcp_servers"),
        (converse(promptVariables={"a": {"text": "b"}}), "promptVariables"),
        (converse(toolConfig={"tools": [{"systemTool": {"name": "web"}}]}), "systemTool"),
        ({"modelInput": {"prompt": "<|image|>What?", "images": ["AAAA"]}}, "images"),
        ({"modelInput": {"inputText": "a", "inputImage": "AAAA"}}, "inputImage"),
    ],
)
def test_a_line_is_not_sent_without_a_part_of_its_prompt(line, name):
    record, _, _ = render(line)
    assert record.error_code == "bad_request" and name in record.error_message
