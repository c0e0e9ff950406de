"""Checks each answer with code, and asks again if it is wrong."""

import batchgen


def problem_with(text: str, most_words: int) -> str | None:
    words = len(text.split())
    return f"That has {words} words. Use at most {most_words}." if words > most_words else None


async def attempt(record: dict, model: batchgen.Model):
    messages = [{"role": "user", "content": f"Answer in one short sentence. {record['question']}"}]
    for tries in range(1, 4):
        reply = await model.chat(messages)
        problem = await model.run(problem_with, reply.text, 25)
        if problem is None and reply.finish_reason == "stop":
            # The chat to train on has only the answer that passed.
            return {"passed": True, "tries": tries, "messages": [messages[0], reply.message]}
        messages += [reply.message, {"role": "user", "content": problem or "Be shorter."}]
    return {"passed": False, "tries": 3}
