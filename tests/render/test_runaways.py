"""Templates and schemas that would never end, run in a process with a cap on its memory."""

import json
import subprocess
import sys

import pytest

from batchgen.errors import UsageError
from batchgen.render import template_limits
from batchgen.render.template import Template
from batchgen.requests.answer_schema import violation
from tests.support.in_process import submit
from tests.support.jobs import ROOT, make_job, prompts

TEMPLATES = [
    "{{ t | center(n * 40000) }}",
    "{{ t.ljust(n * 40000) }}",
    "{{ t | indent(n * 40000, true) }}",
    "{{ '%*s' % (n * 40000, t) }}",
    "{{ '{:>{}}'.format(t, n * 40000) }}",
    "{{ (t * n) | replace('x', t * n) }}",
    "{{ range(n) | join(t * n) }}",
    "{{ (t * n).join(range(n) | map('string')) }}",
    "{{ range(n) | map('center', n) | list | length }}",
    "{{ [t] | batch(n * 40000, t) | list | length }}",
    "{{ [[t] * n] * n }}",
    "{% set a %}{% for i in range(n) %}{{ t * n }}{% endfor %}{% endset %}{{ a | length }}",
    "{% for i in range(n) %}{% for j in range(n) %}{% endfor %}{% endfor %}{{ t }}",
    "{% macro m(s, k) %}{{ m(s ~ s, k - 1) if k else 1 }}{% endmacro %}{{ m(t, [n, 60] | min) }}",
    "{% macro m(s, k) %}{{ m([s, s], k - 1) if k else s }}{% endmacro %}{{ m(t, [n, 60] | min) }}",
    "{% macro m(k) %}{{ m(k - 1) ~ m(k - 1) if k else '' }}{% endmacro %}"
    "{{ t }}{{ m([n, 60] | min) }}",
]
BRANCHING = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "anyOf": [{"type": "array", "items": {"$ref": "#"}}] * 2 + [{"type": "integer"}],
}
# Each has an answer that is fine, and one that is not.
SCHEMAS = [
    ({"pattern": r"^(\w+\s?)*$"}, "some words", "a sentence of ordinary words that ends badly!"),
    ({"pattern": r"^(?=a)(a|aa)+\1$"}, "aaa", "a" * 80 + "!"),
    (
        {"patternProperties": {r"^(\w+\s?)*$": {}}, "additionalProperties": False},
        {"some words": 1},
        {"a sentence of ordinary words that ends badly!": 1},
    ),
    (BRANCHING, [[1]], json.loads("[" * 40 + '"x"' + "]" * 40)),
]
CAPPED = """
import json, resource, sys
from pathlib import Path
from batchgen.render import template_limits
from tests.support.engines import Repeating
from tests.support.in_process import Echo, submit
from tests.support.jobs import make_job, rows_of
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
# The counted limits alone must stop these. On a slow CPU the clock would stop some of them first.
template_limits._MAX_S = float("inf")
for number, (records, request) in enumerate(json.load(sys.stdin)):
    (folder := Path(sys.argv[1], str(number))).mkdir()
    job = make_job(folder, records, request=request)
    submit(job, Repeating if "json_schema" in request else Echo)
    print(json.dumps([[row["error_code"], row["error_message"]] for row in rows_of(job)]))
# Unlike ru_maxrss, this peak does not begin at the parent's.
print(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10)
"""


def run_capped(folder, cases):
    command = [sys.executable, "-c", CAPPED, folder]
    options = {"cwd": ROOT, "text": True, "timeout": 10 * len(cases) + 30}
    *lines, peak_mib = subprocess.check_output(
        command, input=json.dumps(cases), **options
    ).splitlines()
    assert int(peak_mib) < 1024
    return list(map(json.loads, lines))


@pytest.mark.slow
def test_a_template_that_runs_away_spoils_only_its_record(tmp_path):
    records = [{"t": "xxxxxxxx", "n": n} for n in (1, 100_000, 2)]
    found = run_capped(tmp_path, [(records, {"prompt": template}) for template in TEMPLATES])
    for template, (before, (code, message), after) in zip(TEMPLATES, found, strict=True):
        assert before == after == [None, None], template
        assert code and ("over the limit" in message or "The template loops" in message), template


def test_the_clock_stops_a_template_that_is_within_the_counted_limits(monkeypatch):
    template = Template("{% for i in range(n) %}{% endfor %}done")
    assert template.render({"n": 100_000}) == "done"
    monkeypatch.setattr(template_limits, "_MAX_S", 0.001)
    with pytest.raises(template_limits.Runaway, match=r"takes over 0\.001 s"):
        template.render({"n": 100_000})
    monkeypatch.undo()
    assert template.render({"n": 100_000}) == "done", "the next record has its own time"


@pytest.mark.slow
def test_a_schema_that_runs_away_spoils_only_its_record(tmp_path):
    cases = [
        (
            [{"prompt": json.dumps(value)} for value in (good, bad)],
            {"json_schema": schema, "params": {"temperature": 0}},
        )
        for schema, good, bad in SCHEMAS
    ]
    codes = [[code for code, _ in rows] for rows in run_capped(tmp_path, cases)]
    assert codes == [[None, "bad_output"]] * len(SCHEMAS)


def test_a_template_that_runs_away_on_every_record_is_a_mistake_in_the_job(tmp_path):
    job = make_job(tmp_path, prompts(1000), request={"prompt": "{{ prompt | center(10**10) }}"})
    with pytest.raises(UsageError, match="runs away on each of the first 20 records"):
        submit(job)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{% for x in xs %}{{ loop.index }}/{{ loop.length }}{{ x }} {% endfor %}", "1/2a 2/2b "),
        ("{{ '%s-%03d' % (xs[0], 7) }} {{ '{:>3}'.format(xs[1]) }}", "a-007   b"),
        ("{{ ', '.join(xs | map('upper')) ~ '!' }} {{ 2 ** 70 > 1 + 1 }}", "A, B! true"),
        (
            "{% for x in [] %}{% else %}none{% endfor %}{{ xs | join('\n') | indent(2) }}",
            "nonea\n  b",
        ),
    ],
)
def test_ordinary_templates_are_unchanged(template, text):
    assert Template(template).render({"xs": ["a", "b"]}) == text


def test_patterns_keep_their_meaning():
    assert violation('"größe 12"', {"pattern": r"^\w+ \d+"}) is None
    assert violation('"xaby"', {"pattern": "(?<=a)b"}) is None
    assert "does not match" in violation('"xby"', {"pattern": "(?<=a)b"})
