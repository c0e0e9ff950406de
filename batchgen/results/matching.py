"""Decides whether an answer matches a gold label: values as values, labels as people read them."""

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
# This context never rounds.
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_PUNCTUATION = ("Pi", "Pf", "Po")  # Unicode's quotation marks, and its other punctuation
_BRACKETS = ("Ps", "Pe")
# These tell labels apart: C# from C, 5% from 5, and the grade A* from A. So do + and -.
_PART_OF_A_LABEL = "#%\u2030&@/\\*"
_EMPHASIS = "*_"


def comparable(value: Any) -> str:
    """Returns a text that two values share exactly if they match."""
    return jsontext.dumps(_normalized(value))


def _normalized(value: Any, depth: int = 0) -> Any:
    """A list's order counts. The order of an object's keys does not, and a null is as if absent."""
    if value is None:
        return ""
    if isinstance(value, list):
        return [_normalized(item, depth + 1) for item in value]
    if isinstance(value, dict):
        keys = [key for key in value if value[key] is not None]
        keys.sort(key=_folded)
        return {_folded(key): _normalized(value[key], depth + 1) for key in keys}
    text = jsontext.as_text(value)
    unquoted = _without_marks(text, _PUNCTUATION)
    if unquoted.startswith(("[", "{")) and depth < jsontext.MAX_DEPTH:
        with suppress(ValueError):  # a table holds a list as text
            return _normalized(python_repr.parse(unquoted), depth + 1)
    text = _folded(text)
    label = _without_marks(text, _PUNCTUATION + _BRACKETS)
    if not label:  # it is nothing but marks, such as `?` or `:)`
        label = text
    return _as_number(label) or _as_time(label) or label


def _folded(text: str) -> str:
    """Evens out case, white space, and the two ways in which Unicode writes an accent."""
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
    if number == 0:
        return "0"  # and never "-0"
    return str(number.normalize(_EXACT))


def _as_time(label: str) -> str | None:
    if not _TIME.fullmatch(label):
        return None
    try:
        time = datetime.fromisoformat(label.upper())
        if time.tzinfo:
            time = time.astimezone(UTC)
    except (ValueError, OverflowError):
        return None
    return time.isoformat()
