"""The warning that a limit will be reached, held against what the job then spends."""

import asyncio
import io
import json
import random
from collections import Counter

import pytest

from batchgen.cli.progress import ProgressDisplay
from batchgen.cli.text import summary_text
from batchgen.engines import Engine
from batchgen.errors import LimitError
from batchgen.records import InvalidRecord
from batchgen.results.status import as_interrupted, first_summary
from batchgen.results.summary import ReplicaStatus
from batchgen.run.account import Account
from batchgen.run.progress import Progress
from batchgen.scheduler.messages import StatusUpdate
from batchgen.state.documents import Selection
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output
from batchgen.state.spending import Spending
from batchgen.state.tally import Tally
from tests.cascade.support import cascade_job, reply_to, tickets
from tests.support.in_process import submit, typed
from tests.support.jobs import make_job, prompts, write_jsonl
from tests.support.server import WARM_UP, answer, prompt_of

pytestmark = pytest.mark.usefixtures("virtual_clock")

TOKENS = 5  # for each answer
ENGINE = {"max_concurrency": 20}  # at 0.5 s each, that is 40 answers a second


class Slow(Engine):
    async def send(self, request):
        await asyncio.sleep(0.5)
        return self.reply(request.body)

    def reply(self, body):
        return answer(body)


class BilledByWord(Slow):
    def reply(self, body):
        usage = {"prompt_tokens": len(prompt_of(body).split()), "completion_tokens": 2}
        return answer(body) | {"usage": usage}


def refusing(is_refused):
    class Refusing(Slow):
        def reply(self, body):
            if prompt_of(body) != WARM_UP and is_refused(prompt_of(body)):
                raise InvalidRecord("Refused.")
            return answer(body)

    return Refusing


def limited(folder, records=None, **limits):
    return make_job(folder, records, engine=ENGINE, limits=limits)


def warnings_until_stopped(job, engine=Slow, **options):
    """Returns the running job's summaries that have a forecast."""
    shown = []
    with pytest.raises(LimitError):
        submit(job, engine, show=shown.append, **options)
    return [summary for summary in shown[:-1] if summary.limit_forecasts]


def assert_ends_unwarned(job, engine=Slow, **options):
    shown = []
    last = submit(job, engine, show=shown.append, **options)
    assert [summary.limit_forecasts for summary in shown if summary.limit_forecasts] == []
    return last


def spent_tokens(summary):
    return summary.spent.prompt_tokens + summary.spent.completion_tokens


def test_a_limit_is_foretold_early_with_its_time_its_share_and_the_need(tmp_path):
    job = limited(tmp_path, prompts(1600), max_tokens=800 * TOKENS, max_failed_records=5)
    warned = warnings_until_stopped(job)
    first = warned[0]
    (forecast,) = first.limit_forecasts
    assert first.records.ok < 300
    assert (forecast.key, forecast.limit) == ("max_tokens", 4000)
    assert forecast.needed == pytest.approx(1600 * TOKENS, rel=0.05)
    assert forecast.share_done == pytest.approx(0.5, abs=0.03)
    assert forecast.time_left_s == pytest.approx((800 - first.records.ok) / 40, rel=0.3)

    forecast.needed, forecast.share_done, forecast.time_left_s = 8012.3, 0.5, 75
    said = (
        "Warning: limits.max_tokens (4,000) will stop the job in about 1 min 15 s, 50% of the way "
        "through the records. The whole job would need about 8,010."
    )
    assert said in summary_text(first)
    assert as_interrupted(first).limit_forecasts == []
    screen = io.StringIO()
    with ProgressDisplay(screen, "") as display:
        for summary in warned:
            display.show(summary)
    assert screen.getvalue().count("Warning: ") == 1
    assert "limits.max_tokens in 1 min 15 s" in screen.getvalue()

    (stopped,) = json.loads(typed("status", job.output.path, "--json"))["limit_forecasts"]
    assert stopped["needed"] == pytest.approx(1600 * TOKENS, rel=0.05)
    assert "The whole job would need about" in typed("status", job.output.path)
    assert "interrupted at max_tokens" in typed("list", tmp_path)


def test_a_resume_counts_what_earlier_runs_spent_and_forgets_their_warning(tmp_path):
    warnings_until_stopped(limited(tmp_path, prompts(1600), max_tokens=600 * TOKENS))
    warned = warnings_until_stopped(limited(tmp_path, max_tokens=1200 * TOKENS))
    (forecast,) = warned[0].limit_forecasts
    assert forecast.limit == 1200 * TOKENS
    assert forecast.needed == pytest.approx(1600 * TOKENS, rel=0.05)
    assert forecast.share_done == pytest.approx(0.75, abs=0.03)
    assert_ends_unwarned(limited(tmp_path, max_tokens=1610 * TOKENS))


def test_a_retry_is_judged_by_the_rows_that_it_runs(tmp_path):
    submit(make_job(tmp_path, prompts(1600)))
    options = {"add_input": False, "retry": Selection(where="row % 2 == 0")}
    warned = warnings_until_stopped(limited(tmp_path, max_tokens=2000 * TOKENS), **options)
    (forecast,) = warned[0].limit_forecasts
    assert forecast.needed == pytest.approx(2400 * TOKENS, rel=0.03)
    assert forecast.share_done == pytest.approx(0.5, abs=0.05)
    assert "through the rows to retry" in summary_text(warned[0])
    assert_ends_unwarned(limited(tmp_path, max_tokens=2410 * TOKENS), **options)


def test_the_answers_that_a_sync_keeps_cost_nothing(tmp_path):
    records = [{"id": n, "prompt": f"{n:04} old"} for n in range(2000)]
    submit(make_job(tmp_path, records))
    for record in records[::4]:
        record["prompt"] = record["prompt"].replace("old", "new")
    write_jsonl(tmp_path / "in/a.jsonl", records)
    last = assert_ends_unwarned(limited(tmp_path, max_tokens=2550 * TOKENS), sync_input=True)
    assert last.sync.run == 500


def test_long_prompts_that_are_sent_first_raise_no_false_alarm(tmp_path):
    dice = random.Random(0)
    lengths = [400 if n % 5 == 0 else 20 for n in range(1500)]
    texts = [" ".join(f"w{dice.randrange(9999)}" for _ in range(length)) for length in lengths]
    need = sum(lengths) + 2 * len(lengths)
    job = limited(tmp_path, [{"prompt": text} for text in texts], max_tokens=round(need * 1.3))
    assert spent_tokens(assert_ends_unwarned(job, BilledByWord)) == pytest.approx(need, rel=0.01)


def test_steady_failures_are_foretold_and_an_early_burst_is_not(tmp_path):
    tries = Counter()

    def is_among_the_first(_):
        tries["all"] += 1
        return tries["all"] <= 30

    assert_ends_unwarned(
        limited(tmp_path, prompts(800), max_failed_records=60), refusing(is_among_the_first)
    )
    job = limited(tmp_path / "steady", prompts(1600), max_failed_records=160)
    warned = warnings_until_stopped(job, refusing(lambda prompt: prompt[-1] in "05"))
    assert warned[0].limit_forecasts[0].needed == pytest.approx(320, rel=0.2)


def test_a_cascade_s_cheap_rows_are_not_charged_to_the_main_model(tmp_path, monkeypatch):
    monkeypatch.setattr("batchgen.cascade.audit.new_salt", lambda: "0")

    class BothModels(Engine):
        async def send(self, request):
            if request.body["model"] == "large":
                await asyncio.sleep(0.5)
            return reply_to(request.body)

    def job(records, max_tokens):
        limits = {"max_tokens": max_tokens}
        return cascade_job(tmp_path, records, engine=ENGINE, limits=limits)

    warned = warnings_until_stopped(job(tickets(3000), 3500 * TOKENS), BothModels)
    (forecast,) = warned[0].limit_forecasts
    assert forecast.stage is None
    last = assert_ends_unwarned(job(None, round(forecast.needed * 1.02)), BothModels)
    assert last.cascade.cheap > 1500
    needs = [summary.limit_forecasts[0].needed for summary in warned]
    assert needs == pytest.approx([spent_tokens(last)] * len(needs), abs=20 * TOKENS)


def test_a_limit_that_the_cheap_model_will_reach_is_foretold_at_its_prices(tmp_path):
    class BothModels(Slow):
        def reply(self, body):
            return reply_to(body)

    def priced(price):
        return ENGINE | {"price_per_million_tokens": {"prompt": price, "completion": price}}

    sections = {"engine": priced(1e8), "cascade": {"engine": priced(1e6)}}
    job = cascade_job(tmp_path, tickets(1600), limits={"max_cost": 800 * TOKENS}, **sections)
    first, *_ = warnings_until_stopped(job, BothModels)
    (forecast,) = first.limit_forecasts
    assert forecast.needed == pytest.approx(1600 * TOKENS, rel=0.05)
    assert forecast.share_done == pytest.approx(0.5, abs=0.03)
    assert "through asking the cheap model. The whole job would need over" in summary_text(first)


class MadeUpRun:
    """Reports to a real `Progress` for four replicas, each with a GPU and 5 answers a second."""

    def __init__(self, folder, **limits):
        engine = ENGINE | {"price_per_gpu_hour": 3600}
        with pytest.raises(LimitError):
            submit(limited(folder, prompts(4000), max_tokens=1))
        job = make_job(folder, engine=engine, limits=limits)
        output = Output.open(job.output)
        self.ledger = Ledger(output)
        self.account = Account(job, output, 2, Tally(), 0)
        self.progress = Progress(job, first_summary(output, output.require_job()), self.account)
        self.answers = [0, 0, 0, 0]

    def run(self, seconds, loaded):
        """Returns the forecasts of each second, in which only some replicas have `loaded`."""
        forecasts = []
        for _ in range(seconds):
            asyncio.run(asyncio.sleep(1))
            for index in range(loaded):
                self.answers[index] += 5
            self.account.total += Spending(prompt_tokens=25 * loaded, gpu_hours=4 / 3600)
            forecasts += self.progress.running(self.ledger, self._update()).limit_forecasts
        return forecasts

    def _update(self):
        update = StatusUpdate()
        for index, count in enumerate(self.answers):
            update.replicas.append(ReplicaStatus(str(index), gpus=1, records=count))
        left = sum(self.answers)
        for task in self.ledger.pending.values():
            update.unpublished[task.name] = Tally(ok=min(left, task.records))
            left -= min(left, task.records)
        return update


def test_the_time_to_load_a_model_counts_once(tmp_path):
    need = 4 * 60 + 3 * 30 + 4000 / 5  # in GPU seconds, each of which costs 1
    run = MadeUpRun(tmp_path, max_gpu_hours=1.1 * need / 3600, max_cost=0.7 * need)
    forecasts = run.run(60, loaded=0) + run.run(30, loaded=1) + run.run(40, loaded=4)
    assert {forecast.key for forecast in forecasts} == {"max_cost"}
    assert forecasts[-1].needed == pytest.approx(need, rel=0.05)


def test_nothing_is_foretold_until_the_input_is_read(tmp_path, monkeypatch):
    run = MadeUpRun(tmp_path, max_tokens=2000 * TOKENS)
    with monkeypatch.context() as patch:
        patch.setattr(run.ledger.preparation, "awaiting_exchange", lambda: run.ledger.snapshots)
        assert run.run(20, loaded=4) == []
    assert run.run(20, loaded=4)
