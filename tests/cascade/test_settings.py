import pytest

import batchgen
from batchgen.launch.commands import Command
from batchgen.launch.jobs_api import _shipped
from batchgen.launch.session import Session
from batchgen.pool.pool_spec import engine_key
from batchgen.state.spending import Spending
from tests.cascade.support import LABELS, Models, cascade_job, tickets
from tests.support.in_process import typed
from tests.support.jobs import job_file

REQUEST = {"prompt": "{{ body }}", "choices": LABELS}
CHAT = {"model": "small", "task": "chat"}


@pytest.mark.parametrize(
    ("sections", "said"),
    [
        ({"cascade": CHAT | {"agreement": 95}}, "cascade.agreement must be a share between 0 and"),
        ({"cascade": CHAT | {"agreement": 1}}, "No audit can prove 1"),
        ({"cascade": CHAT | {"confidence": 0}}, "cascade.confidence must be a share"),
        ({"cascade": CHAT | {"confidence": float("nan")}}, "cascade.confidence must be a share"),
        ({"cascade": CHAT | {"recall": -0.1}}, "cascade.recall must be a share"),
        ({"cascade": CHAT | {"recall": {"billing": 2}}}, "cascade.recall must be a share"),
        ({"cascade": CHAT | {"recall": {"biling": 0.9}}}, "Did you mean `billing`?"),
        ({"cascade": CHAT | {"agrement": 0.9}}, "Did you mean `agreement`?"),
        ({"cascade": CHAT | {"text": "{{ body }}"}}, "only an embedding model reads"),
        ({"cascade": CHAT | {"engine": {"type": "openai"}}}, "cascade.engine of type openai needs"),
        ({"cascade": {"task": "chat"}}, "cascade.model is missing"),
        ({"cascade": "m"}, "names the job's own model"),
        ({"cascade": {"model": "small", "text": "body"}}, "cascade.text prints no field"),
        ({"cascade": {"model": "small", "text": "{{ bdy }}"}}, "cascade.text uses the field `bdy`"),
        ({"cascade": "./nowhere"}, "cheap model: There is no model at"),
        ({"cascade": {"model": "s", "engine": {"type": "a:B"}}}, "Set cascade.task"),
        ({"cascade": CHAT, "request": {"prompt": "{{ body }}"}}, "needs request.choices"),
        ({"cascade": CHAT, "request": REQUEST | {"params": {"n": 2}}}, "Remove request.params.n"),
    ],
)
def test_a_mistake_is_exit_code_2_before_a_model_loads(tmp_path, sections, said):
    job = job_file(tmp_path, tickets(3), **{"request": REQUEST} | sections)
    models = Models()
    assert said in typed("submit", job, engine=models, code=2)
    assert not models.starts and not (tmp_path / "out").exists()


def test_the_short_form_takes_overrides_and_can_be_turned_off(tmp_path):
    (tmp_path / "weights").mkdir()
    file = job_file(tmp_path, request=REQUEST, cascade="weights", engine={"replicas": 4})
    spec = batchgen.load_job(file, ["cascade.agreement=0.99"]).cascade
    assert (spec.model, spec.agreement) == (str(tmp_path / "weights"), 0.99)
    assert spec.engine.replicas is None
    assert batchgen.load_job(file, ["cascade=org/other"]).cascade.model == "org/other"
    assert batchgen.load_job(file, ["cascade=null"]).cascade is None


@pytest.mark.parametrize("count", [50, 1000])
def test_plan_says_what_the_audit_takes_and_counts_both_models(tmp_path, count):
    engine = {"type": "openai", "base_url": "http://127.0.0.1:9/v1"}
    request = {"params": {"max_tokens": 4}}
    cascade_job(tmp_path, tickets(count), request=request, engine=engine)
    both = typed("plan", tmp_path / "job.yaml")
    alone = typed("plan", tmp_path / "job.yaml", "--set", "cascade=null")

    def ceiling(printed):
        return int(printed.partition("At most")[2].split()[0].replace(",", ""))

    if count == 50:
        assert "50 records are too few" in both and ceiling(both) == ceiling(alone)
    else:
        assert "answers about 200" in both and ceiling(both) > 2 * ceiling(alone)


def test_the_cheap_models_gpu_hours_cost_the_jobs_price_unless_it_has_its_own(tmp_path):
    spent = Spending(gpu_hours=1) + Spending(gpu_hours=2).by_cheap_model()
    engine = {"price_per_gpu_hour": 10}
    assert spent.cost(cascade_job(tmp_path, None, engine=engine)) == 30
    own = {"engine": {"price_per_gpu_hour": 1}}
    job = cascade_job(tmp_path, None, cascade=own, engine=engine)
    assert spent.cost(job) == spent.cost(job.cheap_job()) == 12


def test_a_cluster_gets_the_cheap_servers_key_and_both_engines_are_kept_warm(tmp_path, monkeypatch):
    monkeypatch.setenv("CHEAP_KEY", "sk-cheap-0123456789")
    engine = {"type": "openai", "base_url": "http://127.0.0.1:9/v1", "api_key_env": "CHEAP_KEY"}
    job = cascade_job(tmp_path, None, cascade={"engine": engine})
    assert _shipped(Command(name="submit", job=job)).environment["CHEAP_KEY"]
    command = Command.unpack(batchgen.api.command_for("submit", job, None, keep_warm=9).pack())
    assert [job.engine.keep_warm_s for job in command.engine_jobs] == [9, 9]


def test_the_main_engine_is_kept_from_the_audit_to_the_end(tmp_path):
    class Owner:
        def expect(self, keys):
            self.keys = keys

    job, session = cascade_job(tmp_path, None), Session("auto")
    session._owner = owner = Owner()
    session.pool_spec(job, None, next_job=job)
    assert owner.keys == [engine_key(job)] * 2
    session.pool_spec(job, None)
    assert owner.keys == [engine_key(job)]
