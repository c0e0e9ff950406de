"""Turns a result row into the fields that a later job, or an export's filter, sees."""

from contextlib import suppress
from typing import Any

from batchgen import jsontext
from batchgen.jsontext import JsonObject

# With no `input.keep`, a later job keeps these columns, and leaves out the bookkeeping.
CARRIED = ("id", "input", "text", "texts", "answer", "score", "probabilities")


class Inherited(JsonObject):
    """Holds a job's kept fields, and those of every job before it. A later job's field wins."""

    def __init__(self, own: JsonObject) -> None:
        earlier = own.get("input")
        if isinstance(earlier, dict):
            earlier = Inherited(earlier)
            super().__init__(earlier | own, input=earlier)
        else:
            super().__init__(own)
        self.own = own  # only what this job kept


def fields_of(row: JsonObject) -> JsonObject:
    if row["texts"]:
        texts = row["texts"]
    elif row["text"] is not None:
        texts = [row["text"]]
    else:
        texts = []
    answers = list(map(_parsed_answer, texts))
    has_answers = any(answer is not None for answer in answers)
    return row | {
        "input": Inherited(jsontext.parse(row["input"])),
        "texts": texts or None,
        "answer": answers[0] if answers else None,
        "answers": answers if has_answers else None,
    }


def _parsed_answer(text: str | None) -> Any:
    """Returns the JSON object or list that the text spells, or else None."""
    if text and text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return jsontext.parse(text)
    return None
