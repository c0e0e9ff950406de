"""Counts result rows. Each part carries its own counts, so a summary reads no rows."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import msgspec

from batchgen.records import Result
from batchgen.state.documents import Selection


@dataclass(frozen=True)
class Example:
    id: str
    source: str
    row: int
    message: str


@dataclass(slots=True)
class Tally:
    ok: int = 0
    invalid: int = 0
    failed: int = 0
    truncated: int = 0
    refused: int = 0  # the invalid rows that the engine itself refused
    deduplicated: int = 0
    cheap: int = 0  # the `ok` rows that a cascade's cheap model labelled
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cut_by_context: int = 0  # the truncated rows that the context cut
    failed_by_limit: int = 0  # the rows that failed with an answer that max_tokens cut
    failed_by_context: int = 0  # the rows that failed with an answer that the context cut
    longest_cut: int = 0  # the tokens of the longest answer that max_tokens cut
    cut_tokens: int = 0  # the tokens of all the answers that max_tokens cut
    errors: dict[str, int] = field(default_factory=dict)
    examples: dict[str, Example] = field(default_factory=dict)

    @property
    def records(self) -> int:
        return self.ok + self.invalid + self.failed

    def selected_by(self, selection: Selection) -> int:
        """Returns how many of the rows a retry with this selection runs again."""
        count = self.failed
        if selection.truncated:
            count += self.truncated
        if selection.invalid:
            count += self.refused
        return count

    def count(self, results: Collection[Result]) -> None:
        """Adds only the results' statuses and tokens, which is all that progress shows."""
        for result in results:
            if result.status == "ok":
                self.ok += 1
            elif result.status == "invalid":
                self.invalid += 1
            else:
                self.failed += 1
            if not result.deduplicated:
                self.prompt_tokens += result.prompt_tokens or 0
                self.completion_tokens += result.completion_tokens or 0
                self.cached_tokens += result.cached_tokens or 0

    def add(self, other: "Tally") -> None:
        for name in _SUMMED_FIELDS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.longest_cut = max(self.longest_cut, other.longest_cut)
        if other.errors:
            self.errors = dict(Counter(self.errors) + Counter(other.errors))
            self.examples = other.examples | self.examples

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total


_SUMMED_FIELDS = [
    name for name, type_ in Tally.__annotations__.items() if type_ is int and name != "longest_cut"
]


class PartInfo(msgspec.Struct, frozen=True):
    """Holds what a part says of itself, in its Parquet footer."""

    snapshot: int = msgspec.field(name="plan")  # the latest snapshot whose drops it reflects
    round: int  # the latest round applied to it
    tally: Tally
    size: int = 0  # of its rows in memory, or 0 if that is not known
    lineage: str = ""  # a random id, made when it is first written and kept when it is rewritten
    removed: bytes = b""  # a bitmap of the rows dropped from it, by the positions they first had
    discarded: Tally | None = None  # the errors of its round, where a row kept its earlier answer
    version: str = ""  # of the stored file; filled in on reading
