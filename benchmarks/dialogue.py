"""The program of the `turns` benchmark."""

import asyncio


async def tool(seconds, result):
    await asyncio.sleep(seconds)
    return result


async def talk(record, model):
    messages = [{"role": "user", "content": record["texts"][0]}]
    for seconds, text in zip(record["waits"], record["texts"][1:], strict=True):
        messages.append((await model.chat(messages)).message)
        messages.append({"role": "user", "content": await model.run(tool, seconds, text)})
    return (await model.chat(messages)).text
