"""`choices`, `regex` and probabilities on servers that do not have all of vLLM's features."""

import json

import pytest

import batchgen
from batchgen.engines.registry import build_engine
from batchgen.errors import Misconfigured, UsageError
from tests.cascade.support import Models, cascade_job, tickets, wrong_rows
from tests.support import dialects
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of
from tests.support.server import answer, error, prompt_of

LABELS = ["billing", "late delivery", 'the "other" kind']
RECORDS = [{"prompt": f"This is {label}."} for label in LABELS]


class SchemasOnly(dialects.LlamaCpp):
    def text_for(self, body):
        return super().text_for(body | {"grammar": None})


class ObjectsOnly(SchemasOnly):
    """As OpenAI's manual has it: an unknown field is refused, and a schema must be an object's."""

    def refusal_of(self, body):
        schema = dialects.schema_in(body) or {"type": "object"}
        if body.keys() & {"structured_outputs", "grammar"} or schema["type"] != "object":
            return 400, {"error": {"message": "Invalid parameter."}}
        return None


class ChokesOnGrammars(SchemasOnly):
    def refusal_of(self, body):
        return (500, {"error": {"message": "Oops"}}) if "grammar" in body else None


class Reasons(SchemasOnly):
    """It needs 100 tokens before it answers."""

    async def __call__(self, body, tries):
        if body["max_tokens"] >= 100:
            return await super().__call__(body, tries)
        message = {"content": "", "reasoning_content": "Hm"}
        return {"choices": [{"message": message, "finish_reason": "length"}]}


@pytest.fixture
def job_on(tmp_path, server, monkeypatch):
    def make(dialect, records=RECORDS, model="m", **request):
        engine = dialects.engine_for(dialect(), server, monkeypatch)
        return make_job(tmp_path, records, model=model, engine=engine, request=request)

    return make


def texts_of(job):
    submit(job, None)
    return [row["text"] if row["status"] == "ok" else row["error_code"] for row in rows_of(job)]


@pytest.mark.parametrize(
    ("dialect", "task", "field"),
    [
        (dialects.RayServe, "chat", "structured_outputs"),
        (dialects.LlamaCpp, "chat", "grammar"),
        (dialects.LlamaCpp, "completion", "grammar"),
        (SchemasOnly, "chat", "response_format"),
        (ObjectsOnly, "chat", "response_format"),
        (ChokesOnGrammars, "chat", "response_format"),
    ],
)
def test_choices_give_bare_labels(job_on, server, dialect, task, field):
    job = job_on(dialect, task=task, choices=LABELS, params={"max_tokens": 3, "n": 2})
    assert texts_of(job) == LABELS
    assert [row["texts"] for row in rows_of(job)] == [[label] * 2 for label in LABELS]
    fields = {"structured_outputs", "grammar", "response_format"}
    assert [body.keys() & fields for body in server.bodies] == [{field}] * len(RECORDS)


def test_choices_on_a_model_that_reasons_first(job_on):
    assert texts_of(job_on(Reasons, choices=LABELS, params={"max_tokens": 200})) == LABELS


def test_choices_on_sagemaker(job_on):
    class Container(dialects.SageMaker):
        def text_for(self, body):
            schema = dialects.schema_in(body)
            return json.dumps(dialects.value_for(schema, body)) if schema else "Well"

    assert texts_of(job_on(Container, choices=LABELS)) == LABELS


@pytest.mark.parametrize("dialect", [dialects.LlamaCpp, ObjectsOnly])
def test_a_record_may_bring_its_own_choices(job_on, dialect):
    records = [
        {"prompt": "no", "params": {"structured_outputs": {"choice": ["yes", "no"]}}},
        {"prompt": "2", "params": {"guided_choice": [1, 2]}},
        {"prompt": "free"},
    ]
    assert texts_of(job_on(dialect, records)) == ["no", "2", "re: free"]


def test_a_programs_choices(tmp_path, job_on):
    (tmp_path / "labeller.py").write_text(
        "async def label(record, model):\n"
        f"    return (await model.chat(record['prompt'], choices={LABELS!r})).text\n"
    )
    assert texts_of(job_on(ObjectsOnly, program="labeller:label")) == LABELS


def test_a_cascades_main_model_gives_bare_labels(tmp_path, server):
    def engine_for(config):
        return Models()(config) if config.model.name == "small" else build_engine(config)

    engine = dialects.engine_for(ObjectsOnly(), server, None)
    job = cascade_job(tmp_path, tickets(300), cascade={"agreement": 0.8}, engine=engine)
    summary = submit(job, engine_for)
    assert summary.cascade.audited and summary.records.ok == 300
    of_main_model = [row for row in rows_of(job) if row["model"] == "large"]
    assert of_main_model and not wrong_rows(of_main_model)


def test_an_outage_is_not_taken_for_a_lack_of_support(virtual_clock, job_on):
    class Restarting(dialects.LlamaCpp):
        failures = 0

        async def __call__(self, body, tries):
            if ("grammar" in body or self.failures) and self.failures < 4:
                self.failures += 1
                return error(502, "Bad gateway")
            return await super().__call__(body, tries)

    job = job_on(Restarting, task="completion", choices=LABELS, params={"max_tokens": 8})
    assert texts_of(job) == LABELS


def test_a_server_that_enforces_nothing_has_its_answers_checked(job_on, server):
    job = job_on(dialects.Tgi, [{"prompt": "yes"}, {"prompt": "maybe"}], choices=["yes", "no"])
    server.script = lambda body, _: answer(body, prompt_of(body))
    assert texts_of(job) == ["yes", "bad_output"]
    assert "enforces neither choices" in batchgen.status(job).warnings[0]


def test_more_tokens_are_not_advised_for_an_answer_that_began_wrongly(job_on, server):
    job = job_on(dialects.Tgi, [{"prompt": "a"}], choices=["yes", "no"], params={"max_tokens": 2})
    server.script = lambda body, _: answer(body, "Well, I", "length")
    assert texts_of(job) == ["bad_output"]
    assert batchgen.status(job).cuts.failed_by_limit == 0


@pytest.mark.parametrize("dialect", [dialects.LlamaCpp, ObjectsOnly])
def test_a_jobs_regex_that_the_server_lacks_stops_it(job_on, server, dialect):
    job = job_on(dialect, regex="[0-9]+")
    with pytest.raises(UsageError, match="does not enforce a regex"):
        submit(job, None)
    assert rows_of(job) == [] and not server.seen


def test_a_records_regex_that_the_server_lacks_costs_only_that_record(job_on):
    records = [{"prompt": "a", "params": {"guided_regex": "[0-9]+"}}, {"prompt": "b"}]
    assert texts_of(job_on(dialects.LlamaCpp, records)) == ["bad_request", "re: b"]


@pytest.mark.parametrize("dialect", [dialects.LlamaCpp, dialects.RayServe])
@pytest.mark.parametrize(
    "settings",
    [
        {"choices": LABELS, "probabilities": True},
        {"choices": LABELS, "probabilities": True, "task": "completion"},
        {"task": "likelihood", "continuation": " yes"},
    ],
)
def test_probabilities_say_what_the_server_lacks(job_on, dialect, settings):
    job = job_on(dialect, **settings)
    with pytest.raises(Misconfigured, match="lacks vLLM's /tokenize"):
        submit(job, None)
    assert rows_of(job) == []


def test_a_wrong_model_is_not_taken_for_a_lack_of_probabilities(job_on):
    job = job_on(dialects.RayServe, model="typo", choices=LABELS, probabilities=True)
    with pytest.raises(Misconfigured, match=r"Check model\.name"):
        submit(job, None)
