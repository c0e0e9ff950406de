"""Handles `{% raw %}` marks, which work in the plain text of `request.system` too."""

import re

_RAW = re.compile(r"\{%[-+]?\s*raw\s*[-+]?%\}(.*?)\{%[-+]?\s*endraw\s*[-+]?%\}", re.DOTALL)


def without_raw_tags(text: str) -> str:
    """Removes the marks, and keeps the text between them."""
    return _RAW.sub(r"\1", text)


def unmarked(text: str) -> str:
    """Returns the text outside the marks. A NUL keeps what was before and after them apart."""
    return _RAW.sub("\0", text)
