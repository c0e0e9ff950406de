"""Turns the cheap model's answers into a label and a score for each record, and finds the cut.

A task's guesses are stored once. Another machine's arithmetic could move a score across the cut.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchgen import jsontext
from batchgen.cascade import promise
from batchgen.cascade.audit import AuditedTask, Check, for_each, with_positions
from batchgen.cascade.classifier import Classifier
from batchgen.cascade.promise import NO_LABEL, Findings
from batchgen.errors import StorageError
from batchgen.records import Status
from batchgen.spec.job import Job
from batchgen.state import parts, tables
from batchgen.state.cascade import Audit, Cut, cheap_folder, work_folder
from batchgen.state.output import Output

# The guesses have this column beside those of a journal's entry. Higher is surer.
SURENESS = "sureness"


def judge(job: Job, output: Output, audit: Audit, tasks: list[AuditedTask], check: Check) -> Cut:
    """Both models must have answered. It stores every task's guesses, and returns the cut."""
    assert job.cascade
    guesser = _Guesser(job, output)
    classifier = None
    trained = 0
    if audit.task == "embedding":
        vectors, labels = _training_set(for_each(guesser.examples_in, tasks, check))
        trained = len(labels)
        if not trained:
            why_not = "none of the records for training had both a label and an embedding"
            return Cut(audit.number, why_not=why_not)
        classifier = Classifier(vectors, labels)

    def findings_in(task: AuditedTask) -> Findings:
        guesser.store_guesses(task, classifier)
        return guesser.findings_in(task)

    by_task = for_each(findings_in, tasks, check)
    found = Findings(
        main_labels=np.concatenate([findings.main_labels for findings in by_task]),
        cheap_labels=np.concatenate([findings.cheap_labels for findings in by_task]),
        scores=np.concatenate([findings.scores for findings in by_task]),
        tiebreaks=np.concatenate([findings.tiebreaks for findings in by_task]),
    )
    records = sum(task.member_count for task in tasks)
    choices = guesser.choices
    cut = promise.find_cut(audit.number, job.cascade, choices, found, records, audit.audit_rate)
    if guesser.first_error and (found.cheap_labels == NO_LABEL).mean() > 0.5:
        why = f"the cheap model failed most records, as in: {guesser.first_error}"
        cut = replace(cut, why_not=why if cut.why_not else None)
    return replace(cut, trained=trained)


def read_guesses(output: Output, task: AuditedTask) -> pa.Table:
    """Returns the row that each record gets if its cheap label stands. Failures are left out."""
    url = _guesses_url(output, task)
    data = output.storage.read(url)
    if data is None:
        raise StorageError(f"{url} is missing. Restore it, or choose a new output.path.")
    return tables.from_bytes(data)


class _Guesser:
    def __init__(self, job: Job, output: Output) -> None:
        assert job.cascade
        self._output = output
        self._cheap_model = job.cascade.model
        self._request = job.request
        self.choices = list(dict.fromkeys(job.request.choices or ()))
        self.first_error: str | None = None  # of the cheap model

    def examples_in(self, task: AuditedTask) -> list[tuple[np.ndarray, int]]:
        """Returns the vector and the main model's label of each record for training."""
        is_training = task.draw().is_training
        if not is_training.any():
            return []
        labels = self._labels_by_position(task, task.sample_answers(self._output))
        is_example = is_training & (labels != NO_LABEL)
        answers = self._cheap_answers(task)
        answers = answers.filter(is_example[answers["position"].to_numpy()])
        vectors = answers["embedding"].to_numpy()
        return list(zip(vectors, labels[answers["position"].to_numpy()], strict=True))

    def store_guesses(self, task: AuditedTask, classifier: Classifier | None) -> None:
        url = _guesses_url(self._output, task)
        if self._output.storage.stat(url):
            return
        answers = self._cheap_answers(task)
        if classifier:
            guesses = self._classified(answers, classifier)
        else:
            guesses = answers.append_column(SURENESS, answers["score"])
            if not self._request.probabilities:
                guesses = tables.with_columns(guesses, {"score": None, "probabilities": None})
        guesses = tables.with_columns(guesses, {"model": self._cheap_model})
        self._output.storage.create(url, tables.to_bytes(guesses))

    def findings_in(self, task: AuditedTask) -> Findings:
        draw = task.draw()
        guesses = read_guesses(self._output, task)
        scores = np.zeros(task.ref.records)
        scores[guesses["position"].to_numpy()] = guesses[SURENESS].to_numpy()
        main_labels = self._labels_by_position(task, task.sample_answers(self._output))
        return Findings(
            main_labels=main_labels[draw.is_audited],
            cheap_labels=self._labels_by_position(task, guesses)[draw.is_audited],
            scores=scores[draw.is_audited],
            tiebreaks=draw.tiebreaks[draw.is_audited],
        )

    def _cheap_answers(self, task: AuditedTask) -> pa.Table:
        side_output = self._output.of_side_pass(cheap_folder(self._output, task.audit.number))
        rows = parts.read_rows(side_output, task.ref.name)
        errors = rows["error_message"].drop_null()
        if len(errors) and self.first_error is None:
            self.first_error = errors[0].as_py().rstrip(".")
        return with_positions(rows.filter(parts.is_status(rows, Status.OK)))

    def _classified(self, answers: pa.Table, classifier: Classifier) -> pa.Table:
        """Makes each embedding's row look as if the model had answered with the label."""
        lengths = pc.list_value_length(answers["embedding"])
        answers = answers.filter(pc.equal(lengths, classifier.dimensions))
        values = pc.list_flatten(answers["embedding"]).to_numpy()
        labels, scores = classifier.guess(values.reshape(-1, classifier.dimensions))
        responses = [self._response(label) for label in self.choices]
        columns = {
            "text": pa.array(self.choices).take(labels),
            "response": pa.array(responses).take(labels),
            "finish_reason": "stop",
            "completion_tokens": 0,
            "embedding": None,
        }
        guesses = tables.with_columns(answers, columns)
        return guesses.append_column(SURENESS, pa.array(scores, pa.float64()))

    def _response(self, label: str) -> str:
        choice: jsontext.JsonObject = {"index": 0, "finish_reason": "stop"}
        if self._request.task == "chat":
            kind = "chat.completion"
            choice["message"] = {"role": "assistant", "content": label}
        else:
            kind = "text_completion"
            choice["text"] = label
        return jsontext.dumps({"object": kind, "model": self._cheap_model, "choices": [choice]})

    def _labels_by_position(self, task: AuditedTask, answers: pa.Table) -> np.ndarray:
        """Returns an index into `choices` for each record, or NO_LABEL if it has no `ok` answer."""
        answers = answers.filter(parts.is_status(answers, Status.OK))
        choices = pa.array(self.choices)
        exact = pc.index_in(answers["text"], choices)
        trimmed = pc.index_in(pc.utf8_trim_whitespace(answers["text"]), choices)
        indexes = pc.coalesce(exact, trimmed).fill_null(NO_LABEL)
        labels = np.full(task.ref.records, NO_LABEL)
        labels[answers["position"].to_numpy()] = indexes.to_numpy()
        return labels


def _training_set(by_task: list[list[tuple[np.ndarray, int]]]) -> tuple[np.ndarray, np.ndarray]:
    """A server may have changed its model on the way. The first vector's length then decides."""
    examples = [example for examples in by_task for example in examples]
    vectors: list[np.ndarray] = []
    labels = []
    for vector, label in examples:
        if not vectors or len(vector) == len(vectors[0]):
            vectors.append(vector)
            labels.append(label)
    return np.array(vectors), np.array(labels)


def _guesses_url(output: Output, task: AuditedTask) -> str:
    return f"{work_folder(output, task.audit.number)}/guesses/{task.ref.name}.arrow"
