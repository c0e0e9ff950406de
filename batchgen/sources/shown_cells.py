"""Turns a workbook's cell into the text that Excel shows, as far as that tells what it is.

Dates and padded ids follow their format. No digit of a number is rounded away.
"""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

# Excel shows these as the reader's country does, so they are given in ISO 8601.
_LOCAL_FORMATS = ("mm-dd-yy", "m/d/yy h:mm", "general")
_TOKEN = re.compile(r'"[^"]*"|\\.|\[[^]]*\]|[_*].|am/pm|y+|m+|d+|h+|s+|.', re.I | re.S)
_PARTS = {
    "yy": "%y",
    "yyyy": "%Y",
    "mmm": "%b",
    "mmmm": "%B",
    "ddd": "%a",
    "dddd": "%A",
    "m": "%-m",
    "mm": "%m",
    "d": "%-d",
    "dd": "%d",
    "s": "%-S",
    "ss": "%S",
    "am/pm": "%p",
}


def shown(value: Any, number_format: str | None) -> str:
    pattern = (number_format or "General").partition(";")[0]
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, date | time):
        return _moment(value, pattern)
    return _number(value, _TOKEN.findall(pattern))


def _moment(value: date | time, pattern: str) -> str:
    if pattern.lower() in _LOCAL_FORMATS:
        is_day = isinstance(value, datetime) and value.time() == time()
        return str(value)[:10] if is_day else str(value)
    tokens = _TOKEN.findall(pattern)
    lowered = [token.lower() for token in tokens]
    hour = "I" if "am/pm" in lowered else "H"
    parts = _PARTS | {"h": f"%-{hour}", "hh": f"%{hour}"}
    letters = [(at, token[0]) for at, token in enumerate(lowered) if token in parts]
    for n, (at, _) in enumerate(letters):  # beside hours or seconds, an m is minutes
        before, after = (
            letters[n - 1][1] if n else "",
            "".join(c for _, c in letters[n + 1 : n + 2]),
        )
        if lowered[at] in ("m", "mm") and (before == "h" or after == "s"):
            lowered[at] = "minutes"
    parts["minutes"] = "%M"
    pairs = zip(tokens, lowered, strict=True)
    return "".join(value.strftime(parts[k]) if k in parts else _literal(t) for t, k in pairs)


def _number(value: float, tokens: list[str]) -> str:
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # as Excel keeps it
    if "%" in tokens:
        return f"{(exact * 100).normalize():f}%"
    digits = f"{exact.normalize():f}" if isinstance(value, float) else str(value)
    is_padded = tokens.count("0") > 1 and not {*tokens} & {".", ",", "#", "E", "e"}
    if not (is_padded and digits.isdigit()):
        return digits
    # As in 00000 or "T-"000-00. The first place takes the digits that are left over.
    digits = digits.zfill(count := tokens.count("0"))
    filling = iter([digits[: len(digits) - count + 1], *digits[len(digits) - count + 1 :]])
    return "".join(next(filling) if token == "0" else _literal(token) for token in tokens)


def _literal(token: str) -> str:
    if token[0] in "[_*":
        return ""
    return token[1:-1] if token[0] == '"' else token[-1] if token[0] == "\\" else token
