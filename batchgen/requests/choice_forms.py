"""Asks for one of a request's `choices` in the forms that servers other than vLLM's take."""

from abc import ABC, abstractmethod

from batchgen import jsontext
from batchgen.jsontext import JsonObject
from batchgen.records import LENGTH_KEYS
from batchgen.requests.constraints import Schema

_CHOICE_FIELDS = ("structured_outputs", "guided_choice")
_GRAMMAR_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
# For the quotes, braces and white space around a label.
_JSON_TOKENS = 24
_KEY = "label"


class ChoiceForm(ABC):
    @abstractmethod
    def ask(self, body: JsonObject, choices: list[str]) -> JsonObject:
        """Returns the body with its choices in this form."""

    def label_in(self, text: str) -> str:
        """Returns the bare label, or the text as it is if it holds none."""
        return text


class AsGrammar(ChoiceForm):
    """llama.cpp's form. The model writes the bare label, as it does on vLLM."""

    def ask(self, body: JsonObject, choices: list[str]) -> JsonObject:
        literals = [f'"{choice.translate(_GRAMMAR_ESCAPES)}"' for choice in choices]
        return _without_choices(body) | {"grammar": "root ::= " + " | ".join(literals)}


class AsJsonString(ChoiceForm):
    def schema(self, label: JsonObject) -> JsonObject:
        """Returns the whole answer's schema, given the label's."""
        return label

    def ask(self, body: JsonObject, choices: list[str]) -> JsonObject:
        asked = _without_choices(body)
        asked.pop("stop", None)  # it would cut the JSON
        for key in LENGTH_KEYS:
            if type(asked.get(key)) is int:
                asked[key] += _JSON_TOKENS
        schema = self.schema({"type": "string", "enum": choices})
        wrapper = {"name": "answer", "strict": True, "schema": schema}
        return asked | {"response_format": {"type": "json_schema", "json_schema": wrapper}}

    def label_in(self, text: str) -> str:
        found = Schema(self.schema({"type": "string"})).find(text, None, {})
        if found.violation:
            return text
        value = jsontext.parse(found.text)
        return str(value[_KEY] if isinstance(value, dict) else value)


class AsJsonObject(AsJsonString):
    """OpenAI takes a schema only for an object."""

    def schema(self, label: JsonObject) -> JsonObject:
        return {
            "type": "object",
            "properties": {_KEY: label},
            "required": [_KEY],
            "additionalProperties": False,
        }


# Those that cost the fewest tokens come first.
CHOICE_FORMS = (AsGrammar(), AsJsonString(), AsJsonObject())


def _without_choices(body: JsonObject) -> JsonObject:
    return {name: value for name, value in body.items() if name not in _CHOICE_FIELDS}
