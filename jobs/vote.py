"""Takes the best of five votes, and stops as soon as three agree."""

import asyncio
from collections import Counter

import batchgen


async def decide(record: dict, model: batchgen.Model):
    prompt = f"Review: {record['review']}\nIs this review positive or negative?"
    votes: Counter[str] = Counter()
    while missing := 3 - max(votes.values(), default=0):
        draws = (model.chat(prompt, choices=["Positive", "Negative"]) for _ in range(missing))
        votes.update(reply.text for reply in await asyncio.gather(*draws))
    return {"label": votes.most_common(1)[0][0], "votes": votes.total()}
