"""Turns a date, a time or a duration into the text that its format shows.

Where that depends on the reader's country, or a token is not known, the text is ISO 8601.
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
_LOCALE = re.compile(r"\[\$-(?:0*1(?=[0-9a-f]{4}))?0*([^]]*)\]")
_SYSTEM_LOCALES = ("f800", "f400")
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
    return "0" not in keys or keys[keys.index("0") - 1] in (".", ",")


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

    digits = keys.count("0")
    moment = _rounded(_as_datetime(value), digits)
    fraction = iter(f"{moment.microsecond:06}")
    hours = _12_HOURS if "am/pm" in keys or "a/p" in keys else _24_HOURS
    parts = _CALENDAR_PARTS | _CLOCK_PARTS | hours
    texts = []
    for token, key in zip(tokens, keys, strict=True):
        if key in parts:
            texts.append(moment.strftime(parts[key]))
        elif elapsed := _ELAPSED.fullmatch(key):
            count = (moment - datetime.min).total_seconds() // _SECONDS_IN[key[1]]
            texts.append(str(int(count)).zfill(len(elapsed[1])))
        elif key == "mmmmm":
            texts.append(moment.strftime("%b")[0])
        elif key == "a/p":
            texts.append(token[0] if moment.hour < 12 else token[2])
        elif key == "0":
            texts.append(next(fraction))
        else:
            texts.append(literal(token))
    return "".join(texts).strip()


def _with_minutes(keys: list[str]) -> list[str]:
    """After hours or before seconds, an `m` means minutes."""
    places = [at for at, key in enumerate(keys) if _DATE_TOKEN.fullmatch(key)]
    letters = ["", *(keys[at].lstrip("[")[0] for at in places), ""]
    found = ["?" if key == "n" else key for key in keys]  # a format's own `n` is not known
    for n, at in enumerate(places, 1):
        if keys[at] in ("m", "mm") and (letters[n - 1] == "h" or letters[n + 1] == "s"):
            found[at] = "n" * len(keys[at])
    return found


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
    return len(key) == 1 and key != "?" and not (key.isascii() and key.isalnum())


def _prints_as_english(locale: str, has_names: bool) -> bool:
    """A locale is a tag such as `en-us`, or a hexadecimal code. Longer codes choose a calendar."""
    if re.fullmatch(r"[0-9a-f]{1,4}", locale) and locale not in _SYSTEM_LOCALES:
        return locale.endswith("09") or not has_names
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
    step = 10 ** (6 - digits)
    microseconds = (moment.microsecond + step // 2) // step * step
    return moment.replace(microsecond=0) + timedelta(microseconds=microseconds)


def _iso(value: date | time | timedelta) -> str:
    if isinstance(value, timedelta):
        return shown_date(value, ["[h]", ":", "mm", ":", "ss"])
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, datetime | time) and value.microsecond:
        return str(value).removesuffix("000")
    return str(value)
