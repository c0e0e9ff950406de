"""Reading a job file, and what its mistakes are told as."""

import pytest

from batchgen import secrets
from batchgen.errors import UsageError
from batchgen.spec.loading import load_job
from batchgen.spec.params import round_params
from batchgen.spec.resolving import JobFileWarning

SHORTEST = "input: in\nmodel: acme/m\noutput: out\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "nightly.yaml").write_bytes(text.encode(encoding))
        return load_job(tmp_path / "nightly.yaml", overrides)

    return load


def test_the_shortest_job_has_paths_relative_to_its_file(load, tmp_path):
    job = load(SHORTEST)
    assert (job.name, job.model.name, job.engine.type) == ("nightly", "acme/m", "vllm")
    assert (job.input.path, job.output.path) == ([f"{tmp_path}/in"], f"{tmp_path}/out")


def test_overrides_are_typed_and_relative_to_the_current_folder(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    job = load(SHORTEST, "output=o", "request.params.stop=[a, b]", "request.prompt={{ a }}: b")
    assert (job.input.path, job.output.path) == ([f"{tmp_path}/in"], f"{tmp_path}/here/o")
    assert (job.request.params, job.request.prompt) == ({"stop": ["a", "b"]}, "{{ a }}: b")


def test_variables_expand_everywhere_but_under_request(load, monkeypatch):
    monkeypatch.setenv("DAY", "007")
    monkeypatch.delenv("SIZE", raising=False)
    text = (
        "input: s3://b/${DAY}/\nmodel: m\noutput: gs://b/$${DAY}\nrequest:\n  system: ${DAY}\n"
        "engine:\n  replicas: ${SIZE:-2}\n  args:\n    max_model_len: ${SIZE:-8192}\n"
    )
    with pytest.warns(JobFileWarning, match=r"nightly\.yaml:5: request\.system"):
        job = load(text)
    assert (job.input.path, job.output.path) == (["s3://b/007"], "gs://b/${DAY}")
    assert (job.engine.replicas.max, job.engine.args) == (2, {"max_model_len": 8192})
    assert job.request.system == "${DAY}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_job_file_saved_on_windows_reads_the_same(load, encoding):
    text = SHORTEST + "request:\n  prompt: |\n    Résumé\n    {{ a }}\n"
    assert load(text.replace("\n", "\r\n"), encoding=encoding) == load(text)


def test_values_mean_what_people_take_them_to(load):
    job = load(
        SHORTEST + "request:\n  choices: [yes, no, 007, 12:30, 2026-01-02]\n"
        "  params: {max_tokens: '256', min_p: 1e-5, stop: '1'}\n"
        "engine: {args: {enforce-eager: no}}\n"
    )
    assert job.request.choices == ["yes", "no", "007", "12:30", "2026-01-02"]
    assert job.request.params == {"max_tokens": 256, "min_p": 1e-5, "stop": "1"}
    assert job.engine.args == {"enforce_eager": False}


def test_a_job_file_in_a_code_page_is_refused_by_its_line(load):
    with pytest.raises(UsageError, match=r"nightly\.yaml:5: this is not UTF-8"):
        load(SHORTEST + "request:\n  prompt: Zażółć {{ a }}\n", encoding="cp1250")


def test_what_a_variable_under_engine_stood_for_is_learnt(load, monkeypatch):
    monkeypatch.setattr(secrets, "_expanded", {})
    monkeypatch.setenv("PASS", "open sesame")
    monkeypatch.setenv("DAY", "monday")
    load(SHORTEST + "name: ${DAY}\nengine: {args: {a: '${PASS}', b: '${NEVER_SET:-x}'}}")
    assert secrets.expansions() == {"PASS": "open sesame"}


@pytest.mark.filterwarnings("error")
def test_other_parameters_pass_in_silence(load):
    names = ["min_tokens", "prompt_logprobs", "stop_token_ids", "bad_words", "length_penalty"]
    job = load(SHORTEST, *(f"request.params.{name}=1" for name in names))
    assert job.request.params == dict.fromkeys(names, 1)


def test_a_dot_in_a_retrys_parameter_leads_into_an_object():
    given = {"chat_template_kwargs.enable_thinking": False, "max_tokens": "64"}
    wanted = {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 64}
    assert round_params(given) == wanted


def test_a_schema_may_be_a_file_beside_the_job(load, tmp_path):
    (tmp_path / "schema.json").write_text('{\n\t"title": "\\ud83d\\ude42"\n}')
    job = load(SHORTEST + "request: {json_schema: schema.json}")
    assert job.request.json_schema == {"title": "🙂"}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("engine:\n  replcas: 2", "5: engine.replcas is not a known key. Did you mean `replicas`?"),
        ("request:\n  temperature: 0", "Did you mean `request.params.temperature`?"),
        ("prompt: x", "4: prompt is not a known key. Did you mean `request.prompt`?"),
        ("engine:\n  replicas: 0", "5: engine.replicas must be a whole number from 1"),
        ("engine:\n  type: vlm", "Did you mean `vllm`?"),
        ("engine:\n  type: openai", "4: engine of type openai needs either base_url or command"),
        (
            "request:\n  task: chatting",
            "5: request.task should be 'chat', 'completion', 'embedding',",
        ),
        ("request:\n  params:\n    top_p: 0,5", "6: request.params.top_p: `0,5` is not a number"),
        ("request:\n  params: {temperature: -1}", "5: request.params.temperature: `-1` is out of"),
        ("request:\n  params: {max_tokens: 2.5}", "`2.5` is not a whole number"),
        ("request:\n  params: {seed: true}", "`True` is not a number"),
        ("request:\n  params: {model: x}", "5: request.params.model: this is not a parameter"),
        ("request:\n  prompt: {{ a }}", "5: put quotes around text that starts with `{{`"),
        ("request:\n  json_schema: none.json", "5: request.json_schema: Cannot read"),
        ("retry: 3", "4: retry should hold `key: value` pairs"),
        ("name:", "4: name has no value"),
        ("name: ${NEVER_SET}", "4: name needs the variable NEVER_SET"),
        ("model: again", "4: `model` is set twice"),
        ("retry:\n\tmax_attempts: 2", "Indent with spaces"),
        ("name:\xa0x\nretry: {}", "no-break space"),
        ("name: !!python/object/apply:os.getcwd ''", "4: not valid YAML"),
    ],
)
def test_a_mistake_gives_the_file_the_line_and_the_fix(load, tmp_path, more, message):
    with pytest.raises(UsageError) as raised:
        load(SHORTEST + more)
    assert str(raised.value).startswith(f"{tmp_path}/nightly.yaml:")
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("engine.replcas=2", "--set engine.replcas is not a known key"),
        ("engine", "--set takes key=value"),
        ("input=ftp://host/a", "--set input.path: ftp://host/a is not a local path"),
    ],
)
def test_a_mistake_in_an_override_names_it(load, override, message):
    with pytest.raises(UsageError, match=message):
        load(SHORTEST, override)


def test_a_missing_file_or_key_is_one_line(load, tmp_path):
    with pytest.raises(UsageError, match=r"^Cannot read .*none\.yaml: No such file[^\n]*$"):
        load_job(tmp_path / "none.yaml")
    with pytest.raises(UsageError, match=r"output is missing; add it\.$"):
        load("input: in\nmodel: m\n")


def test_a_key_typed_in_place_of_its_variable_is_not_echoed(load):
    with pytest.raises(UsageError, match="name of a variable") as raised:
        load(SHORTEST + "engine: {api_key_env: sk-hush-hush}")
    assert "hush" not in str(raised.value)


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES, "check its aliases"),
        ("a: &a [*a]", "check its aliases"),
        ("a: &a {<<: *a}", "nested"),
        ("a: " + "[" * 600, "nested"),
        ("#" * (2 << 20), "over 1 MiB"),
        ("", "not a job file"),
    ],
    ids=range(6),
)
def test_a_file_beyond_the_limits_is_refused(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)
