"""A record of which the prompt prints nothing is not sent."""

import csv

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.programs.support import Engines
from tests.render.test_rendering import CHAT, printed, rendered
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of, write_jsonl


def write(path, records):
    rows = [list(records[0]), *(list(record.values()) for record in records)]
    if path.suffix == ".jsonl":
        write_jsonl(path, records)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)


@pytest.mark.parametrize("prompt", ["Summarise: {{ body }}", "Summarise: {{ body | trim }}"])
@pytest.mark.parametrize("format_", ["jsonl", "parquet", "csv", "xlsx"])
def test_a_blank_value_is_not_sent_in_any_format(tmp_path, format_, prompt):
    bodies = ["text", "", "  ", "\t\xa0\u200b", "0"]
    path = tmp_path / f"a.{format_}"
    write(path, [{"id": f"r{n}", "body": body} for n, body in enumerate(bodies)])
    job = make_job(tmp_path, input=str(path), request={"prompt": prompt})
    submit(job, engines := Engines())
    assert sorted(engines.sent) == ["Summarise: 0", "Summarise: text"]
    assert [row["error_code"] for row in rows_of(job)] == [None, *["empty_prompt"] * 3, None]
    assert "`body`" in rows_of(job)[1]["error_message"]


RECORD = {"a": "", "b": " ", "lang": "de", "empty": [], "blanks": ["", " "], "html": "<p></p>"}
RECORD |= {"order": {"note": "", "no": 8}, "zero": 0, "no": False}


@pytest.mark.parametrize(
    "template",
    [
        "Say: {{ a }} / {{ b }}",
        "Say: {{ order.note }}",
        "Say: {{ order.note | tojson }}",
        "Say: {{ record['a'].strip() }}",
        "Say: {{ html | striptags }}",
        "{{ 'Say: ' ~ a }}",
        "{% set verb = 'Say' %}{{ verb }}: {{ a }}",
        "Say: {% if absent %}{{ absent }}{% endif %}",
        "Say: {{ a if a else '' }}",
        "Say: {{ absent | default('') }}",
        "Say: {% for one in empty %}- {{ one }}{% endfor %}",
        "Say: {% for one in blanks %}- {{ one }}{% endfor %}",
        "{% if lang == 'de' %}Sag{% else %}Say{% endif %}: {{ a }}",
        "{{ 'Sag' if lang == 'de' else 'Say' }}: {{ a }}",
        "{% if lang == 'de' %}Sag {{ a }}{% else %}Say {{ a }}{% endif %}",
        "{% macro quote(text) %}<{{ text }}>{% endmacro %}Say {{ quote(a) }}",
    ],
)
def test_however_the_template_is_written(template):
    assert rendered(RECORD, prompt=template).error_code == "empty_prompt"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("Tell a story.", "Tell a story."),
        ("{{ a }}{{ lang }}", "de"),
        ("{{ a }}{{ order.no }}", "8"),
        ("Say {{ zero }}", "Say 0"),
        ("Say {{ no }}", "Say false"),
        ("Sort {{ empty }}", "Sort []"),
        ("Say {{ order.keys() | first }}", "Say note"),
        ("Say {{ a or '(no text)' }}", "Say (no text)"),
        ("Say {{ absent | default('nothing') }}", "Say nothing"),
        ("Say {{ a if a else 'nothing' }}", "Say nothing"),
        ("Say {% if a %}{{ a }}{% else %}nothing{% endif %}", "Say nothing"),
        ("Say {% if no %}{{ a }}{% elif lang %}hi{% endif %}", "Say hi"),
        ("Say {% for one in empty %}{{ one }}{% else %}nothing{% endfor %}", "Say nothing"),
        ("{% if lang == 'de' %}Sag{% else %}Say{% endif %} hi", "Sag hi"),
    ],
)
def test_a_value_or_the_templates_own_stand_in_is_enough(template, text):
    assert printed(template, RECORD) == text


def test_turns_count_together():
    turns = [{"role": "system", "content": "Hi"}, "past", {"role": "user", "content": "Q: {{ a }}"}]
    assert rendered({"a": "", "past": []}, messages=turns).error_code == "empty_prompt"
    assert rendered({"a": "", "past": CHAT}, messages=turns).body
    assert rendered({"a": "x", "past": []}, messages=turns).body
    assert rendered({"a": ""}, messages=CHAT).body


def test_each_text_of_a_pair_is_judged():
    pair = {"task": "score", "prompt": "Text: {{ text }}", "query": "Query: {{ q }}"}
    assert rendered({"text": "", "q": "x"}, **pair).error_code == "empty_prompt"
    assert rendered({"text": "x", "q": ""}, **pair).error_code == "empty_prompt"
    assert rendered({"prompt": "x", "continuation": " "}, task="likelihood").body


def test_an_image_needs_no_text():
    record = {"hint": "", "photo": "data:image/png;base64,AAAA"}
    assert rendered(record, prompt="Describe it. {{ hint }}", image_field="photo").body


@pytest.mark.parametrize("prompt", ["Say {{ a }}{{ b }}", "Say {{ a | trim }}{{ b }}"])
def test_a_workbooks_error_is_no_text(tmp_path, prompt):
    records = [{"id": 1, "a": "#N/A", "b": ""}, {"id": 2, "a": "#REF!", "b": "text"}]
    write(tmp_path / "a.xlsx", [*records, {"id": 3, "a": "x", "b": "y"}])
    submit(job := make_job(tmp_path, input="a.xlsx", request={"prompt": prompt}))
    assert [row["error_code"] for row in rows_of(job)] == ["empty_prompt", "missing_field", None]
