"""Generated input, so that the benchmarks run in any clone."""

import gzip
import json
import random
import string

SHAPES = ("docqa", "plain")
_WORDS = "river town market winter bridge letter garden engine harbor school north old".split()  # noqa: SIM905


def generate(shape, folder):
    """docqa: 24 documents with 8 questions each, shuffled. plain: 256 unrelated questions."""
    dice = random.Random(0)

    def text(words):
        return " ".join(dice.choices(_WORDS, k=words))

    if shape == "docqa":
        documents = [text(dice.randint(500, 1200)) for _ in range(24)]
        asks = [
            (f"{document}\n\nWhat follows {text(6)}?", 16)
            for document in documents
            for _ in range(8)
        ]
        dice.shuffle(asks)
    else:
        asks = [(f"Write a story about: {text(50)}", dice.randint(16, 256)) for _ in range(256)]
    path = folder / f"{shape}.jsonl"
    with path.open("w") as file:
        for number, (prompt, limit) in enumerate(asks):
            messages = [{"role": "user", "content": prompt}]
            body = {"messages": messages, "temperature": 0, "max_tokens": limit}
            line = {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions"}
            print(json.dumps(line | {"body": body}), file=file)
    return path


def short_records(folder, count, per_file=50_000, compressed=False):
    folder.mkdir(parents=True)
    for start in range(0, count, per_file):
        path = folder / f"{start:09}.jsonl"
        with (
            gzip.open(f"{path}.gz", "wt", compresslevel=1) if compressed else path.open("w") as file
        ):
            numbers = range(start, min(count, start + per_file))
            file.writelines(
                f'{{"id": "{n}", "prompt": "What is {n} in words?"}}\n' for n in numbers
            )
    return folder


def questions(folder, documents, count, length, shuffled):
    """Asks `count` questions about each document, in as many files. Its first line names it."""
    folder.mkdir(parents=True)
    dice = random.Random(0)
    words = [
        "".join(dice.choices(string.ascii_lowercase, k=dice.randint(2, 9))) for _ in range(5000)
    ]
    texts = [" ".join(dice.choices(words, k=length // 6))[:length] for _ in range(documents)]
    asks = [(question, number) for question in range(count) for number in range(documents)]
    if shuffled:
        dice.shuffle(asks)
    for part in range(count):
        with (folder / f"{part}.jsonl").open("w") as file:
            for question, number in asks[part * documents : (part + 1) * documents]:
                prompt = f"Document {number}\n{texts[number]}\n\nQuestion {question}?"
                print(json.dumps({"id": f"{number}-{question}", "prompt": prompt}), file=file)
    return folder
