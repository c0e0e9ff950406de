"""Defines what `plan` reports."""

from dataclasses import dataclass

from pydantic import BaseModel

from batchgen.planning.field_order import TemplateAdvice
from batchgen.results.histogram import Bucket
from batchgen.sources.registry import named_format
from batchgen.state.cascade import CheapTask
from batchgen.state.documents import Order

MAX_EXAMPLES = 5


@dataclass(frozen=True)
class Spot:
    """Names a record of the input, with a remark about it."""

    source: str
    line: int  # from 1; in a workbook, the row of the sheet
    id: str
    message: str


def place_text(source: str, line: int) -> str:
    if named_format(source) == "xlsx":
        return f"row {line} of {source}"
    return f"{source}:{line}"


@dataclass(frozen=True)
class CascadePlan:
    """Says what a cascade will do. How much it saves is known only after its audit."""

    model: str
    task: CheapTask | None  # None if only its server can tell
    records: int  # that the cheap model may label
    sampled: int  # that the main model answers first; 0 if there are too few records to gain


class PlanReport(BaseModel):
    """Holds what `batchgen plan` found. Token figures are None if no tokenizer could be had."""

    files: int
    records: int
    invalid: int
    errors: dict[str, int]
    invalid_examples: list[Spot]
    duplicate_ids: int
    duplicate_id_examples: list[Spot]
    identical_requests: int
    prompt_tokens: int | None
    longest_prompt: int | None
    prompt_lengths: list[Bucket]
    max_model_len: int | None
    too_long: int | None
    too_long_examples: list[Spot]
    prefix_saving: float | None
    suggested_max_model_len: int | None
    unreadable: list[str]
    warnings: list[str]
    order: Order = "window"
    order_saving: float | None = None  # the share of what windows would compute that `job` saves
    template_advice: TemplateAdvice | None = None
    # The most that the job can spend, at one try for each record. None if an answer has no bound.
    most_tokens: int | None = None
    most_cost: float | None = None  # by `engine.price_per_million_tokens`
    cascade: CascadePlan | None = None
    calls_server: bool = False  # if so, the context's length is set on the server
