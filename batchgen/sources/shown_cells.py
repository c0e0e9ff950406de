"""Turns a workbook's cell into text, as Excel shows it.

Dates, padded ids, currency signs and units follow the format. Unlike Excel, this rounds no number.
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
_MINUS = re.compile(r"[-(]")  # accountants put a negative amount in brackets
_UNIT_CHARACTER = re.compile(r"[^\s()+.-]")

_sections = functools.lru_cache(maxsize=1024)(sections)


class ShownNumber(str):
    """Prints as in `$1,234.50` or `25%`, and keeps its number for comparisons and sums."""

    number: float


def shown(value: Any, number_format: str | None) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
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
    match = _AMOUNT.fullmatch(text.strip())
    if not match:
        return None
    signs = match["before"] + match["after"]
    if not any(map(_is_currency_sign, signs)):
        return None
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", match["digits"]):  # the point may mark thousands
        return None
    magnitude = float(match["digits"].replace(",", ""))
    return -magnitude if _MINUS.search(signs) else magnitude


def _exact(value: float) -> Decimal:
    if isinstance(value, int):
        return Decimal(value)
    return Decimal(f"{value:.15g}").normalize()  # Excel keeps 15 digits


def _is_padded(tokens: list[str]) -> bool:
    return tokens.count("0") > 1 and {".", ",", "#", "E", "e", "%"}.isdisjoint(tokens)


def _padded(digits: str, tokens: list[str]) -> str:
    """Fills in a format such as 00000 or "T-"000-00. Its first 0 takes any extra digits."""
    places = tokens.count("0")
    digits = digits.zfill(places)
    first_length = len(digits) - places + 1
    filling = iter([digits[:first_length], *digits[first_length:]])
    return "".join(next(filling) if token == "0" else literal(token) for token in tokens)


def _with_unit(exact: Decimal, formats: list[list[str]]) -> str | None:
    """Returns the number with the currency sign or unit of its format, if that has one."""
    tokens = formats[0]
    if any(token.startswith(_CONDITIONS) for token in tokens):
        # Which section applies is not worked out. They share their currency, so only that is kept.
        printed = "".join(map(literal, tokens))
        signs = [char for char in printed if _is_currency_sign(char)]
        if not signs:
            return None
        plain_tokens = [signs[0], "#", ",", "0"]
        return _with_unit(exact, [plain_tokens])
    if "%" in tokens:
        return f"{(exact * 100).normalize():f}%"
    uses_negative_section = exact < 0 and len(formats) > 1 and bool(_digit_places(formats[1]))
    if uses_negative_section:
        tokens = formats[1]
    places = _digit_places(tokens)
    if not places:
        return None

    start = places[0]
    if start and tokens[start - 1] == ".":
        start -= 1
    end = places[-1] + 1
    number_tokens = tokens[start:end]
    magnitude = abs(exact)
    while end < len(tokens) and tokens[end] == ",":  # each stands for thousands, as in 0,"K"
        magnitude = (magnitude / 1000).normalize()
        end += 1
    before = "".join(map(literal, tokens[:start]))
    after = "".join(map(literal, tokens[end:]))
    if not _UNIT_CHARACTER.search(before + after):
        return None

    text = f"{before}{_digits(magnitude, number_tokens)}{after}".strip()
    shows_minus = uses_negative_section and _MINUS.search(before + after)
    if exact < 0 and not shows_minus:
        return f"-{text}"
    return text


def _digit_places(tokens: list[str]) -> list[int]:
    return [index for index, token in enumerate(tokens) if token.lower() in _PLACEHOLDERS]


def _digits(magnitude: Decimal, tokens: list[str]) -> str:
    """Writes every digit, with the format's commas, and at least its number of decimals."""
    grouping = "," if "," in tokens else ""
    whole, _, fraction = f"{magnitude:{grouping}f}".partition(".")
    if "." in tokens:
        min_decimals = tokens[tokens.index(".") :].count("0")
        fraction = fraction.ljust(min_decimals, "0")
    return f"{whole}.{fraction}" if fraction else whole


def _is_currency_sign(char: str) -> bool:
    return unicodedata.category(char) == "Sc"
