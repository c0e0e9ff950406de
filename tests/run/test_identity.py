"""What makes two requests, two readings of a file or two engines the same."""

import json

import pytest
from aiohttp import web

import batchgen
from batchgen.engines import Engine
from batchgen.errors import UnreadableFileError, UsageError
from batchgen.state import tables
from batchgen.state.output import Output
from tests.support.in_process import Echo, submit
from tests.support.jobs import make_job, prompts, rows_of, write_jsonl
from tests.support.server import Server, answer


def run_with(folder, engine, build=Echo, *, same_model=False, **sections):
    """Adds a record, so that the run needs its engine."""
    name = f"f{len(list(folder.glob('in/*')))}"
    write_jsonl(folder / "in" / f"{name}.jsonl", prompts(1, name))
    return submit(make_job(folder, engine=engine, **sections), build, same_model=same_model)


def everything_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    tasks = [tables.from_bytes(path.read_bytes()) for path in files if path.suffix == ".arrow"]
    stored = [path.read_bytes().decode("latin-1") for path in files]
    return " ".join([*stored, *(str(one.to_pylist()) for one in tasks), str(rows_of(folder))])


def test_equal_bodies_of_different_kinds_are_different_requests(tmp_path):
    class Both(Engine):
        async def send(self, request):
            if request.kind == "classify":
                return {"data": [{"index": 0, "label": "spam", "probs": [0.25, 0.75]}]}
            return answer(request.body)

    urls = ["/v1/embeddings", "/classify", "/v1/embeddings"]
    job = make_job(tmp_path, [{"url": url, "body": {"input": "win"}} for url in urls])
    submit(job, Both)
    assert [(r["embedding"], r["text"], r["deduplicated"]) for r in rows_of(job)] == [
        ([3, 0.5], None, False),
        (None, "spam", False),
        ([3, 0.5], None, True),
    ]


OWN = {"type": "tests.support.in_process:Echo", "args": {"size": "small"}}
COMMAND = {"type": "openai", "command": ["echo", "small", "{port}"]}


@pytest.mark.parametrize(
    ("then", "now", "key"),
    [
        (OWN, {}, "engine.type"),
        (OWN, OWN | {"args": {"size": "large"}}, "engine.args"),
        (COMMAND, COMMAND | {"command": ["echo", "large", "{port}"]}, "engine.command"),
        (
            {"type": "sagemaker", "endpoint_name": "a"},
            {"type": "sagemaker", "endpoint_name": "b"},
            "endpoint_name",
        ),
        ({}, {"args": {"load_format": "dummy"}}, "load_format"),
    ],
)
def test_another_engine_needs_the_users_word_and_is_listed(tmp_path, then, now, key):
    first = run_with(tmp_path, then)
    with pytest.raises(UsageError, match=f"(?s){key}.*--same-model"):
        run_with(tmp_path, now)
    assert batchgen.status(tmp_path / "out") == first
    assert len(run_with(tmp_path, now, same_model=True).engines) == 2
    assert [run_with(tmp_path, engine).exit_code for engine in (now, then)] == [0, 0]


def test_replaced_weights_are_noticed(tmp_path):
    (tmp_path / "model").mkdir()
    for weights in (b"first", b"first"):
        (tmp_path / "model/model.safetensors").write_bytes(weights)
        run_with(tmp_path, {}, model="./model")
    (tmp_path / "model/model.safetensors").write_bytes(b"other")
    with pytest.raises(UsageError, match="the model's files"):
        run_with(tmp_path, {}, model="./model")


@pytest.fixture
def second_server():
    running = Server()
    yield running
    running.stop()


@pytest.mark.parametrize(("name", "is_allowed"), [("m", True), ("other", False), (None, False)])
def test_a_new_address_must_reply_with_the_same_name(
    tmp_path, server, second_server, name, is_allowed
):
    second_server.script = lambda body, _: answer(body) | {"model": name}
    engines = [{"type": "openai", "base_url": one.url} for one in (server, second_server)]
    run_with(tmp_path, engines[0], None)
    if not is_allowed:
        with pytest.raises(UsageError, match=r"engine\.base_url: replies named `m` then"):
            run_with(tmp_path, engines[1], None)
        assert not second_server.seen
    summary = run_with(tmp_path, engines[1], None, same_model=not is_allowed)
    assert [one["engine.base_url"] for one in summary.engines] == [server.url, second_server.url]


@pytest.mark.parametrize(
    "cards", [[{"id": "m", "root": "large"}], [{"id": "other"}], [{"id": "a"}, {"id": "b"}]]
)
def test_a_server_that_lists_another_model_is_refused_whatever_it_replies(tmp_path, server, cards):
    engine = {"type": "openai", "base_url": server.url}
    server.models = lambda: web.json_response({"data": [{"id": "m", "root": "small"}]})
    run_with(tmp_path, engine, None)
    server.models = lambda: web.json_response({"data": cards})
    with pytest.raises(UsageError, match="the server's model"):
        run_with(tmp_path, engine, None)


@pytest.mark.parametrize(
    "engine",
    [
        OWN | {"args": {"accessToken": "${GIVEN}"}},
        OWN | {"args": {"pass": {"phrase": "${GIVEN}"}}},
        COMMAND | {"command": ["echo", "--header", "X-Team: ${GIVEN}", "{port}"]},
    ],
)
def test_variables_are_stored_as_they_were_written(tmp_path, monkeypatch, engine):
    monkeypatch.setenv("GIVEN", f'hush"é-{tmp_path.name}')
    assert "${GIVEN}" in json.dumps(run_with(tmp_path, engine).engines)
    assert "hush" not in everything_in(tmp_path / "out")


def test_a_variable_decides_unless_it_is_a_credential(tmp_path, monkeypatch):
    engine = OWN | {"args": {"apiKey": "${A}", "size": "${B}"}}
    for key in ("key-of-monday", "key-of-tuesday"):
        monkeypatch.setenv("A", key)
        monkeypatch.setenv("B", "a small one")
        assert len(run_with(tmp_path, engine).engines) == 1
    monkeypatch.setenv("B", "a large one")
    with pytest.raises(UsageError, match="a variable in it has another value"):
        run_with(tmp_path, engine)


@pytest.mark.parametrize("wrap", [dict, lambda **key: {"extra_body": key}])
def test_a_key_among_the_parameters_is_sent_and_not_stored(tmp_path, server, wrap):
    def script(body, tries):
        refusal = {"error": {"message": f"{body['api_key']} at ?code=hush-query"}}
        return web.json_response(refusal, status=400) if "f10" in str(body) else None

    server.script = script
    engine = {"type": "openai", "base_url": f"{server.url}?code=hush-query"}
    for key in ("hush-monday", "hush-tuesday"):
        run_with(tmp_path, engine, None, request={"params": wrap(api_key=key)})
        assert server.bodies[-1]["api_key"] == key
    assert rows_of(tmp_path / "out")[1]["error_message"] == "*** at ?***"
    assert "hush" not in everything_in(tmp_path / "out")


def test_a_changed_reading_setting_is_changed_input(tmp_path):
    def job(**csv):
        return make_job(tmp_path, input={"path": "in", "csv": csv})

    write_jsonl(tmp_path / "in/plain.jsonl", prompts(1))
    (tmp_path / "in/a.csv").write_bytes("prompt\nżółw\n".encode("cp1250"))
    with pytest.raises(UnreadableFileError, match=r"a\.csv: line 2 .*input\.csv\.encoding"):
        submit(job())
    submit(job(encoding="cp1252"))
    plain = rows_of(job())[1]
    with pytest.raises(UsageError, match=r"a\.csv: read otherwise, since input\.csv\.encoding"):
        submit(job(encoding="cp1250"))
    submit(job(encoding="cp1250"), sync_input=True)
    assert (rows_of(job())[0]["text"], rows_of(job())[1]) == ("re: żółw", plain)
    assert submit(job(encoding="cp1250", delimiter=","), None).records.ok == 2


def test_a_store_that_ignores_conditions_needs_the_users_word(tmp_path):
    job = make_job(tmp_path, prompts(3))
    output = Output.open(job.output)
    output.storage.create = lambda url, data: output.storage.put(url, data) or True
    with pytest.raises(UsageError, match=r"output\.single_writer"):
        submit(job, output=output)
    job = make_job(tmp_path, output={"path": "out", "single_writer": True})
    assert submit(job, output=output).records.ok == 3
