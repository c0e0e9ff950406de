"""Refuses an engine that may serve another model than the one which gave the job's answers."""

import asyncio
import itertools
import json
import shlex
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import tenacity

from batchgen.cascade.audit import samples_so_far
from batchgen.engines import model_digests
from batchgen.engines.base import SlowDown, TryAgain
from batchgen.errors import BatchgenError, UsageError, listed
from batchgen.replica import health
from batchgen.secrets import as_written, without_secrets
from batchgen.spec.fingerprint import differences, digest_of_text
from batchgen.spec.job import Job
from batchgen.state import journal, parts
from batchgen.state.documents import RunRecord
from batchgen.state.ledger import Ledger
from batchgen.state.output import Output

# An identity has the job's settings under `engine.` keys. Its other keys are facts that were
# found out, such as the digest of a folder of weights.
_SETTING_PREFIX = "engine."
_ADDRESS = "engine.base_url"
_LISTED_MODEL = "the server's model"
_MAX_PARTS = 8
_MAX_NAME_CHARS = 100
TRANSIENT_ERRORS = (TryAgain, SlowDown, TimeoutError)

_Digests = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class EngineIdentity:
    shown: dict[str, str]  # the values as the job file has them, so that they can be stored
    digests: dict[str, str]  # of what they were expanded to, less credentials

    @classmethod
    def of_job(cls, job: Job) -> "EngineIdentity":
        shown = {}
        digests = {}
        for key, value in _identifying_values(job).items():
            if value:
                shown[key] = _text(without_secrets(as_written(value)))
                digests[key] = digest_of_text(_text(value))
        return cls(shown, digests)


def require_same_model(
    job: Job, current: EngineIdentity, records: list[RunRecord], output: Output, ledger: Ledger
) -> None:
    """Earlier engines all served one model, so it is enough to match any of them."""
    changes_by_run = [_changes(record, current) for record in _best_informed(records)]
    if changes_by_run and all(changes_by_run):
        raise _refusal(output, changes_by_run[-1])
    if not job.engine.base_url:
        return
    matching = []
    for record in records:
        is_complete = record.engine and record.only_keys is None
        if is_complete and not _changes(record, current):
            matching.append(record.digests or {})
    if any(digests[_ADDRESS] == current.digests[_ADDRESS] for digests in matching):
        return
    # The address is new. If the servers' lists of models could not be compared, a reply must tell.
    was_listed = any(_LISTED_MODEL in digests for digests in matching)
    lists_agree = was_listed and _LISTED_MODEL in current.digests
    _compare_replies(job, output, ledger, needs_name=bool(matching) and not lists_agree)


def _best_informed(records: list[RunRecord]) -> list[RunRecord]:
    """Leaves out a run if another found out more about the same engine.

    A fact that a run did not know would match any engine.
    """
    answered = [record for record in records if record.engine]
    all_digests = {_digests_of(record) for record in answered}
    best = []
    for record in answered:
        digests = _digests_of(record)
        if not any(_knows_more(other, digests) for other in all_digests):
            best.append(record)
    return best


def _digests_of(record: RunRecord) -> _Digests:
    return frozenset((record.digests or {}).items())


def _knows_more(digests: _Digests, other: _Digests) -> bool:
    """A further setting makes it another engine. A further fact is about the same one."""
    if not digests > other:
        return False
    return not any(key.startswith(_SETTING_PREFIX) for key, _ in digests - other)


def _changes(record: RunRecord, current: EngineIdentity) -> list[str]:
    """Returns a line for each way in which the engine differs from that of an earlier run."""
    earlier = EngineIdentity(record.engine or {}, record.digests or {})
    # A setting counts if either engine has it. A fact counts only if it was found out both times.
    keys = earlier.digests.keys() & current.digests.keys()
    keys |= {key for key in earlier.digests | current.digests if key.startswith(_SETTING_PREFIX)}
    keys.discard(_ADDRESS)
    if record.only_keys is not None:
        keys &= set(record.only_keys)
    lines = []
    for key in sorted(keys):
        if earlier.digests.get(key) != current.digests.get(key):
            visible = differences(_shown_under(key, earlier), _shown_under(key, current))
            lines += visible or [f"{key}: a variable in it has another value"]
    return lines


def _shown_under(key: str, identity: EngineIdentity) -> dict[str, str]:
    return {key: identity.shown[key]} if key in identity.shown else {}


def _compare_replies(job: Job, output: Output, ledger: Ledger, *, needs_name: bool) -> None:
    """Raises if the server names another model than the answers do, or none with `needs_name`."""
    earlier_models = _models_in_answers(output, ledger) - job.model.adapters.keys()
    if job.cascade:
        earlier_models.discard(job.cascade.model)
    if not earlier_models:
        return
    model = _replying_model(job)
    if model in earlier_models:
        return
    if model or needs_name:
        now = f"`{model[:_MAX_NAME_CHARS]}`" if model else "no model"
        change = f"{_ADDRESS}: replies named `{min(earlier_models)}` then, {now} now"
        raise _refusal(output, [change])


def at_first_contact(job: Job) -> tenacity.Retrying:
    """Waits for a server as long as a replica would for one that has never answered."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TRANSIENT_ERRORS),
        stop=tenacity.stop_after_delay(min(health.FIRST_CONTACT_S, job.retry.stall_timeout_s)),
        wait=tenacity.wait_exponential(0.1, max=2),
        reraise=True,
    )


def _replying_model(job: Job) -> str | None:
    from batchgen.engines.served_model import replying_model

    try:
        return at_first_contact(job)(lambda: asyncio.run(replying_model(job)))
    except TRANSIENT_ERRORS as error:
        raise BatchgenError(
            f"The engine has not answered at {_ADDRESS}. {error}\n"
            "Nothing was changed. Submit the job again when it is back."
        ) from None


def _models_in_answers(output: Output, ledger: Ledger) -> set[str]:
    """Returns the names that the engine gave in some of the answers so far."""
    answered = sorted(name for name, part in ledger.parts.items() if part.tally.ok)
    tables = [parts.read_rows(output, name, ["model"]) for name in answered[-_MAX_PARTS:]]
    if not tables:
        for task in journal.tasks_in(output)[:_MAX_PARTS]:
            tables += journal.Journal(output, task, 0).entries()
    for sample in itertools.islice(samples_so_far(output, ledger), _MAX_PARTS):
        tables.append(sample.answers)
    models: set[str] = set()
    for table in tables:
        models.update(model for model in table["model"].unique().to_pylist() if model)
    return models


def _refusal(output: Output, changed: list[str]) -> UsageError:
    return UsageError(
        f"{output.url} holds answers from an engine that may have served another model.\n"
        f"{listed(changed)}\nNothing was changed. Pass --same-model if it is the same one, "
        "or choose a new output.path."
    )


def _identifying_values(job: Job) -> dict[str, Any]:
    spec = job.engine
    values: dict[str, Any] = {
        "engine.type": spec.type,
        "engine.command": spec.command,
        "engine.endpoint_name": spec.endpoint_name,
    }
    if spec.is_custom:
        values["engine.args"] = spec.args
    if spec.traits.loads_model:
        load_format = spec.args.get("load_format")
        if load_format != "auto":
            values["engine.args.load_format"] = load_format
        values |= model_digests.of_hub_companions(job)
    values |= model_digests.of_folders(job)
    if spec.base_url:
        from batchgen.engines.served_model import listed_model

        address = urlsplit(spec.base_url)
        host = address.netloc.rpartition("@")[2]  # without a user and password
        values[_ADDRESS] = f"{address.scheme}://{host}{address.path.rstrip('/')}"
        values[_LISTED_MODEL] = asyncio.run(listed_model(job))
    return values


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    if isinstance(value, list):
        return shlex.join(value)
    return str(value)
