"""Defines what a conversion gives, and the limits that it keeps to."""

from typing import NamedTuple

MAX_CPU_SECONDS = 60
MAX_MEMORY_BYTES = 2 << 30
MAX_PAGES = 5000


class Converted(NamedTuple):
    text: str = ""
    scanned_pages: tuple[int, ...] = ()  # from 1
    problem: str | None = None  # why there is no text
