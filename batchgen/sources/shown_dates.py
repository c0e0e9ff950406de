"""Turns a date, a time or a duration into the text that its format shows.

Where that depends on the reader's country, or a token is not known, the text is ISO 8601.
A *key* here is a format's token in lower case.
"""

import re
from datetime import date, datetime, time, timedelta

from batchgen.sources.number_formats import literal

# Excel shows these as the reader's country does.
LOCAL_DATE = "mm-dd-yy"
_LOCAL_FORMATS = (LOCAL_DATE, "m/d/yy h:mm", "general")

_CALENDAR_PARTS = {
    "y": "%y",
    "yy": "%y",
    "yyy": "%Y",
    "yyyy": "%Y",
    "m": "%-m",
    "mm": "%m",
    "mmm": "%b",
    "mmmm": "%B",
    "d": "%-d",
    "dd": "%d",
    "ddd": "%a",
    "dddd": "%A",
}
_NAMED_PARTS = {"mmm", "mmmm", "ddd", "dddd", "am/pm", "a/p"}
# `n` stands for an `m` that means minutes.
_CLOCK_PARTS = {"n": "%-M", "nn": "%M", "s": "%-S", "ss": "%S", "am/pm": "%p"}
_24_HOURS = {"h": "%-H", "hh": "%H"}
_12_HOURS = {"h": "%-I", "hh": "%I"}
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}

_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_DATE_TOKEN = re.compile(r"\[?(y+|m+|d+|h+|s+)\]?|[aeg]")
# As in [$-409] or [$-en-us]. A leading 01 in a longer code only names the usual calendar.
_LOCALE = re.compile(r"\[\$-(?:0*1(?=[0-9a-f]{4}))?0*([^]]*)\]")
_SYSTEM_LOCALES = ("f800", "f400")  # the reader's own long date, and time
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]")
_MAX_FRACTION_DIGITS = 3


def is_date(tokens: list[str]) -> bool:
    keys = [token.lower() for token in tokens]
    for key in keys:
        if key in ("#", "0", "?", "general"):
            return False
        if _DATE_TOKEN.fullmatch(key):
            return "#" not in keys and "general" not in keys and _has_no_number(keys)
    return False


def _has_no_number(keys: list[str]) -> bool:
    """The only digits in a date's format are those of a fraction of a second."""
    if "0" not in keys:
        return True
    before_first_digit = keys[keys.index("0") - 1]
    return before_first_digit in (".", ",")


def is_duration(tokens: list[str]) -> bool:
    return any(_ELAPSED.fullmatch(token.lower()) for token in tokens)


def shown_date(value: date | time | timedelta, tokens: list[str]) -> str:
    keys = _with_minutes([token.lower() for token in tokens])
    is_local = "".join(tokens).lower() in _LOCAL_FORMATS
    lacks_day = isinstance(value, time | timedelta) and bool(_CALENDAR_PARTS.keys() & keys)
    if is_local or lacks_day or not all(_is_known(key, keys) for key in keys):
        return _iso(value)
    if isinstance(value, timedelta) and value < timedelta(0):
        return "-" + shown_date(-value, tokens)

    moment = _rounded(_as_datetime(value), digits=keys.count("0"))
    fraction = iter(f"{moment.microsecond:06}")
    has_am_pm = "am/pm" in keys or "a/p" in keys
    hours = _12_HOURS if has_am_pm else _24_HOURS
    parts = _CALENDAR_PARTS | _CLOCK_PARTS | hours
    texts = []
    for token, key in zip(tokens, keys, strict=True):
        if key in parts:
            texts.append(moment.strftime(parts[key]))
        elif elapsed := _ELAPSED.fullmatch(key):
            letters = elapsed[1]
            count = (moment - datetime.min).total_seconds() // _SECONDS_IN[letters[0]]
            texts.append(str(int(count)).zfill(len(letters)))
        elif key == "mmmmm":  # the month's first letter
            texts.append(moment.strftime("%b")[0])
        elif key == "a/p":
            am, pm = token.split("/")
            texts.append(am if moment.hour < 12 else pm)
        elif key == "0":
            texts.append(next(fraction))
        else:
            texts.append(literal(token))
    return "".join(texts).strip()


def _with_minutes(keys: list[str]) -> list[str]:
    """Writes `n` for each `m` that means minutes, as one does after hours or before seconds."""
    indexes = [index for index, key in enumerate(keys) if _DATE_TOKEN.fullmatch(key)]
    letters = [keys[index].lstrip("[")[0] for index in indexes]
    letters_before = ["", *letters[:-1]]
    letters_after = [*letters[1:], ""]
    new_keys = ["?" if key == "n" else key for key in keys]  # a format's own `n` is not known
    for index, before, after in zip(indexes, letters_before, letters_after, strict=False):
        if keys[index] in ("m", "mm") and (before == "h" or after == "s"):
            new_keys[index] = "n" * len(keys[index])
    return new_keys


def _is_known(key: str, keys: list[str]) -> bool:
    if key in _CALENDAR_PARTS or key in _CLOCK_PARTS or key in ("h", "hh", "mmmmm", "a/p"):
        return True
    if key == "0":
        return keys.count("0") <= _MAX_FRACTION_DIGITS
    if locale := _LOCALE.fullmatch(key):
        return _prints_as_english(locale[1], has_names=bool(_NAMED_PARTS & set(keys)))
    if key.startswith("["):
        return bool(_ELAPSED.fullmatch(key) or _COLOUR.fullmatch(key))
    if key.startswith(('"', "\\", "_", "*")):
        return True
    may_be_code = key == "?" or (key.isascii() and key.isalnum())
    return len(key) == 1 and not may_be_code


def _prints_as_english(locale: str, has_names: bool) -> bool:
    """A locale is a tag such as `en-us`, or a hexadecimal code. Longer codes choose a calendar."""
    if re.fullmatch(r"[0-9a-f]{1,4}", locale) and locale not in _SYSTEM_LOCALES:
        return locale.endswith("09") or not has_names  # each code for English ends so
    if re.fullmatch(r"[a-z]{2}-[a-z]{2}", locale):
        return locale.startswith("en") or not has_names
    return False


def _as_datetime(value: date | time | timedelta) -> datetime:
    if isinstance(value, datetime):
        return value
    if isinstance(value, date):
        return datetime.combine(value, time())
    if isinstance(value, time):
        return datetime.combine(date.min, value)
    return datetime.min + value


def _rounded(moment: datetime, digits: int) -> datetime:
    """Rounds to so many digits of a second."""
    unit = 10 ** (6 - digits)  # in microseconds
    microseconds = (moment.microsecond + unit // 2) // unit * unit
    return moment.replace(microsecond=0) + timedelta(microseconds=microseconds)


def _iso(value: date | time | timedelta) -> str:
    if isinstance(value, timedelta):
        return shown_date(value, ["[h]", ":", "mm", ":", "ss"])
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, datetime | time) and value.microsecond:
        return str(value).removesuffix("000")
    return str(value)
