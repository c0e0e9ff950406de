"""Finds what a job's text marks as literal. `request.system` takes a template's own marks."""

import re

_RAW = re.compile(r"\{%[-+]?\s*raw\s*[-+]?%\}(.*?)\{%[-+]?\s*endraw\s*[-+]?%\}", re.DOTALL)


def without_marks(text: str) -> str:
    return _RAW.sub(r"\1", text)


def unmarked(text: str) -> str:
    """Returns the text that is not between `{% raw %}` and `{% endraw %}`."""
    return _RAW.sub("\0", text)
