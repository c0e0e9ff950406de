"""Spots a typed row of totals or of units, which would be paid for as if it were a record.

Only a row that lacks a field of the job's is doubted. It is `invalid`, and so never lost unseen.
"""

import re
from collections.abc import Mapping

from batchgen.sources.base import OpenFile
from batchgen.sources.names import normal

_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.I)
_NUMBER = re.compile(r"\W*\d[\d\W]*")
_UNIT = re.compile(r"[$€£¥%]|[(\[][^\d\s]{1,8}[)\]]|usd|eur|gbp|[kcm]?[mg]|m?s|min|h|°[cf]", re.I)
_IDS = ("id", "custom_id")


def doubt_about(file: OpenFile, fields: Mapping[str, str | None], *, is_first: bool) -> str | None:
    """Returns why a row is not run, if it is in doubt. A job with a `where` decides for itself."""
    if file.spec.where or all(fields.values()):
        return None
    filled = [text.strip() for text in fields.values() if text and text.strip()]
    if len(filled) > 1 and _TOTAL.fullmatch(filled[0]) and all(map(_NUMBER.fullmatch, filled[1:])):
        kind = "totals"
    elif is_first and filled and all(map(_UNIT.fullmatch, filled)):
        kind = "units"
    else:
        return None
    blank = {normal(name) for name, text in fields.items() if not text}
    if not blank & file.wanted.difference(_IDS):
        return None
    return (
        f"This looks like a row of {kind}, and not a record. "
        "Delete it, or say which rows to run with input.where."
    )
