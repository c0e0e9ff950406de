"""The commands of the manual's task pages, on real vLLM."""

import csv
import json
import re
import runpy
import shlex
import shutil

import openpyxl
import pytest

import batchgen
from tests.support.in_process import typed
from tests.support.jobs import ROOT, rows_of
from tests.support.offline import EMBEDDING_MODEL

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


@pytest.fixture
def follow(tmp_path, monkeypatch, shared_vllm):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")

    def run(page):
        text = (ROOT / "docs" / page).read_text().replace("\\\n", "")
        lines = re.findall(r"^batchgen (?!engines)(.*)", text, re.M)
        commands = [shlex.split(line, comments=True) for line in lines]
        return "".join(typed(*words, engine=shared_vllm.build) for words in commands)

    return run


def sheet_of(path):
    names, *rows = openpyxl.load_workbook(path).active.values
    return [dict(zip(names, row, strict=True)) for row in rows]


def test_label_a_table(follow):
    follow("label-a-table.md")
    rows = sheet_of("topics.xlsx")
    assert [row["ID"] for row in rows] == list(range(1, 31))
    assert {row["topic"] for row in rows} <= {"billing", "delivery", "account"}


def test_choose_a_prompt(follow):
    printed = follow("choose-a-prompt.md")
    assert len(re.findall(r"% +\d+ of 24", printed)) == 3
    assert printed.count("chance (p = ") == 2
    assert len(sheet_of("labels.xlsx")) == 30


def test_label_for_less(follow, tmp_path):
    runpy.run_path("jobs/cascade/make_reviews.py")
    printed = follow("cascade.md")
    rows = list(csv.DictReader((tmp_path / "labels.csv").read_text("utf-8-sig").splitlines()))
    assert [row["id"] for row in rows] == [str(n) for n in range(1, 2401)]
    assert {row["label"] for row in rows} == {"Good", "Bad"}
    cascade = batchgen.status("out/cascade/labels").cascade
    assert sum(row["model"] == EMBEDDING_MODEL for row in rows) == cascade.cheap > 200
    assert "at least 95% of the labels" in printed
    assert "The cascade" in (tmp_path / "labels.html").read_text()


def test_extract_from_documents(follow):
    follow("extract-from-documents.md")
    rows = sheet_of("invoices.xlsx")
    assert [row["path"].rpartition(".")[2] for row in rows] == ["pdf", "docx"]
    assert all(isinstance(row["total"], int) for row in rows)


def test_make_training_data(follow, tmp_path):
    follow("training-data.md")
    chats = [json.loads(line) for line in (tmp_path / "training.jsonl").read_text().splitlines()]
    roles = {tuple(turn["role"] for turn in chat["messages"]) for chat in chats}
    assert len(chats) == 2 and roles == {("system", "user", "assistant")}
    asked = {"Why is the sky blue?", "What makes bread rise?"}
    written = {text for row in rows_of("out/best-of/candidates") for text in row["texts"]}
    assert {chat["messages"][1]["content"] for chat in chats} == asked
    assert {chat["messages"][2]["content"] for chat in chats} < written


def test_run_every_day(follow, tmp_path):
    follow("every-day.md")
    book = openpyxl.load_workbook(path := tmp_path / "jobs/tickets/tickets.xlsx")
    book.active["C5"] = "My parcel is lost."
    book.save(path)
    follow("every-day.md")
    assert batchgen.status("out/tickets/daily").kept_answers == 29
    assert len(rows_of("out/tickets/daily")) == 30
    assert len(list((tmp_path / "out/tickets/table/_delta_log").glob("*.json"))) == 2
