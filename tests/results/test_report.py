"""The HTML report."""

from html.parser import HTMLParser

import pytest

from batchgen.errors import UsageError
from batchgen.results.report import write_report
from tests.support.in_process import submit
from tests.support.jobs import make_job, prompts

MARKUP = "<script>alert(1)</script><img src=x>{{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, job, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        submit(job)
        write_report(job.output, str(path))
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())

    def tile(self, name):
        return self.texts[self.texts.index(name) - 1]


def test_the_report_shows_counts_charts_errors_and_answers(tmp_path):
    page = Page(make_job(tmp_path, [*prompts(3), {"prompt": ""}]), tmp_path / "r.html")
    assert [page.tile(name) for name in ("total", "ok", "invalid", "prompt tokens")] == list("4319")
    charts = {"Records a second", "Records by prompt tokens", "Records by completion tokens"}
    assert {*charts, "empty_prompt", "The prompt is empty.", "re: p2"} <= set(page.texts)


def test_users_text_is_escaped_and_nothing_is_fetched(tmp_path):
    records = [{"id": MARKUP, "prompt": MARKUP}, {"url": MARKUP, "body": {}}]
    page = Page(make_job(tmp_path, records, name=MARKUP, model=MARKUP), tmp_path / "r.html")
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href"}
    assert {MARKUP, f"re: {MARKUP}"} <= set(page.texts)


def test_a_job_with_no_answers_has_a_report(tmp_path):
    page = Page(make_job(tmp_path, [{"prompt": ""}]), tmp_path / "r.html")
    assert page.tile("ok") == "0"


def test_the_report_never_overwrites_the_input(tmp_path):
    with pytest.raises(UsageError, match="belongs to the job"):
        Page(make_job(tmp_path, prompts(1)), tmp_path / "in/a.jsonl")


def test_embeddings_have_no_chart_of_completions(tmp_path):
    page = Page(make_job(tmp_path, prompts(3), request={"task": "embedding"}), tmp_path / "r.html")
    assert "Records by prompt tokens" in page.texts
    assert "Records by completion tokens" not in page.texts
