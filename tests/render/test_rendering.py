"""From a record to a request, and the prompt template."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen import jsontext
from batchgen.errors import UsageError
from batchgen.render.renderer import Renderer
from batchgen.sources.base import RawRecord
from batchgen.spec.job import Job
from tests.support.in_process import Echo, submit
from tests.support.jobs import make_job, rows_of

CHAT = [{"role": "user", "content": "hi"}]


def rendered(fields, model="m", reading=None, **request):
    job = Job(input={"path": "/in", **(reading or {})}, model=model, output="/o", request=request)
    text = fields if isinstance(fields, str) else json.dumps(fields)
    return Renderer(job).render(RawRecord(jsontext.parse(text), None, 1, 1), "/in/a", 4)


def body(fields, **options):
    record = rendered(fields, **options)
    assert record.error_message is None
    return json.loads(record.body)


def printed(template, fields):
    return body(fields, prompt=template)["messages"][0]["content"]


@pytest.mark.parametrize(
    "fields",
    [
        {"body": {"messages": CHAT}, "messages": [{"role": "user", "content": "no"}]},
        {"messages": CHAT, "prompt": "no"},
        {"messages": json.dumps(CHAT)},
        {"messages": None, "prompt": "hi"},
        {"body": "not an object", "prompt": "hi"},
        {" Prompt ": "hi", "other": "no"},
        {"id": 1, "question": "hi"},
    ],
)
def test_the_first_kind_of_request_that_a_record_has_is_used(fields):
    assert body(fields) == {"model": "m", "messages": CHAT}


def test_a_template_wins_over_the_records_own_prompt():
    assert printed("{{ a }}", {"a": "hi", "prompt": "no", "messages": CHAT}) == "hi"


@pytest.mark.parametrize(
    ("url", "kind", "sent"),
    [
        ("/v1/chat/completions", "chat", {"messages": CHAT}),
        ("/v1/completions", "completion", {"prompt": "hi", "max_tokens": 5}),
        ("/v1/embeddings", "embedding", {"input": ["a", "b"]}),
    ],
)
def test_a_batch_lines_url_picks_the_task(url, kind, sent):
    record = rendered({"custom_id": "c", "url": url, "body": sent | {"model": "other"}})
    assert (record.id, record.kind, json.loads(record.body)) == ("c", kind, sent | {"model": "m"})


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"url": "/v1/images", "body": {"prompt": "x"}}, "bad_request"),
        ({"url": "/v1/embeddings", "body": {}}, "missing_field"),
        ({"messages": ["hi"]}, "bad_request"),
        ({"messages": []}, "empty_prompt"),
        ({"messages": [{"role": "user", "content": " "}]}, "empty_prompt"),
        ({"prompt": " \n"}, "empty_prompt"),
        ({"prompt": None}, "missing_field"),
        ({"a": "x", "b": "y"}, "missing_field"),
        ({"data": [{"prompt": "x"}, {"prompt": "y"}]}, "missing_field"),
        ({"prompt": "x", "params": "{broken"}, "bad_request"),
        ({"prompt": "x", "params": {"structured_outputs": {"json": {"type": 3}}}}, "bad_request"),
    ],
)
def test_a_record_that_cannot_be_run_says_why(fields, code):
    assert rendered(fields).error_code == code


def test_the_system_message_goes_only_to_a_chat_that_has_none():
    own = [{"role": "system", "content": "own"}, *CHAT]
    assert body({"messages": own}, system="job")["messages"] == own
    added = body({"prompt": "hi"}, system="job")["messages"]
    assert added == [{"role": "system", "content": "job"}, *CHAT]


def test_a_records_parameters_win_over_the_jobs():
    own = {"temperature": 1, "max_completion_tokens": 9, "top_p": None}
    sent = body(
        {"prompt": "hi", "params": own}, params={"temperature": 0, "max_tokens": 5, "top_p": 1}
    )
    assert sent == {"model": "m", "messages": CHAT} | own | {"top_p": 1}


def test_a_completion_has_no_hidden_length_limit():
    sent = body({"prompt": "hi"}, task="completion")
    assert sent == {"model": "m", "prompt": "hi", "max_tokens": None}


def test_a_record_may_pick_an_adapter_and_no_other_model():
    model = {"name": "m", "adapters": {"sql": "/sql"}}
    assert body({"prompt": "hi", "model": "sql"}, model=model)["model"] == "sql"
    assert rendered({"prompt": "hi", "model": "gpt"}, model=model).error_code == "bad_request"


def test_the_nulls_that_parquet_adds_to_message_parts_are_dropped():
    part = {"type": "text", "text": "hi"}
    message = {"role": "user", "name": None, "content": [part | {"image_url": None}]}
    assert body({"messages": [message]})["messages"] == [{"role": "user", "content": [part]}]


def test_messages_that_parquet_stores_as_bytes_are_text(tmp_path):
    table = pa.table({"messages": [[{"role": "user", "content": b"hi"}]]})
    pq.write_table(table, tmp_path / "in")
    submit(job := make_job(tmp_path))
    assert rows_of(job)[0]["text"] == "re: hi"


def test_the_id_and_the_kept_fields_follow_the_job():
    fields = {"custom_id": "c", "id": "i", "Ticket No": 7, "prompt": "hi"}
    assert rendered(fields).id == "c"
    assert rendered({"prompt": "hi"}).id == "/in/a:4"
    record = rendered(fields, reading={"id_column": "ticket_no", "keep": ["id"]})
    assert (record.id, record.input) == ("7", '{"id":"i"}')
    assert rendered(fields, reading={"keep": []}).input == "{}"


def test_a_list_parameter_reaches_the_engine_as_a_list(tmp_path):
    stops = {}

    class Recording(Echo):
        async def send(self, request):
            stops[request.body["messages"][0]["content"]] = request.body.get("stop")
            return await super().send(request)

    records = [{"prompt": "a"}, {"prompt": "b", "params": {"stop": ["x", "y"]}}]
    submit(make_job(tmp_path, records), Recording)
    assert (stops["a"], stops["b"]) == (None, ["x", "y"])


@pytest.mark.parametrize("template", ["{{ a }}", "{% if true %}{{ a }}{% endif %}"])
@pytest.mark.parametrize(
    "written", ["1.10", "1e5", "12345678901234567890123", "true", '[1.0, "é", null]', '{"b": 1}']
)
def test_values_print_as_they_were_written(template, written):
    assert printed(template, f'{{"a": {written}}}') == written


@pytest.mark.parametrize("template", ["{{ a }}", "{{ a | trim }}"])
def test_text_in_a_record_is_never_interpreted(template):
    text = "{{ 7 * 7 }} {% raw %} ${HOME} <b>&\x1b[31m"
    assert printed(template, {"a": text}) == text


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% if note %}{{ note }}{% endif %}{{ first_name }}", "Zoë"),
        ("{{ note | default('none given') }}", "none given"),
        ("{{ record['first name'] }} {{ record.order.items }}", "Zoë 2"),
        ("{{ first_name | tojson }}", '"Zoë"'),
        ("{{ order | tojson(indent=1) }}", '{\n "items": 2\n}'),
        ("{{ tags | join(', ') }} {{ [order] | join(attribute='items') }}", "a, true 2"),
    ],
)
def test_templates_reach_optional_nested_and_oddly_named_fields(template, expected):
    fields = {"note": None, "First Name": "Zoë", "order": {"items": 2}, "tags": ["a", True]}
    assert printed(template, fields) == expected


@pytest.mark.parametrize(
    "expression",
    ["a", "absent", "a | upper", "b.c", "'x' ~ a", "a + 1", "a > 1", "d | join", "d[0]"],
)
def test_printing_a_null_is_a_missing_field(expression):
    record = rendered({"a": None, "b": {"c": None}, "d": [None]}, prompt=f"{{{{ {expression} }}}}")
    assert record.error_code == "missing_field"


@pytest.mark.parametrize(
    "template",
    [
        "{{ a.__class__.__mro__ }}",
        "{{ a | attr('__class__') }}",
        "{{ range.__globals__ }}",
        "{{ b.append(1) }}",
        "{% include 'job.yaml' %}",
        "{{ a",
        "{{ a | no_such_filter }}",
    ],
)
def test_a_broken_or_unsafe_template_is_a_mistake_in_the_job(template):
    with pytest.raises(UsageError, match=r"request\.prompt"):
        rendered({"a": "x", "b": []}, prompt=template)


@pytest.mark.parametrize(
    "template",
    ["{{ a * 10**12 }}", "{{ 9 ** 9999999 }}", "{% for n in range(99999) %}{{ a }}{% endfor %}"],
)
def test_a_prompt_over_the_limit_is_refused(template):
    assert rendered({"a": "x" * 100_000}, prompt=template).error_code == "context_length"


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"request": {"prompt": "{{ bodi }}"}}, "request.prompt .*`bodi`.*Did you mean `body`"),
        ({}, "no `prompt`, `messages` or `body`"),
        (
            {"request": {"prompt": "{{ body }}"}, "input": {"path": "in", "id_column": "key"}},
            "input.id_column .*`key`",
        ),
    ],
)
def test_a_field_that_no_record_has_stops_the_job_before_the_engine(tmp_path, sections, message):
    job = make_job(tmp_path, [{"customer": "c", "body": "b"}], **sections)
    with pytest.raises(UsageError, match=message) as raised:
        submit(job, lambda config: pytest.fail("the engine was started"))
    assert "customer, body" in str(raised.value)
    assert not (tmp_path / "out/results").exists()


def test_a_field_that_some_records_lack_spoils_only_those(tmp_path):
    submit(job := make_job(tmp_path, [{"b": 1}, {"a": "x"}], request={"prompt": "{{ a }}"}))
    found = [(row["error_code"], row["text"]) for row in rows_of(job)]
    assert found == [("missing_field", None), (None, "re: x")]
