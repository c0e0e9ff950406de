"""A CSV cell prints as typed, and otherwise gives what the same record gives from JSONL."""

import json

import pytest

import batchgen
from batchgen.render.cells import parse_cell
from batchgen.render.condition import Condition
from batchgen.render.renderer import Renderer
from batchgen.sources.base import RawRecord
from batchgen.sources.result_fields import fields_of
from batchgen.spec.job import Job
from tests.sources.test_formats import save
from tests.support.in_process import submit
from tests.support.jobs import make_job, rows_of

# Each field as a cell, and as JSON has it.
FIELDS = {
    "yes": ("TRUE", True),
    "no": ("False", False),
    "up": ("9", 9),
    "down": ("10", 10),
    "zero": ("0", 0),
    "price": ("2.5", 2.5),
    "empty": ("", None),
    "code": ("007", "007"),
    "seven": ("7", 7),
    "word": ("tea", "tea"),
    "tags": ('["red", "blue"]', ["red", "blue"]),
    "saved": ("['a', 'it\\'s', None]", ["a", "it's", None]),
    "no_tags": ("[]", []),
    "order": ("{'total': 3, 'paid': False}", {"total": 3, "paid": False}),
}
CELLS = {name: pair[0] for name, pair in FIELDS.items()}
VALUES = {name: pair[1] for name, pair in FIELDS.items()}
TRUTHS = {
    "yes and not no": True,
    "no or zero or empty or no_tags or order.paid": False,
    "no == false and yes is true and no is boolean": True,
    "up > down": False,
    "up < down < 11 and up != down": True,
    "up + down == 19 and up - down == -1 and up * price == 22.5 and -up < 0": True,
    "down / 4 == price and down % up == 1 and down // up == 1 and up is odd": True,
    "up in [8, 9] and up is number and word is string and order is mapping": True,
    "code == '007' and code is string": True,
    "empty is none and empty is not defined and empty != 0": True,
    "'red' in tags and 're' not in tags and tags | length == 2 and tags == ['red', 'blue']": True,
    "order.total > 2 and record['up'] < record['down'] and record.order['total'] == 3": True,
}


def render(fields, template, has_cells=True, source="/in/a", **reading):
    job = Job(
        input={"path": "/in", **reading}, model="m", output="/o", request={"prompt": template}
    )
    renderer, raw = Renderer(job), RawRecord(fields, None, 1, 1, has_cells=has_cells)
    if not renderer.keeps(raw, source):
        return None
    record = renderer.render(raw, source, 0)
    assert json.loads(record.input).items() >= fields.items()
    return record.error_code or json.loads(record.body)["messages"][0]["content"]


@pytest.mark.parametrize(("fields", "has_cells"), [(CELLS, True), (VALUES, False)])
@pytest.mark.parametrize(("test", "holds"), TRUTHS.items())
def test_a_test_gives_the_same_in_either_format(fields, has_cells, test, holds):
    assert render(fields, "x", has_cells, where=test) == ("x" if holds else None)
    assert render(fields, f"{{{{ 'y' if {test} else 'n' }}}}", has_cells) == "ny"[holds]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{% for t in tags %}({{ loop.index }}/{{ loop.length }} {{ t }}){% endfor %}",
         "(1/2 red)(2/2 blue)"),
        ("{% for k, v in order.items() %}{{ k }}={{ v }} {% endfor %}", "total=3 paid=false "),
        ("{{ tags | join('+') }} {{ '-'.join(tags) }} {{ tags[zero] }} {{ tags[1:] }}",
         'red+blue red-blue red ["blue"]'),
        ("{{ saved[1] }} {{ tags | sort | first }} {{ tags | last }}", "it's blue blue"),
        ("{{ [up, down] | max }} {{ [up, down] | sum }} {{ [down, up] | sort | join }}",
         "10 19 910"),
        ("{{ '%.2f %d' % (price, up) }} {{ '{:.2f}'.format(price) }} {{ price | round }}",
         "2.50 9 2.50 2.0"),
        ("{{ range(seven) | length }} {{ '-' * seven }} {{ {9: 'nine'}[up] }}", "7 ------- nine"),
        ("{{ empty | default('no') }} {{ zero | default('no') }} {{ empty or up }}", "no 0 9"),
        ("{{ order | tojson }} {{ no | tojson }} {{ code | tojson }}",
         '{"total": 3, "paid": false} false "007"'),
        ("{{ empty + 1 }}", "missing_field"),
        ("{{ empty > 1 }}", "missing_field"),
        ("{{ empty | int }}", "missing_field"),
        ("{{ order.absent }}", "missing_field"),
        ("{{ word + up }}", "bad_request"),
        ("{{ word | center(down * 10**10) }}", "context_length"),
    ],
)  # fmt: skip
def test_a_template_gives_the_same_in_either_format(template, text):
    assert render(CELLS, template) == render(VALUES, template, False) == text


@pytest.mark.parametrize("form", ["{{ a }}", "{{ a or a }}", "{{ a | trim }}", "{{ '' ~ a }}"])
@pytest.mark.parametrize("cell", ["TRUE", "1.50", "1e3", "007", "['a','b']", '{"a":1}'])
def test_a_cell_prints_as_typed(form, cell):
    assert render({"a": cell}, form) == cell


def test_text_that_happens_to_spell_a_value_still_works_as_text():
    template = (
        "{{ a[:2] }} {{ a | length }} {{ a + '!' }} {{ a.startswith('19') }} {{ a == '1984' }}"
    )
    assert render({"a": "1984"}, template) == "19 4 1984! true true"
    assert render({"a": "", "b": "x"}, "{{ a == '' }} {{ a + b }}{{ a }}") == "true x"
    assert render({"a": "", "b": "007"}, "x", where="a == '' and b == 7 and not a < 1") == "x"


def test_an_id_with_a_leading_zero_is_not_the_number_in_another_cell():
    assert render(CELLS, "{{ code == seven }}", where="code != seven") == "false"


def test_a_cell_is_held_to_the_templates_limits_and_a_broken_list_is_not_looped_over():
    assert render({"a": "x", "n": str(10**11)}, "{{ a | center(n) }}") == "context_length"
    assert render({"a": '["x", "y'}, "{% for x in a %}{{ x }}{% endfor %}") == "bad_request"


def test_a_string_in_jsonl_stays_one_and_a_hive_folder_is_a_cell():
    template = "{{ 'y' if a else 'n' }} {{ b > c }} {{ 'y' if spam else 'n' }} {{ day + 1 }}"
    fields = {"a": "False", "b": "9", "c": "10"}
    assert render(fields, template, False, "/in/spam=false/day=9/a") == "y true n 10"


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("['a' 'b']", ["a", "b"]),
        ("[1.  2.5\n -3. ]", [1, 2.5, -3]),
        ("{'a': array(['x', 'y'], dtype=object), 'b': nan}", {"a": ["x", "y"], "b": None}),
        *((text, text) for text in ("[citation needed]", "[1 2 ... 9]", "[2026-01-02]", "+49")),
        *((text, text) for text in ("1_000", "12e3456", "nan", "None", "٣", "[__import__('os')]")),
    ],
)
def test_what_a_cell_spells(cell, value):
    assert parse_cell(cell) == value


def test_each_leads_into_a_cell_and_its_items_keep_their_types(tmp_path):
    save(tmp_path / "in/a.csv", "id,doc\na,\"{'steps': ['0', 0]}\"\n")
    request = {"prompt": "{{ 'text' if item else 'zero' }}"}
    submit(job := make_job(tmp_path, input={"path": "in", "each": "doc.steps"}, request=request))
    assert [row["text"] for row in rows_of(job)] == ["re: text", "re: zero"]


@pytest.mark.parametrize(
    ("source", "is_nested", "holds"),
    [("/in/a.csv.gz", False, True), ("/in/a.jsonl", False, False),
     ("/o/results/part-1.parquet", True, True)],
)  # fmt: skip
def test_kept_cells_are_still_cells_in_a_chain_or_an_export(source, is_nested, holds):
    kept = json.dumps({"input": CELLS, "text": "t"} if is_nested else CELLS)
    fields = fields_of({"source": source, "input": kept, "text": "False", "texts": None})
    assert Condition("text and not input.no and input.up < input.down").holds(fields) == holds


@pytest.mark.parametrize("where", ["spam and up > down", "input.spam and input.up > input.down"])
def test_an_exports_filter_sees_kept_cells_under_either_name(tmp_path, where):
    save(tmp_path / "in/a.csv", "prompt,spam,up,down\na,False,2,1\nb,True,9,10\nc,TRUE,10,9\n")
    submit(job := make_job(tmp_path))
    assert batchgen.export(job, tmp_path / "a.jsonl", where=where) == 1
    assert json.loads((tmp_path / "a.jsonl").read_text())["text"] == "re: c"
