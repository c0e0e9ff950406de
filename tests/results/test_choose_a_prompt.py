"""The commands of docs/choose-a-prompt.md, on a table in which only some records have a label."""

import csv
import re
import shlex

import openpyxl
import pytest
import yaml

from tests.support.in_process import typed
from tests.support.jobs import ROOT, rows_of, write_jsonl
from tests.support.server import answer

TRIALS = ["plain", "explained", "examples"]
TOPICS = ["billing", "delivery", "account"]
COLUMNS = ["ID", "Body", "Topic"]
TICKETS = [[n, f"Ticket number {n}", TOPICS[n % 3] if n % 2 else None] for n in range(1, 81)]


def write_tickets(path):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [COLUMNS, *TICKETS]:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *TICKETS])
    else:
        write_jsonl(path, [dict(zip(COLUMNS, row, strict=True)) for row in TICKETS])


def commands_on_the_page():
    page = (ROOT / "docs/choose-a-prompt.md").read_text().replace("\\\n", "")
    lines = re.findall(r"^batchgen (?!engines)(.*)", page, re.M)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("table", ["tickets.xlsx", "tickets.csv", "tickets.jsonl"])
def test_only_labelled_records_are_sampled(tmp_path, monkeypatch, server, table):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "jobs/tickets"
    folder.mkdir(parents=True)
    write_tickets(folder / table)
    for name in TRIALS:
        job = yaml.safe_load((ROOT / f"jobs/tickets/{name}.yaml").read_text())
        job |= {"input": table, "engine": {"type": "openai", "base_url": server.url}}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(job))
    server.script = lambda body, tries: answer(body, "billing")

    printed = "".join(typed(*words) for words in commands_on_the_page())

    assert len(re.findall(r"% +\d+ of 24", printed)) == len(TRIALS)
    samples = [[int(row["id"]) for row in rows_of(f"out/{name}")] for name in TRIALS]
    labelled = {id_ for id_, _, topic in TICKETS if topic}
    assert samples[0] == samples[1] == samples[2]
    assert len(samples[0]) == 24 and set(samples[0]) <= labelled
    _header, *exported = openpyxl.load_workbook("labels.xlsx").active.values
    assert [text for _, _, text in exported] == ["billing"] * len(TICKETS)
