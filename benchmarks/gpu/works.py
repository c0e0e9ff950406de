"""The kinds of work that are compared, and input of their shapes for any clone."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from tests.support.offline import CHAT_MODEL

_DOCUMENTS = 200  # more than the simulated 8B's cache holds
_QUESTIONS = 16
_URLS = {"embed": "/v1/embeddings", "rerank": "/v1/score"}
_LABELS = ["billing", "delivery", "account", "other"]
_SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": _LABELS}},
    "required": ["label"],
    "additionalProperties": False,
}
_LONG = {"max_tokens": 3900}
_JSON = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}}


@dataclass(frozen=True)
class Work:
    input: str
    size: str  # of the simulated model
    params: dict[str, Any] = field(default_factory=dict)  # set on every request
    files: int = 1  # that batchgen's input is cut into
    records: int | None = None  # by default
    median_answer: int | None = None  # of simulated answers that end by themselves
    request: dict[str, Any] = field(default_factory=dict)  # that section of batchgen's job
    rivals: tuple[str, ...] | None = None  # where only some can do the work


WORKS = {
    "classify": Work("classify", "1B"),
    "embed": Work("embed", "110M"),
    "rerank": Work("rerank", "110M", rivals=("LLM", "run_batch")),
    "generate": Work("generate", "1B"),
    "generate-8b": Work("generate", "8B", records=3000),
    "reasoning": Work("generate", "8B", _LONG, records=1200, median_answer=1000),
    "reasoning-24gb": Work("generate", "8B in 24 GB", _LONG, records=600, median_answer=500),
    "choices": Work("classify", "1B", {"structured_outputs": {"choice": _LABELS}, "max_tokens": 9}),
    # No peer has this built in. `LLM` is given the requests that weigh every label in full.
    "probabilities": Work(
        "classify",
        "1B",
        {"weighed_labels": _LABELS},
        records=5000,
        request={"choices": _LABELS, "probabilities": True},
        rivals=("LLM",),
    ),
    "schema": Work("classify", "1B", {"response_format": _JSON, "max_tokens": 24}),
    "docqa": Work("docqa", "8B", files=_QUESTIONS),
}


def requests(work: Work, model: str, inputs: Path | None) -> list[dict[str, Any]]:
    """The work's batch lines, from `inputs/<its input>.jsonl` if there is such a folder."""
    if inputs:
        with (inputs / f"{work.input}.jsonl").open() as file:
            bodies = [json.loads(line)["body"] for line in file]
    else:
        bodies = _generated(work.input)
    url = _URLS.get(work.input, "/v1/chat/completions")
    changes = work.params | {"model": model}
    return [
        {"custom_id": str(number), "method": "POST", "url": url, "body": body | changes}
        for number, body in enumerate(bodies)
    ]


def common_words() -> dict[str, int]:
    """Returns English words from a tokenizer's vocabulary, each with its token."""
    vocabulary = json.loads(Path(hf_hub_download(CHAT_MODEL, "vocab.json")).read_text())
    return {t[1:]: n for t, n in vocabulary.items() if n < 9000 and t[0] == "Ġ" and t.isalpha()}


def _generated(shape: str) -> list[dict[str, Any]]:
    words, dice = list(common_words()), random.Random(0)

    def text(length: int) -> str:
        return " ".join(dice.choices(words, k=length))

    def question() -> str:
        return f"{dice.randrange(10**9)} {text(dice.randint(25, 85))}?"

    def chat(limit: int, *system: dict[str, str]) -> dict[str, Any]:
        messages = [*system, {"role": "user", "content": question()}]
        return {"messages": messages, "temperature": 0, "max_tokens": limit}

    if shape == "embed":
        return [{"input": question()} for _ in range(20_000)]
    if shape == "rerank":  # a hundred passages for each query
        queries = [f"{text(dice.randint(5, 12))}?" for _ in range(200)]
        return [{"text_1": query, "text_2": question()} for query in queries for _ in range(100)]
    if shape == "docqa":  # every document's first question, then every second one, and so on
        reports = [f"Report {dice.randrange(10**9)}\n{text(3000)}" for _ in range(_DOCUMENTS)]
        asks = (
            f"{report}\n\nQuestion: {text(18)}?" for _ in range(_QUESTIONS) for report in reports
        )
        return [chat(8) | {"messages": [{"role": "user", "content": ask}]} for ask in asks]
    if shape == "generate":
        return [chat(dice.choice([64, 128, 256, 512])) for _ in range(6000)]
    system = {"role": "system", "content": f"You label support tickets. {text(280)}."}
    return [chat(4, system) for _ in range(20_000)]
