"""Made-up tickets, and engines for both models of a cascade."""

import random
from collections import Counter

import numpy as np

from batchgen.engines import Engine
from batchgen.records import InvalidRecord
from tests.support.jobs import make_job, rows_of
from tests.support.server import WARM_UP, answer, prompt_of

LABELS = ["billing", "delivery", "account"]
PROMPT = "Topic? "


def tickets(count, first=0, labels=LABELS, weights=None):
    """A ticket's text names its label, and how clear it is, from 0 to 1."""
    dice = random.Random(first)
    return [
        {"id": f"t{n}", "body": f"{dice.choices(labels, weights)[0]} {dice.random():.6f} {n}"}
        for n in range(first, first + count)
    ]


def true_label(text):
    return text.removeprefix(PROMPT).split()[0]


def guess_of(text):
    """Returns a label and a score. The least clear fifth of the tickets get a random label."""
    label, clarity, number = text.removeprefix(PROMPT).split()[:3]
    if float(clarity) < 0.2:
        label = random.Random(number).choice(LABELS)
    return label, float(clarity)


def vector_of(text):
    label, clarity = guess_of(text)
    vector = np.array([clarity * (label == other) for other in LABELS] + [1 - clarity])
    return vector.tolist()


def cheap_answer(body, guess=guess_of):
    if "input" in body:
        return answer(body) | {"data": [{"embedding": vector_of(body["input"])}]}
    label, clarity = guess(prompt_of(body))
    shares = [{"label": label, "probability": 0.5 + clarity / 2}]
    return answer(body, label) | {"probabilities": shares}


def reply_to(body, guess=guess_of):
    if prompt_of(body) == WARM_UP:
        return answer(body, LABELS[0]) | {"probabilities": [{"label": "a", "probability": 1}]}
    if body["model"] == "small":
        return cheap_answer(body, guess)
    return answer(body, true_label(prompt_of(body)))


class Models:
    """Is called in place of an engine's class. `refuses(model, text)` makes a request fail."""

    def __init__(self, guess=guess_of, refuses=lambda model, text: False):
        self.sent = {"small": Counter(), "large": Counter()}
        self.starts = []
        self._guess = guess
        self._refuses = refuses

    def __call__(self, config):
        models = self

        class Answering(Engine):
            async def start(self):
                models.starts.append(config.model.name)

            async def send(self, request):
                text = prompt_of(request.body)
                assert request.body["model"] == config.model.name
                if text != WARM_UP:
                    models.sent[config.model.name][text] += 1
                    if models._refuses(config.model.name, text):
                        raise InvalidRecord("Refused.")
                return reply_to(request.body, models._guess)

        return Answering(config)


def cascade_job(folder, records, task="chat", request=None, cascade=None, **sections):
    request = {"prompt": PROMPT + "{{ body }}", "choices": LABELS} | (request or {})
    cascade = {"model": "small", "task": task} | (cascade or {})
    return make_job(folder, records, model="large", request=request, cascade=cascade, **sections)


def wrong_rows(rows):
    return [row for row in rows if f'"body":"{row["text"]} ' not in row["input"].replace(": ", ":")]


def assert_promise_kept(job, summary, records):
    rows = rows_of(job)
    assert [row["id"] for row in rows] == [record["id"] for record in records]
    labelled = [row for row in rows if row["status"] == "ok"]
    by_model = Counter(row["model"] for row in labelled)
    assert (summary.cascade.main, summary.cascade.cheap) == (by_model["large"], by_model["small"])
    assert summary.cascade.main + summary.cascade.cheap == summary.records.ok
    wrong = wrong_rows(labelled)
    assert {row["model"] for row in wrong} <= {"small"}
    assert len(wrong) <= 0.05 * len(labelled)
    return rows
