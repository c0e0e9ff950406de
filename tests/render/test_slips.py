"""What would send a wrong request is refused, and what only looks like it is not."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import UsageError
from batchgen.records import InvalidRecord
from batchgen.render.condition import Condition
from batchgen.render.renderer import Renderer
from batchgen.render.template import Template
from batchgen.sources.base import RawRecord
from batchgen.spec.params import round_params
from batchgen.survey import aliases
from batchgen.survey.fields import check_fields
from batchgen.survey.sampling import first_records
from batchgen.survey.survey import survey_input
from tests.render.test_rendering import CHAT, body, printed, rendered
from tests.sources.test_formats import save
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of

RECORD = {"review": "good", "lang": "de", "order": {"total": 3}, "First Name": "Zoë"}
pytestmark = pytest.mark.filterwarnings("ignore::batchgen.spec.resolving.JobFileWarning")
SERVER = {"type": "openai", "base_url": "http://127.0.0.1:9/v1"}


def checked(job):
    """Returns the records of a job that is not refused."""
    check_fields(survey := survey_input(job))
    return first_records(survey, 100)


@pytest.mark.parametrize(
    ("key", "written", "right"),
    [
        ("prompt", "{review}", "{{ review }}"),
        ("prompt", "${review}", "{{ review }}"),
        ("prompt", "{ Review }", "{{ review }}"),
        ("prompt", "{order.total:.2f}", "{{ order.total }}"),
        ("prompt", "{order['total']}", "{{ order['total'] }}"),
        ("prompt", "{First Name}", "{{ first_name }}"),
        ("system", "{lang}", "{{ lang }} in request.prompt"),
        ("system", "{{ lang }}", "{{ lang }} in request.prompt"),
        ("system", "{{lang|upper}}", "{{ lang }} in request.prompt"),
        ("system", "{% if lang %}", "{{ lang }} in request.prompt"),
    ],
)
def test_braces_around_a_field_are_refused_unless_they_are_marked(tmp_path, key, written, right):
    def job_with(text):
        return make_job(tmp_path, [{"review": "-"}, RECORD], request={"prompt": "x", key: text})

    with pytest.raises(UsageError, match=f"request.{key} has") as raised:
        checked(job_with(f"See {written}."))
    literal = f"{{% raw %}}{written}{{% endraw %}}"
    assert right in str(raised.value) and literal in str(raised.value)
    sent = json.loads(checked(job_with(f"See {literal}."))[0].body)
    assert sent["messages"][0]["content"] == f"See {written}."


def test_other_braces_are_sent(tmp_path):
    text = 'Reply {"review": 1}, {review: string}, {other} or ${HOME} for {{ review }}'
    assert checked(make_job(tmp_path, [RECORD], request={"prompt": text, "system": "{{ x }}"}))


def test_a_job_that_has_begun_resumes_whatever_its_slips(tmp_path, monkeypatch):
    job = make_job(tmp_path, [RECORD], request={"prompt": "{review}", "params": {"temprature": 0}})
    with monkeypatch.context() as patch:
        patch.setattr("batchgen.run.run.check_fields", lambda *_: None)
        submit(job)
    assert submit(job).records.ok == 1


@pytest.mark.parametrize(
    ("name", "meant"),
    [("temprature", "temperature"), ("temp", "temperature"), ("tpo_p", "top_p"), ("topK", "top_k"),
     ("max_token", "max_tokens"), ("MAX_TOKENS", "max_tokens"), ("max_new_tokens", "max_tokens"),
     ("stops", "stop"), ("presense_penalty", "presence_penalty")],
)  # fmt: skip
def test_a_near_miss_of_a_parameter_is_refused_wherever_it_stands(tmp_path, name, meant):
    def job_with(params):
        return make_job(tmp_path, [{"prompt": "a"}], request={"params": params}, engine=SERVER)

    with pytest.raises(UsageError, match=f"Did you mean `{meant}`"):
        checked(job_with({name: 1}))
    with pytest.raises(UsageError, match=f"Did you mean `{meant}`"):
        round_params({name: 1})
    assert f"`{meant}`" in rendered({"prompt": "a", "params": {name: 1}}).error_message
    assert json.loads(checked(job_with({"extra_body": {name: 1}}))[0].body)[name] == 1


def test_another_servers_parameters_are_refused_only_where_vllm_has_its_own_name(tmp_path):
    names = ["repeat_penalty", "top_a", "typical_p", "min_new_tokens", "reasoning_format",
             "n_probs", "max_output_tokens", "max_input_tokens", "repetition_penalty_range",
             "my_own_setting"]  # fmt: skip
    request = {"params": dict.fromkeys(names, 1)}
    assert checked(make_job(tmp_path, [{"prompt": "a"}], request=request, engine=SERVER))
    with pytest.raises(UsageError, match="Did you mean `repetition_penalty`"):
        checked(make_job(tmp_path, request={"params": {names[0]: 1}}, engine={"type": "vllm"}))


def test_a_setting_that_is_only_a_variable_is_refused(tmp_path):
    request = {"params": {"reasoning_effort": "${EFFORT}"}}
    with pytest.raises(UsageError, match=r"--set request\.params\.reasoning_effort="):
        checked(make_job(tmp_path, [{"prompt": "a"}], request=request))


def test_parameters_beside_a_prompt_are_sent_from_any_format(tmp_path):
    own = {"max_tokens": 5, "temperature": 0.5, "stop": ["x"], "logprobs": False,
           "response_format": {"type": "json_object"}}  # fmt: skip
    save(tmp_path / "in/a.jsonl", json.dumps({"messages": CHAT, "user": "Ann"} | own))
    save(
        tmp_path / "in/b.csv",
        "prompt,Max Tokens,temperature,stop,logprobs,response_format,seed\n"
        "hi,5.0,0.5,['x'],False,{'type': 'json_object'},\n",
    )
    pq.write_table(pa.Table.from_pylist([{"prompt": "hi"} | own]), tmp_path / "in/c.parquet")
    request = {"params": {"max_completion_tokens": 9}}
    job = make_job(tmp_path, input={"path": "in", "keep": []}, request=request)
    assert [json.loads(one.body) for one in checked(job)] == [
        {"model": job.model.name, "messages": CHAT} | own
    ] * 3


def test_data_is_not_taken_for_parameters():
    assert "temperature" not in body({"prompt": "a", "temperature": 1}, prompt="{{ prompt }}")
    assert "temperature" not in body({"prompt": "a", "temperature": 1}, task="embedding")
    assert body({"prompt": "a", "stop": "0"})["stop"] == "0"
    assert "only data" in rendered({"prompt": "a", "seed": "a story"}).error_message
    record = rendered({"a": 1, "params": {"ssn": "078", "temperature": 1.9}}, prompt="{{ a }}")
    assert record.error_code == "bad_request" and "078" not in record.error_message
    assert body({"a": 1, "params": {"top_p": 1}}, prompt="{{ a }}")["top_p"] == 1


def test_a_chat_in_another_layout_is_not_sent_as_json():
    assert rendered({"prompt": [{"from": "human", "value": "hi"}]}).error_code == "bad_request"
    assert rendered({"chat": {"messages": CHAT}}).error_code == "bad_request"


def test_one_other_model_is_an_alias_and_a_second_is_invalid(tmp_path, monkeypatch):
    lines = [{"body": {"model": name, "messages": CHAT}} for name in ("m", "big", "small", "big")]
    job = make_job(tmp_path, lines)
    survey = survey_input(job)
    assert aliases.first_alias(survey) == "big"
    for alias, valid in {None: "1101", "small": "1010", "": "1000"}.items():
        renderer = Renderer(job, alias=alias)
        records = [renderer.render(RawRecord(line, None, 1, 1), "/a", 0) for line in lines]
        assert "".join(str(int(not one.error_code)) for one in records) == valid
    monkeypatch.setattr(aliases, "_MAX_BYTES", 1)
    assert aliases.first_alias(survey) == ""


@pytest.mark.parametrize(
    "expression",
    ["order.items", "order['keys']", "order.update", "order.values | upper", "name.title",
     "tags.count", "n.real", "[order] | map(attribute='items') | join"],
)  # fmt: skip
def test_an_absent_key_is_never_pythons_attribute(expression):
    fields = {"order": {"no": 8}, "name": "x", "tags": [], "n": 1}
    assert rendered(fields, prompt=f"{{{{ {expression} }}}}").error_code == "missing_field"


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("order.items() | length ~ order.items", '2["é"]'),
        ("order.keys()", '["z", "items"]'),
        ("order.items | map('upper')", '["É"]'),
        ("'y' if order.values else 'n'", "n"),
        ("order | tojson(ensure_ascii=False)", '{"z": 1.10, "items": ["é"]}'),
        ("order | tojson(ensure_ascii=True, sort_keys=True)", '{"items": ["\\u00e9"], "z": 1.10}'),
        ("{'a, b': [1, ': ']} | tojson(separators=(',', ':'))", '{"a, b":[1,": "]}'),
        ("[[1]] | tojson(indent='\\t')", "[\n\t[\n\t\t1\n\t]\n]"),
        ("[1] | tojson(2) ~ [1] | tojson(indent=None)", "[\n  1\n][1]"),
    ],
)
def test_what_a_template_works_out_prints_as_json(expression, text):
    assert printed(f"{{{{ {expression} }}}}", '{"order": {"z": 1.10, "items": ["é"]}}') == text


def test_a_function_is_not_printed():
    with pytest.raises(InvalidRecord, match="printed a function"):
        Template("{% macro m() %}x{% endmacro %}{{ m }}").render({})


@pytest.mark.parametrize(
    "expression",
    [" or ".join(["a == 1"] * 200), " or ".join(["a"] * 5000), "(" * 100 + "a" + ")" * 100],
    ids=range(3),
)
def test_an_expression_that_is_too_deep_is_a_mistake_in_the_job(expression):
    with pytest.raises(UsageError, match=r"input\.where is too long"):
        Condition(expression)
    with pytest.raises(UsageError, match=r"request\.prompt is too long"):
        Template(f"{{{{ {expression} }}}}")
    assert Condition(" or ".join(f"a == {n}" for n in range(100))).holds({"a": 99})


def test_with_keep_a_malformed_line_is_not_stored(tmp_path):
    save(tmp_path / "in/a.jsonl", '{"id": 1, "prompt": "a"}\n{"id": 2, "ssn": "hush\n')
    submit(job := make_job(tmp_path, input={"path": "in", "keep": ["id"]}))
    rows = rows_of(job)
    assert rows[1]["error_code"] == "parse_error" and "hush" not in str(rows)


@pytest.mark.parametrize(
    "choice",
    [{"where": "text == 'never'"}, {"where": "status != 'ok'"}, {"each": "input.tags"},
     {"sample": {"fraction": 1e-9}}],
)  # fmt: skip
def test_a_later_step_may_have_nothing_to_do_but_no_misspelt_field(tmp_path, choice):
    submit(make_job(tmp_path, [{"prompt": "a", "tags": []}]))

    def later(prompt):
        reading = {"path": "out", **choice}
        return make_job(tmp_path, input=reading, request={"prompt": prompt}, output="later")

    with pytest.raises(UsageError, match="Did you mean `text`"):
        checked(later("{{ txt }}"))
    assert checked(later("{{ text }}")) == []
