"""Jobs that read one another, and an engine that notes what it is sent."""

import json

import yaml

import batchgen
from batchgen.engines import Engine, TryAgain
from tests.support.jobs import rows_of
from tests.support.server import WARM_UP, answer, prompt_of

VERDICT = {"type": "object", "properties": {"score": {"type": "integer"}}, "required": ["score"]}


def step_file(folder, name, source, prompt, *, each=None, where=None, engine=None, **request):
    """The job writes to `folder/name`."""
    given = {"path": source, "each": each, "where": where}
    job = {
        "input": {key: value for key, value in given.items() if value},
        "model": "m",
        "request": {"prompt": prompt} | request,
        "engine": engine,
        "retry": {"max_attempts": 1},
        "output": {"path": name, "max_failed_fraction": 1},
    }
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(job))
    return path


def step(*arguments, **options):
    return batchgen.load_job(step_file(*arguments, **options))


def reply(body, version=""):
    """Gives each of `n` candidates a text of its own, and a verdict from a prompt's last digit."""
    prompt = prompt_of(body)
    if "response_format" in body:
        digits = [0, *(int(char) for char in prompt if char.isdigit())]
        return answer(body, json.dumps({"score": digits[-1]}))
    texts = [f"{prompt}{version}/{n}" for n in range(body.get("n", 1))]
    return answer(body) | {"choices": [answer(body, text)["choices"][0] for text in texts]}


class Script:
    """Is called in place of an engine's class."""

    def __init__(self):
        self.sent, self.failing, self.cutting, self.version = [], set(), set(), ""

    def __call__(self, config):
        script = self

        class Scripted(Engine):
            async def send(self, request):
                if (prompt := prompt_of(request.body)) != WARM_UP:
                    script.sent.append(prompt)
                if prompt in script.failing:
                    raise TryAgain("no")
                found = reply(request.body, script.version)
                for choice in found["choices"] if prompt in script.cutting else ():
                    choice["finish_reason"] = "length"
                return found

        return Scripted(config)

    def take(self):
        sent, self.sent = sorted(self.sent), []
        return sent


def texts_of(job):
    rows = rows_of(job)
    assert len({(row["source"], row["row"]) for row in rows}) == len(rows)
    return sorted(row["text"] for row in rows)
