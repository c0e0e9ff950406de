"""Keeps what a chain's driver tells other machines: a lease, and how the chain ended.

Both are in the first job's output. Each step's own folder knows nothing of the chain.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from batchgen.spec.paths import is_local
from batchgen.state import lease
from batchgen.state.output import Output


@dataclass(frozen=True)
class Ending:
    exit_code: int = 0
    error: str | None = None
    error_type: str = "BatchgenError"
    warning: str | None = None


@dataclass(frozen=True)
class Submission:
    """Records one `submit` of a chain. It is stored, so fields may only be added.

    It holds each step's lease number, which goes up whenever anyone runs that step.
    """

    leases_before: list[int]
    leases_after: list[int] | None = None
    ending: Ending | None = None


class StoredChain:
    def __init__(self, outputs: Sequence[Output]) -> None:
        self.outputs = outputs
        # Several chains may begin with one job, and run at the same time.
        self.home = outputs[0].of_chain(_key([output.url for output in outputs]))

    def lease_numbers(self) -> list[int]:
        holders = map(lease.latest_holder, self.outputs)
        return [holder.number if holder else 0 for holder in holders]

    def read(self, number: int) -> Submission | None:
        return self.home.read(self._url(number), Submission)

    def write(self, number: int, submission: Submission) -> None:
        self.home.storage.put(self._url(number), msgspec.json.encode(submission))

    def _url(self, number: int) -> str:
        """A submission is stored beside its lease, so that both are removed together."""
        return f"{self.home.leases}/{number:08}.submission"


def _key(urls: list[str]) -> str:
    """Uses relative paths, so that a machine which mounts the folders elsewhere agrees."""
    start = os.path.realpath(urls[0]) if is_local(urls[0]) else os.sep
    places = [
        os.path.relpath(os.path.realpath(url), start) if is_local(url) else url for url in urls
    ]
    return hashlib.sha256(json.dumps(places).encode()).hexdigest()[:16]
