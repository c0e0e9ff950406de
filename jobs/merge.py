"""Summarises each piece of a long document, and then the summaries."""

import asyncio

import batchgen


async def summarise(record: dict, model: batchgen.Model):
    pieces = model.split(record["text"], tokens=32, overlap=4)
    replies = await asyncio.gather(*(model.chat(f"Summarise:\n{piece}") for piece in pieces))
    if len(replies) == 1:
        return replies[0].text
    notes = "\n".join(f"- {reply.text}" for reply in replies)
    return (await model.chat(f"Merge these notes into one summary:\n{notes}")).text
