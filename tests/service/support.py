"""The real service on loopback, with the real client, over pools in this process."""

import asyncio
import json
import threading
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import httpx
import openai
import yaml
from prometheus_client.parser import text_string_to_metric_families

from batchgen.replica import publisher
from batchgen.service import batch_driver, webhooks
from batchgen.service import serving as starting
from batchgen.service.serving import Service, bind
from batchgen.state import lease
from batchgen.state.output import Output
from tests.programs.support import Engines
from tests.support.in_process import Echo, LocalPool, SharedPool
from tests.support.jobs import wait_for
from tests.support.server import prompt_of

CHAT = "/v1/chat/completions"
KEYS = {"search": "key-of-search", "ads": "key-of-ads"}
ADMIN_KEY = "key-of-the-admin"
KEYS_TEXT = ",".join(f"{team}={key}" for team, key in KEYS.items())


def shorten_pauses(monkeypatch):
    monkeypatch.setattr(starting, "_POLL_INTERVAL_S", 0.05)
    monkeypatch.setattr(publisher, "JOURNAL_INTERVAL_S", 0.05)
    monkeypatch.setattr(batch_driver, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(webhooks, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(lease, "HEARTBEAT_S", 0.2)


def holding(is_held):
    return Engines(lambda body: asyncio.sleep(600) if is_held(prompt_of(body)) else None)


def model_file(folder, name="m", **sections):
    (path := folder / f"{name.replace('/', '-')}.yaml").write_text(
        yaml.safe_dump({"model": name} | sections)
    )
    return str(path)


def line(id_, text=None, **body):
    messages = [{"role": "user", "content": text or id_}]
    body = {"model": "m", "messages": messages} | body
    return {"custom_id": id_, "method": "POST", "url": CHAT, "body": body}


def lines(count, tag="p", **body):
    return [line(f"{tag}{n}", **body) for n in range(count)]


def as_file(requests):
    return b"".join(
        (r if isinstance(r, bytes) else json.dumps(r).encode()) + b"\n" for r in requests
    )


class Client(openai.OpenAI):
    def create(self, requests, endpoint=CHAT, **options):
        file = self.files.create(file=("in.jsonl", as_file(requests)), purpose="batch")
        return self.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options
        )

    def until(self, batch, holds=None):
        def has_ended(found):
            return found.status in ("completed", "failed", "expired", "cancelled")

        return wait_for(lambda: (holds or has_ended)(b := self.batches.retrieve(batch.id)) and b)

    def read(self, file_id):
        texts = self.files.content(file_id).text.splitlines() if file_id else []
        return list(map(json.loads, texts))

    def answers(self, batch):
        found = self.read(batch.output_file_id)
        return [
            (one["custom_id"], one["response"]["body"]["choices"][0]["message"]["content"])
            for one in found
        ]


def client(port, team="search"):
    return Client(
        base_url=f"http://127.0.0.1:{port}/v1", api_key=KEYS.get(team, team), max_retries=0
    )


class Scrape:
    def __init__(self, port, key=ADMIN_KEY):
        headers = {"Authorization": f"Bearer {KEYS.get(key, key)}"}
        reply = httpx.get(f"http://127.0.0.1:{port}/metrics", headers=headers)
        self.text = reply.raise_for_status().text
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """Sums the samples that have these labels."""
        named = [one for one in self.samples if one.name == f"batchgen_{name}"]
        values = [one.value for one in named if labels.items() <= one.labels.items()]
        assert values, self.text
        return sum(values)

    @property
    def counters(self):
        return sorted(line for line in self.text.splitlines() if "_total{" in line)

    @property
    def engine_state(self):
        states = [one for one in self.samples if one.name == "batchgen_engine_state"]
        (state,) = (one.labels["state"] for one in states if one.value)
        return state


class LocalEngines:
    def __init__(self, stack, models, engine, fit):
        jobs = models.jobs.items()
        self._pools = {name: stack.enter_context(SharedPool(job, engine)) for name, job in jobs}
        self.fit_together = lambda names: fit or len(names) < 2

    def runner(self, model, input_bytes):
        return _Runner(None, shared=self._pools[model])

    def is_loaded(self, model):
        return self._pools[model].is_running

    def tidy(self):
        pass


class _Runner(LocalPool):
    def start(self, work):
        self.output = Output.open(work.job.output)
        return super().start(work)


class _Stop(Exception):
    pass


@contextmanager
def serving(folder, *files, engine=Echo, state=None, fit=True):
    """Yields its port."""
    with mock.patch.dict("os.environ", BATCHGEN_API_KEYS=KEYS_TEXT, BATCHGEN_ADMIN_KEY=ADMIN_KEY):
        service = Service(files or [model_file(folder)], state or str(folder / "state"))
    ready, ending, errors = threading.Event(), threading.Event(), []

    def check():
        if ending.is_set():
            raise _Stop

    def run():
        try:
            with ExitStack() as stack, suppress(_Stop):
                service.run(
                    listener, lambda m: LocalEngines(stack, m, engine, fit), ready.set, check
                )
        except BaseException as error:
            errors.append(error)
        finally:
            ready.set()

    listener = bind("127.0.0.1", 0)
    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        ready.wait()
        if not errors:
            yield listener.getsockname()[1]
    finally:
        ending.set()
        thread.join()
    if errors:
        raise errors[0]
