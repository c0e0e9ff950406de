"""Defines the plain sums that `plan` keeps."""

from dataclasses import dataclass, fields


@dataclass
class Totals:
    windows: int = 0  # that hold any record
    records: int = 0
    identical: int = 0  # records whose request an earlier one of their window has
    other_models: int = 0
    recordings: int = 0
    bytes: int = 0  # of the requests

    # These need a tokenizer.
    chars: int = 0
    tokens: int = 0
    shared_tokens: int = 0  # that would come from the cache
    new_tokens: int = 0  # that would be computed
    with_images: int = 0
    too_long: int = 0

    # The most that the requests can take, at one try each.
    max_prompt_tokens: int = 0
    max_completion_tokens: int = 0
    unbounded: int = 0  # requests whose answers may be of any length

    # The records that a cascade's cheap model may label, and the bytes of their texts.
    cheap_records: int = 0
    cheap_bytes: int = 0

    def add(self, other: "Totals") -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))
