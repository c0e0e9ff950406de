"""Defines what a cascade stores. Like those in `documents.py`, these classes are the stored format.

The records that one run adds to the job go through three documents, each created once: an audit,
its cut and its labelling. So no kill can make the job draw again, or choose between two cuts.
"""

from dataclasses import dataclass, field
from typing import Literal, TypeVar

from batchgen.spec.job import CascadeSpec
from batchgen.state.documents import JobState
from batchgen.state.output import Output

CheapTask = Literal["embedding", "chat"]


@dataclass(frozen=True)
class Audit:
    """Fixes which records the main model is asked about, before it has answered any."""

    number: int  # of the latest snapshot whose records it covers
    task: CheapTask
    revision: str | None  # the cheap model's commit
    salt: str
    # The records that the cheap model may label: by the task's name, a bitmap of their positions.
    members: dict[str, bytes]
    training_rate: float  # the chance that a record is one that the classifier learns from
    audit_rate: float  # the chance that any other is audited; 0 if there are too few to gain


@dataclass(frozen=True)
class LabelTest:
    audited: int  # the audited records that the main model gave this label
    missed: int  # those of them that lie before the cut, with another label from the cheap model
    is_tested: bool  # there are enough of them to prove the label's recall


@dataclass(frozen=True)
class Cut:
    """Says which records the cheap model labels: those that it is surer of than of this one."""

    number: int
    # The first audited record that fails a test. Both are None if there is none.
    score: float | None = None
    tiebreak: float | None = None
    why_not: str | None = None  # if it is set, the cheap model labels nothing
    trained: int = 0
    audited: int = 0
    labels: dict[str, LabelTest] = field(default_factory=dict)


@dataclass(frozen=True)
class Answered:
    """Counts the answers that a labelling has put into one task's journal."""

    main: int
    cheap: int


@dataclass(frozen=True)
class Labelling:
    """Says that the journals have all that the cut allows. The main model answers the rest."""

    number: int
    tasks: dict[str, Answered] = field(default_factory=dict)
    # What the main model was spared, by the mean of its answers so far.
    saved_prompt_tokens: int = 0
    saved_completion_tokens: int = 0


Numbered = TypeVar("Numbered", Audit, Cut, Labelling)


@dataclass
class Cascade:
    """Holds a job's settings for its cascade, and the documents by their numbers."""

    spec: CascadeSpec  # with no `engine`
    choices: list[str]
    audits: dict[int, Audit]
    cuts: dict[int, Cut]
    labellings: dict[int, Labelling]

    @property
    def open_audits(self) -> list[Audit]:
        return [audit for number, audit in self.audits.items() if number not in self.labellings]


def read_cascade(output: Output, state: JobState | None) -> Cascade | None:
    if state is None or "cascade.model" not in state.settings:
        return None
    settings = {
        key.removeprefix("cascade."): value
        for key, value in state.settings.items()
        if key.startswith("cascade.")
    }
    return Cascade(
        spec=CascadeSpec(**settings),
        choices=list(dict.fromkeys(state.settings["request.choices"])),
        audits=_read_by_number(output, output.audits, Audit),
        cuts=_read_by_number(output, output.cuts, Cut),
        labellings=_read_by_number(output, output.labellings, Labelling),
    )


def store_once(output: Output, folder: str, document: Numbered) -> Numbered:
    """Returns the stored document, which is another run's if that one came first."""
    return output.create_once(f"{folder}/{document.number:06}.json", document)


def work_folder(output: Output, number: int) -> str:
    """Returns where an audit keeps both models' answers, until its labelling is stored."""
    return f"{output.cascade_work}/{number:06}"


def cheap_folder(output: Output, number: int) -> str:
    return f"{work_folder(output, number)}/cheap"


def sample_folder(output: Output, number: int) -> str:
    """Returns where the main model's answers go, for the training and for the audit."""
    return f"{work_folder(output, number)}/sample"


def has_main_answers(output: Output) -> bool:
    numbers = [int(name) for name in output.storage.children(output.cascade_work)]
    return any(output.storage.files(sample_folder(output, number)) for number in numbers)


def _read_by_number(output: Output, folder: str, kind: type[Numbered]) -> dict[int, Numbered]:
    return {document.number: document for document in output.read_all(folder, kind)}
