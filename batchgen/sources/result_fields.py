"""Turns a result row into the fields that a later job, or an export's filter, sees."""

from contextlib import suppress
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject

# With no `input.keep`, a later job keeps these columns, and leaves out the bookkeeping.
CARRIED = ("id", "input", "text", "texts", "answer", "score", "probabilities")


class Inherited(JsonObject):
    """Holds a job's kept fields, and behind them those of every job before it."""

    def __init__(self, own: JsonObject) -> None:
        earlier = own.get("input")
        if isinstance(earlier, dict):
            earlier = Inherited(earlier)
            super().__init__(earlier | own, input=earlier)
        else:
            super().__init__(own)
        self.own = own


def fields_of(row: JsonObject) -> JsonObject:
    text = row["text"]
    texts = row["texts"] or ([] if text is None else [text])
    answers = list(map(_answer, texts))
    return row | {
        "input": Inherited(jsontext.parse(row["input"])),
        "texts": texts or None,
        "answer": answers[0] if answers else None,
        "answers": answers if any(one is not None for one in answers) else None,
    }


def _answer(text: str | None) -> Any:
    if text and text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return jsontext.parse(text)
    return None
