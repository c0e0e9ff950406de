"""Decides when an answer equals the right one: values as values, and labels as people read them."""

import decimal
import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from batchgen import jsontext
from batchgen.requests import python_repr

# A leading zero marks a code, such as 007, which is not the number 7.
_NUMBER = re.compile(
    r"""[-+]?
        (?: (?: 0 | [1-9][0-9]* | [1-9][0-9]{0,2}(?:,[0-9]{3})+ ) (?:\.[0-9]+)? | \.[0-9]+ )
        (?: e[-+]?[0-9]{1,4} )?""",
    re.VERBOSE,
)
_TIME = re.compile(r"\d{4}-\d\d-\d\d(?:[t ]\d\d:\d\d.*)?")
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_PUNCTUATION = ("Pi", "Pf", "Po")  # Unicode's quotation marks, and its other punctuation
_BRACKETS = ("Ps", "Pe")
# These tell labels apart: C# from C, 5% from 5, and the grade A* from A. So do + and -.
_PART_OF_A_LABEL = "#%\u2030&@/\\*"
_EMPHASIS = "*_"


def comparable(value: Any) -> str:
    """Returns a text that two values share exactly if they match."""
    return jsontext.dumps(_normal(value))


def _normal(value: Any, depth: int = 0) -> Any:
    """Lists keep their order. An object's keys do not, and one that is null counts as absent."""
    if value is None:
        return ""
    if isinstance(value, list):
        return [_normal(item, depth + 1) for item in value]
    if isinstance(value, dict):
        present = [key for key in value if value[key] is not None]
        return {
            _folded(key): _normal(value[key], depth + 1) for key in sorted(present, key=_folded)
        }
    text = jsontext.as_text(value)
    unquoted = _without_marks(text, _PUNCTUATION)
    if unquoted.startswith(("[", "{")) and depth < jsontext.MAX_DEPTH:
        with suppress(ValueError):  # a table holds a list as text
            return _normal(python_repr.parse(unquoted), depth + 1)
    text = _folded(text)
    label = _without_marks(text, _PUNCTUATION + _BRACKETS) or text
    return _as_number(label) or _as_time(label) or label


def _folded(text: str) -> str:
    folded = unicodedata.normalize("NFD", text).casefold()
    return " ".join(unicodedata.normalize("NFC", folded).split())


def _without_marks(text: str, categories: tuple[str, ...]) -> str:
    """Takes space, emphasis and the marks of these Unicode categories off both ends."""

    def is_mark(char: str) -> bool:
        if char.isspace() or char == "`":
            return True
        return unicodedata.category(char) in categories and char not in _PART_OF_A_LABEL

    start = 0
    end = len(text)
    while start < end:
        first = text[start]
        last = text[end - 1]
        is_decimal_point = first == "." and text[start + 1 : start + 2].isdigit()
        if is_mark(last):
            end -= 1
        elif is_mark(first) and not is_decimal_point:
            start += 1
        elif first == last and first in _EMPHASIS:
            start += 1
            end -= 1
        else:
            break
    return text[start:end]


def _as_number(label: str) -> str | None:
    label = label.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(label):
        return None
    number = decimal.Decimal(label.replace(",", ""))
    return str(number.normalize(_EXACT)) if number else "0"


def _as_time(label: str) -> str | None:
    if _TIME.fullmatch(label):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(label.upper())
            return (time.astimezone(UTC) if time.tzinfo else time).isoformat()
    return None
