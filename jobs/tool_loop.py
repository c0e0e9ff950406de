"""Lets the model call a tool until it has its answer."""

import json

import batchgen

PARCELS = {"1001": "delivered on Monday", "1002": "held at customs"}
TRACK = {
    "name": "track",
    "description": "Says where a parcel is.",
    "parameters": {"type": "object", "properties": {"number": {"type": "string"}}},
}


def track(arguments: str) -> str:
    """The arguments come from the model, so they are only looked up, and never run."""
    return PARCELS.get(str(json.loads(arguments).get("number")), "unknown")


async def answer(record: dict, model: batchgen.Model):
    messages = [{"role": "user", "content": record["question"]}]
    for _ in range(5):
        reply = await model.chat(messages, tools=[{"type": "function", "function": TRACK}])
        if not reply.tool_calls:
            return reply.text
        messages.append(reply.message)
        for call in reply.tool_calls:
            found = await model.run(track, call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": found})
    raise RuntimeError("The model kept calling tools.")
