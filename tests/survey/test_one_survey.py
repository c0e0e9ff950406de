"""The checks before a run share what they fetch, parse and render."""

import gzip
import json
import random
from collections import Counter
from copy import deepcopy
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.engines.models import ModelFacts
from batchgen.errors import UsageError
from batchgen.preflight.abilities import check_task
from batchgen.preflight.sharing import load_of
from batchgen.render.renderer import Renderer
from batchgen.render.windows import read_windows
from batchgen.run.runner import Readiness
from batchgen.sources.json_files import JsonLines
from batchgen.state.documents import Cursor
from batchgen.storage.disk import Disk
from batchgen.survey import file_cache
from batchgen.survey.chain_fields import first_step
from batchgen.survey.fields import check_fields
from batchgen.survey.sampling import first_records
from batchgen.survey.survey import survey_input
from tests.support.in_process import LocalPool, submit
from tests.support.jobs import make_job, prompts, write_jsonl

RECORDS = prompts(40)
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
WRITERS = {
    "jsonl": lambda path: path.write_bytes(LINES),
    "jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES)),
    "csv": lambda path: path.write_text("id,prompt\n" + "a,b\n" * 40),
    "parquet": lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path),
}


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """Lists an input file each time that any of it is read."""
    urls, read = [], Disk.read

    def counted(self, url, *span):
        urls.extend([url] * url.startswith(f"{tmp_path}/in/"))
        return read(self, url, *span)

    monkeypatch.setattr(Disk, "read", counted)
    return urls


@pytest.mark.parametrize("extension", WRITERS)
@pytest.mark.parametrize("selection", [{}, {"where": "id != 'p0'", "sample": {"count": 50}}])
def test_a_small_file_is_fetched_once_before_its_reader_starts(
    tmp_path, monkeypatch, fetched, extension, selection
):
    (tmp_path / "in").mkdir()
    paths = [tmp_path / "in" / f"{name}.{extension}" for name in "ab"]
    for path in paths:
        WRITERS[extension](path)
    job = make_job(
        tmp_path, input={"path": "in"} | selection, request={"prompt": "{{ prompt }} {other}"}
    )
    before, start = [], LocalPool.start
    monkeypatch.setattr(LocalPool, "start", lambda *a: before.extend(fetched) or start(*a))
    assert submit(job).records.ok == (50 if selection else 80)
    assert before == list(map(str, paths))


def test_checks_that_are_given_one_listing_share_it(tmp_path, fetched):
    job = make_job(tmp_path, RECORDS)
    check_fields(survey := survey_input(job))
    assert len(first_records(survey, 1000)) == 40
    assert first_step(survey, 100) == ({"id": None, "prompt": None}, False)
    assert len(fetched) == 1


def test_a_new_listing_sees_the_file_anew(tmp_path):
    job = make_job(tmp_path, RECORDS)
    check_fields(survey_input(job))
    write_jsonl(tmp_path / "in" / "a.jsonl", prompts(40, "q"))
    assert first_records(survey_input(job), 1)[0].id == "q0"


def test_what_does_not_fit_is_fetched_again(tmp_path, monkeypatch, fetched):
    monkeypatch.setattr(file_cache, "MAX_FETCHED_BYTES", len(LINES))
    monkeypatch.setattr(file_cache, "MAX_PARSED_BYTES", 0)
    write_jsonl(tmp_path / "in" / "b.jsonl", RECORDS)
    job = make_job(tmp_path, RECORDS)
    survey = survey_input(job)
    first_records(survey, 80)
    fetched.clear()
    assert len(first_records(survey, 80)) == 80
    assert set(fetched) == {survey.files[1].url}


def test_any_range_is_as_stored_whatever_is_held(tmp_path):
    job, dice = make_job(tmp_path, RECORDS), random.Random(0)
    for _ in range(50):
        survey = survey_input(job)
        storage = survey.open(survey.files[0]).storage
        for _ in range(12):
            start, end = sorted(dice.sample(range(len(LINES) + 200), 2))
            assert storage.read(survey.files[0].url, start, end) == LINES[start:end]


@pytest.fixture
def work(monkeypatch):
    """Counts how often each record is parsed and rendered, and each renderer that is built."""
    counts = SimpleNamespace(parsed=Counter(), rendered=Counter(), renderers=0)
    read = JsonLines.read
    request = Renderer.request
    build = Renderer.__init__

    def counted_read(self, file, start):
        for raw in read(self, file, start):
            counts.parsed[raw.fields["id"]] += 1
            yield raw

    def counted_request(self, fields, *rest):
        counts.rendered[fields["id"]] += 1
        return request(self, fields, *rest)

    def counted_build(self, *arguments):
        counts.renderers += 1
        build(self, *arguments)

    monkeypatch.setattr(JsonLines, "read", counted_read)
    monkeypatch.setattr(Renderer, "request", counted_request)
    monkeypatch.setattr(Renderer, "__init__", counted_build)
    return counts


@pytest.mark.parametrize("selection", [{}, {"where": "id != 'p0'", "sample": {"count": 50}}])
def test_each_first_record_is_parsed_and_rendered_once_before_a_run(
    tmp_path, monkeypatch, work, selection
):
    write_jsonl(tmp_path / "in" / "b.jsonl", prompts(40, "q"))
    request = {"prompt": "{{ prompt }} {other}"}
    job = make_job(tmp_path, RECORDS, input={"path": "in"} | selection, request=request)

    def check(self, job, survey, revision):
        """Makes the checks of a vLLM job that read records."""
        with pytest.raises(UsageError, match="cannot do the chat task"):
            check_task(survey, ModelFacts(config={"model_type": "whisper"}))
        assert load_of(survey).records
        return Readiness()

    before = []
    start = LocalPool.start
    monkeypatch.setattr(LocalPool, "check", check)
    monkeypatch.setattr(LocalPool, "start", lambda *a: before.append(deepcopy(work)) or start(*a))
    submit(job)
    once = Counter(record["id"] for record in RECORDS + prompts(40, "q"))
    assert before == [SimpleNamespace(parsed=once, rendered=once, renderers=1)]


def test_a_check_reads_no_further_than_it_needs(tmp_path, work):
    check_fields(survey_input(make_job(tmp_path, RECORDS)))
    assert work.parsed == work.rendered == {"p0": 1}


@pytest.mark.parametrize("extension", [*WRITERS, "json"])
@pytest.mark.parametrize("room", [0, 5000, 1 << 20])
def test_records_are_the_same_wherever_an_earlier_check_stopped(
    tmp_path, monkeypatch, extension, room
):
    (tmp_path / "in").mkdir()
    write = WRITERS.get(extension, lambda path: path.write_text(json.dumps(RECORDS, indent=1)))
    write(tmp_path / "in" / f"a.{extension}")
    job = make_job(tmp_path, input={"path": "in"})
    monkeypatch.setattr(file_cache, "MAX_PARSED_BYTES", room)
    survey = survey_input(job)
    [window] = read_windows(job, survey.files, Cursor())
    for count in (1, 3, 17, 2, 40, 41):
        assert first_records(survey, count) == window.all_records()[:count]


@pytest.mark.parametrize("room", [0, 8000, 1 << 20])
def test_items_keep_their_rows_wherever_an_earlier_check_stopped(tmp_path, monkeypatch, room):
    records = [{"id": f"r{n}", "parts": ["a", "b", "c"][: n % 4]} for n in range(12)]
    job = make_job(tmp_path, records, input={"path": "in", "each": "parts"})
    monkeypatch.setattr(file_cache, "MAX_PARSED_BYTES", room)
    survey = survey_input(job)
    [window] = read_windows(job, survey.files, Cursor())
    for count in (2, 7, 1, 19):
        assert first_records(survey, count) == window.all_records()[:count]
