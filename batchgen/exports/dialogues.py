"""Finds the whole dialogue in a row: the one that a program returned, or `--messages` names."""

from typing import Any

from batchgen import jsontext
from batchgen.exports.columns import Columns
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.render.condition import Condition
from batchgen.render.template import Template
from batchgen.requests.kinds import KINDS
from batchgen.sources.names import lookup

_OPTION = "--messages"


def from_program(fields: JsonObject) -> JsonObject:
    """Returns the chat that the program returned, or else its only request and reply.

    If it made several requests, only the program knows which of them were the chat.
    """
    returned = fields["answers"][0] if fields["answers"] else None
    last_request = jsontext.parse(fields["response"])
    if _is_list_of_turns(returned):
        returned = {"messages": returned}
    if isinstance(returned, dict) and returned.get("messages") is not None:
        turns = _turns(returned["messages"])
        calls_tools = any(turn.get("tool_calls") for turn in turns)
        offered_tools = last_request.get("tools") if calls_tools else None
        return _chat(turns, returned.get("tools", offered_tools))
    if last_request["calls"] > 1:
        raise InvalidRecord(
            f"Its program made {last_request['calls']:,} requests, and returned no `messages`. "
            'Have it return the turns to train on, as in {"messages": [...]}.'
        )
    return _chat(last_request["messages"], last_request.get("tools"))


def has_truncated_reply(fields: JsonObject, replies: list[JsonObject]) -> bool:
    """Tells whether a program's last reply was cut short, and is among the `replies`."""
    last_request = jsontext.parse(fields["response"])
    if not last_request.get("cut"):
        return False
    truncated_text = _text_of(last_request["messages"][-1])
    return truncated_text in map(_text_of, replies)


class FromExpression:
    """Takes the turns from where `--messages` says, and any `tools` from beside them."""

    def __init__(self, expression: str, columns: Columns) -> None:
        paths = Condition(expression, _OPTION).paths
        # `input.NAME` also finds a key of what the step before returned, which may be any key.
        has_earlier_answer = columns.is_chained and "answer" in columns.names_inside["input"]
        for path in sorted(paths):
            if not (has_earlier_answer and path[0] == "input"):
                columns.require_field(_OPTION, path)
        self._template = Template("{{ (" + expression + ") | tojson }}", _OPTION)
        parent, dot, name = expression.strip().rpartition(".")
        self._tools_field = f"{parent}{dot}tools" if name == "messages" else None

    def __call__(self, fields: JsonObject) -> JsonObject:
        earlier_answer = fields["input"].get("answer")
        if isinstance(earlier_answer, dict):
            fields = fields | {"input": earlier_answer | fields["input"]}
        turns = _turns(jsontext.parse(self._template.render(fields)))
        tools = lookup(fields, self._tools_field) if self._tools_field else None
        return _chat(turns, tools)


def _is_list_of_turns(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in value)


def _turns(value: Any) -> list[JsonObject]:
    return list(KINDS["chat"].prompt_of_body(value))


def _chat(turns: list[JsonObject], tools: Any) -> JsonObject:
    if tools and isinstance(tools, list):
        return {"messages": turns, "tools": tools}
    return {"messages": turns}


def _text_of(turn: JsonObject) -> str:
    return jsontext.as_text(turn["content"] or "").strip()
