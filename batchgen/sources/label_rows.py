"""Spots a typed row of totals or of units, which would be paid for as if it were a record.

Such a row counts only if it leaves blank a field that the job uses. It then becomes `invalid`, and
is not dropped, so that a wrong guess shows.
"""

import re
from collections.abc import Mapping

from batchgen.sources.base import OpenFile
from batchgen.sources.names import normal

_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.I)
_NUMBER = re.compile(r"\W*\d[\d\W]*")
_UNIT = re.compile(r"[$€£¥%]|[(\[][^\d\s]{1,8}[)\]]|usd|eur|gbp|[kcm]?[mg]|m?s|min|h|°[cf]", re.I)
_ID_FIELDS = ("id", "custom_id")


def label_row_problem(
    file: OpenFile, fields: Mapping[str, str | None], *, is_first: bool
) -> str | None:
    """Returns why a row is invalid, if it looks like totals or units.

    A job with a `where` picks its own rows, so none is refused.
    """
    if file.spec.where or all(fields.values()):
        return None
    filled = [text.strip() for text in fields.values() if text and text.strip()]
    if len(filled) > 1 and _TOTAL.fullmatch(filled[0]) and all(map(_NUMBER.fullmatch, filled[1:])):
        kind = "totals"
    elif is_first and filled and all(map(_UNIT.fullmatch, filled)):
        kind = "units"
    else:
        return None
    blank_fields = {normal(name) for name, text in fields.items() if not text}
    used_fields = file.wanted.difference(_ID_FIELDS)
    if blank_fields.isdisjoint(used_fields):
        return None
    return (
        f"This looks like a row of {kind}, and not a record. "
        "Delete it, or say which rows to run with input.where."
    )
