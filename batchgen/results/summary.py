"""Defines the summary, which `summary.json` holds and `status --json` prints."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from batchgen.state.documents import Order
from batchgen.state.tally import Example

State = Literal["running", "succeeded", "completed_with_errors", "interrupted"]
Cause = Literal["engine", "host_cpu", "reading", "storage", "program"]
SideStage = Literal["cheap", "audit"]

# The exit code of a job that has a result for every record, of which too many are not `ok`.
TOO_MANY_NOT_OK = 3


def state_after(exit_code: int) -> State:
    if exit_code == 0:
        return "succeeded"
    if exit_code == TOO_MANY_NOT_OK:
        return "completed_with_errors"
    return "interrupted"


@dataclass(frozen=True)
class ReplicaStatus:
    """Its counts are since the replica started."""

    id: str
    node: str = ""
    pid: int = 0
    gpus: float = 0
    gpu_ids: list[str] = field(default_factory=list)
    state: str = "starting"
    in_flight: int = 0
    records: int = 0
    failures: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    restarts: int = 0
    first_request_at: float | None = None
    last_answer_at: float | None = None
    direct: int = 0
    served: int = 0
    recomputed_tokens: int = 0
    limited_s: dict[Cause, float] = field(default_factory=dict)
    trouble: str | None = None
    is_throttled: bool = False


@dataclass(frozen=True)
class ErrorExample(Example):
    """Names one record that has an error. `row` counts the file's records from 0."""

    sheet_row: int | None = None  # in a workbook, as the sheet numbers it


class _Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Records(_Model):
    total: int = 0
    """Grows until `input_fully_read`."""
    ok: int = 0
    invalid: int = 0
    failed: int = 0
    pending: int = 0
    """Not in `results/` yet; while the job runs, not answered yet."""
    truncated: int = 0
    """`ok`, but cut at `max_tokens` or by the context."""
    deduplicated: int = 0
    failed_upstream: int = 0
    """Rows of the job that is this one's input which are not `ok`."""
    cut_upstream: int = 0
    """Answers of that job which were cut short, and are left out."""
    without_items: int = 0
    """Input records that have no row, because their `input.each` list is empty."""
    repeated_ids: int = 0
    """Records whose id another has too, less the first of each. Counted when a job ends.

    The rows that come from one record of a chain's first input count as one record.
    """
    by_earlier_code: int = 0
    """Rows that the program made before its code was last changed. Counted when a job ends."""


class Sync(_Model):
    """Counts what `--sync-input` did. An edited record is run, and its old row is dropped."""

    kept: int
    """Records that needed no new answer."""
    run: int
    dropped: int
    """Rows of records that were changed or removed."""


class Cuts(_Model):
    """Says what cut answers short. A part that has no such counts is left out."""

    by_context: int = 0
    """Of `records.truncated`, those that a larger `max_tokens` would not help."""
    failed_by_limit: int = 0
    """Those that are `bad_output` because `max_tokens` cut them."""
    failed_by_context: int = 0
    longest: int = 0
    """The tokens of the longest answer that `max_tokens` cut."""
    tokens: int = 0
    """The tokens of all the answers that ran to `max_tokens`."""


class Tokens(_Model):
    prompt: int = 0
    completion: int = 0
    cached: int = 0


class Spent(_Model):
    """Counts every try of every run and round, where `tokens` counts only the rows' own."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    estimated_tokens: int = 0
    """Of those two, the ones that no engine reported: tries that were cut off, and kills."""
    failed_records: int = 0
    """How often a record that was sent did not end `ok`."""
    cheap_tokens: int = 0
    """Of the prompt and completion tokens, those of a cascade's cheap model."""


class LimitForecast(_Model):
    """Names a limit that the job will reach before its end, at its recent pace."""

    key: str
    """Under `limits`, such as `max_cost`."""
    limit: float
    needed: float
    """About what the whole job would use, with all that it has used so far."""
    share_done: float
    """About what share of the records will be done by then; in a retry, of the rows it runs."""
    time_left_s: float
    """Until the limit is reached."""
    stage: SideStage | None = None
    """The stage of a cascade in which that will be. `needed` and `share_done` then go only to its
    end, because the work after it is not known yet.
    """


class Paths(_Model):
    """Counts how many records reached vLLM each way, in the latest run that had work to do."""

    direct: int = 0
    serving: int = 0
    """Through vLLM's serving code."""


class Bottleneck(_Model):
    """Names what limits the job: of late while it runs, and afterwards over its latest run."""

    cause: Cause
    share: float
    """Of the replicas' time."""
    advice: str


class Stage(_Model):
    """Says how far the ordering of a whole job has come."""

    name: Literal["reading", "merging"]
    share_done: float
    time_left_s: float | None = None
    """In this stage."""


class Ordering(_Model):
    """Says how the files that were added last are ordered."""

    mode: Order
    saving: float | None = None
    """The share of the prompt text that windows would compute, and `job` does not."""
    is_estimate: bool = True
    """The saving is from a sample, and not counted."""
    stage: Stage | None = None


class LabelAudit(_Model):
    audited: int
    """The audited records that the main model gave this label."""
    recall: float | None
    """The share of them that would have had it if they had not been audited."""
    tested: bool
    """There were enough of them to prove the `promised` recall."""
    promised: float


class SideProgress(_Model):
    """Says how far the cheap model has come with all records, or the main one with its sample."""

    name: SideStage
    done: int
    total: int


class CascadeSummary(_Model):
    model: str
    """The cheap model."""
    agreement: float
    confidence: float
    main: int
    """The `ok` rows that the main model labelled."""
    cheap: int
    """The other `ok` rows."""
    audits: int
    """New input has an audit of its own. The figures below are the sums."""
    audited: int
    trained: int
    labels: dict[str, LabelAudit]
    reason: str | None = None
    """Why the main model was given all the records that were added last."""
    saved_tokens: int = 0
    """An estimate of what the main model would have used for the `cheap` rows."""
    saved_cost: float | None = None
    """Those tokens at `engine.price_per_million_tokens`, less all that the cheap model cost."""
    stage: SideProgress | None = None
    """Only while the job runs."""


class Timings(_Model):
    started_at: datetime
    """When the job's first run began."""
    updated_at: datetime
    finished_at: datetime | None = None
    elapsed_s: float = 0
    """Over all runs that had work to do."""
    first_request_at: datetime | None = None
    """In the latest run that had work to do."""
    last_answer_at: datetime | None = None
    records_per_s: float | None = None
    """Of late while the job runs; afterwards, over its latest run."""
    tokens_per_s: float | None = None
    time_left_s: float | None = None


class RoundSummary(_Model):
    round: int
    truncated: bool
    invalid: bool
    params: dict[str, Any]
    where: str | None = None
    fresh: bool = False
    records: int
    pending: int


class Summary(_Model):
    """Describes the state of a batchgen job."""

    name: str
    state: State
    exit_code: int | None = None
    activity: str | None = None
    """What a running job is doing or waiting for."""
    trouble: str | None = None
    """Why many of a running job's tries fail or are turned away."""
    error: str | None = None
    """Why the latest run did not finish."""
    output: str
    model: str
    model_revision: str | None = None
    has_program: bool = False
    is_served: bool = False
    """It is a batch of `batchgen serve`."""
    records: Records = Records()
    cuts: Cuts = Cuts()
    input_fully_read: bool = False
    skipped_files: int = 0
    """Files under `input.path` that are hidden, or of a kind that holds no records."""
    kept_answers: int = 0
    """Records of changed input that the latest run did not have to send again."""
    sync: Sync | None = None
    """Only after a run with `--sync-input` that did not resume an unfinished job."""
    cascade: CascadeSummary | None = None
    errors: dict[str, int] = {}
    """A count for each error code."""
    error_examples: dict[str, ErrorExample] = {}
    """Once a job has ended, an example from a workbook has its row of the sheet, `sheet_row`."""
    tokens: Tokens = Tokens()
    cache_hit_rate: float | None = None
    recomputed_tokens: int = 0
    """Computed again because vLLM's cache was full, in the latest run that had work to do."""
    ordering: Ordering | None = None
    paths: Paths | None = None
    bottleneck: Bottleneck | None = None
    warnings: list[str] = []
    timings: Timings
    rounds: list[RoundSummary] = []
    replicas: list[ReplicaStatus] = []
    engine_restarts: int = 0
    """In the latest run that had work to do."""
    spent: Spent = Spent()
    gpu_hours: float = 0
    cost: float | None = None
    """Of `spent` and `gpu_hours`, at the latest run's prices."""
    limit_forecasts: list[LimitForecast] = []
    """The earliest is first. Once the run has ended, only a limit that stopped it is here."""
    engines: list[dict[str, str]] = []
    """The settings of each engine that has answered, earliest first."""
    versions: dict[str, str] = {}
    ray_job_id: str | None = None
    address: str | None = None
    """The `--address` of the latest run."""

    @property
    def is_retrying(self) -> bool:
        """Tells whether a retry has rows left to run."""
        return bool(self.rounds and self.rounds[-1].pending)

    @property
    def side_progress(self) -> SideProgress | None:
        """Returns None unless one of a cascade's side passes is running."""
        return self.cascade.stage if self.cascade else None

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)
