"""Turns a workbook's cell into the text that Excel shows, as far as that tells what it is.

Dates, padded ids, currency signs and units follow the format. No digit of a number is rounded away.
"""

import functools
import re
import unicodedata
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from batchgen.sources.number_formats import literal, sections
from batchgen.sources.shown_dates import shown_date

_PLACEHOLDERS = ("0", "#", "?", "general")
_CONDITIONS = ("[<", "[>", "[=")
_AMOUNT = re.compile(
    r"(?P<before>[^\d.,]{0,6})(?P<digits>(\d{1,3}(,\d{3})+|\d+)(\.\d+)?)(?P<after>[^\w.,]{0,4})"
)

_sections = functools.lru_cache(maxsize=1024)(sections)


class ShownNumber(str):
    """Prints as in `$1,234.50` or `25%`, and keeps its number for comparisons and sums."""

    number: float


def shown(value: Any, number_format: str | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    formats = _sections(number_format or "General")
    if isinstance(value, date | time | timedelta):
        return shown_date(value, formats[0])

    exact = _exact(value)
    digits = f"{exact:f}"
    if _is_padded(formats[0]) and digits.isdigit():
        return _padded(digits, formats[0])
    if text := _with_unit(exact, formats):
        number = ShownNumber(text)
        number.number = value if isinstance(value, int) else float(exact)
        return number
    return digits


def amount_in(text: str) -> float | None:
    """Reads back an amount such as `-$1,234.50` or `(12.50 €)` from its text alone."""
    found = _AMOUNT.fullmatch(text.strip())
    if not found or not any(map(_is_currency_sign, found["before"] + found["after"])):
        return None
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", found["digits"]):  # the point may mark thousands
        return None
    size = float(found["digits"].replace(",", ""))
    return -size if re.search(r"[-(]", found["before"] + found["after"]) else size


def _exact(value: float) -> Decimal:
    if isinstance(value, int):
        return Decimal(value)
    return Decimal(f"{value:.15g}").normalize()  # Excel keeps 15 digits


def _is_padded(tokens: list[str]) -> bool:
    return tokens.count("0") > 1 and not {*tokens} & {".", ",", "#", "E", "e", "%"}


def _padded(digits: str, tokens: list[str]) -> str:
    """As in 00000 or "T-"000-00. The first place takes the digits that are left over."""
    places = tokens.count("0")
    digits = digits.zfill(places)
    first = len(digits) - places + 1
    filling = iter([digits[:first], *digits[first:]])
    return "".join(next(filling) if token == "0" else literal(token) for token in tokens)


def _with_unit(exact: Decimal, formats: list[list[str]]) -> str | None:
    """Returns the number with the currency sign or unit of its format, if that has one."""
    tokens = formats[0]
    if any(token.startswith(_CONDITIONS) for token in tokens):
        # Which section applies is not worked out, but they share their currency.
        signs = [char for char in "".join(map(literal, tokens)) if _is_currency_sign(char)]
        return _with_unit(exact, [[signs[0], "#", ",", "0"]]) if signs else None
    if "%" in tokens:
        return f"{(exact * 100).normalize():f}%"
    if exact < 0 and len(formats) > 1 and _places(formats[1]):
        tokens = formats[1]
    if not (places := _places(tokens)):
        return None

    start = places[0]
    if start and tokens[start - 1] == ".":
        start -= 1
    end = places[-1] + 1
    size = abs(exact)
    body = tokens[start:end]
    while end < len(tokens) and tokens[end] == ",":  # each stands for thousands, as in 0,"K"
        size = (size / 1000).normalize()
        end += 1
    before = "".join(map(literal, tokens[:start]))
    after = "".join(map(literal, tokens[end:]))
    if not re.search(r"[^\s()+.-]", before + after):
        return None

    text = f"{before}{_digits(size, body)}{after}".strip()
    shows_minus = tokens is not formats[0] and re.search(r"[-(]", before + after)
    return f"-{text}" if exact < 0 and not shows_minus else text


def _places(tokens: list[str]) -> list[int]:
    return [at for at, token in enumerate(tokens) if token.lower() in _PLACEHOLDERS]


def _digits(size: Decimal, body: list[str]) -> str:
    grouping = "," if "," in body else ""
    whole, _, fraction = f"{size:{grouping}f}".partition(".")
    if "." in body:
        fraction = fraction.ljust(body[body.index(".") :].count("0"), "0")
    return f"{whole}.{fraction}" if fraction else whole


def _is_currency_sign(char: str) -> bool:
    return unicodedata.category(char) == "Sc"
