"""Refuses an engine that may serve another model than the one which gave the job's answers."""

import asyncio
import json
import shlex
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import tenacity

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

_ADDRESS, _LISTED = "engine.base_url", "the server's model"
_MAX_PARTS = 8


@dataclass(frozen=True)
class EngineIdentity:
    shown: dict[str, str]  # as the job file has them, so that they can be stored
    digests: dict[str, str]  # of what they were expanded to, less credentials

    @classmethod
    def of_job(cls, job: Job) -> "EngineIdentity":
        settings = {key: value for key, value in _settings(job).items() if value}
        return cls(
            {key: _text(without_secrets(as_written(value))) for key, value in settings.items()},
            {key: digest_of_text(_text(value)) for key, value in settings.items()},
        )


def require_same_model(
    job: Job, now: EngineIdentity, records: list[RunRecord], output: Output, ledger: Ledger
) -> None:
    """Earlier engines all served one model, so it is enough to match any of them."""
    changes = [_changes(record, now) for record in _best_informed(records)]
    if changes and all(changes):
        raise _refusal(output, changes[-1])
    complete = [record for record in records if record.engine and record.only_keys is None]
    known = [record.digests or {} for record in complete if not _changes(record, now)]
    if job.engine.base_url and now.digests[_ADDRESS] not in (one[_ADDRESS] for one in known):
        is_listed = _LISTED in now.digests and any(_LISTED in one for one in known)
        _compare_replies(job, output, ledger, needs_name=bool(known) and not is_listed)


def _best_informed(records: list[RunRecord]) -> list[RunRecord]:
    """Leaves out a run if another knew more of its engine. What it did not know matches all."""
    answered = [record for record in records if record.engine]
    known = [frozenset((record.digests or {}).items()) for record in answered]
    distinct = set(known)
    return [
        record
        for record, digests in zip(answered, known, strict=True)
        if not any(_knows_more(other, digests) for other in distinct)
    ]


def _knows_more(one: frozenset[tuple[str, str]], other: frozenset[tuple[str, str]]) -> bool:
    """A further setting makes it another engine. Anything else was found out about the same one."""
    return one > other and not any(key.startswith("engine.") for key, _ in one - other)


def _changes(record: RunRecord, now: EngineIdentity) -> list[str]:
    then = EngineIdentity(record.engine or {}, record.digests or {})
    settings = {key for key in then.digests | now.digests if key.startswith("engine.")}
    # The rest was found out, and counts only where it could be both times.
    keys = (settings | (then.digests.keys() & now.digests.keys())) - {_ADDRESS}
    if record.only_keys is not None:
        keys &= set(record.only_keys)
    lines = []
    for key in sorted(key for key in keys if then.digests.get(key) != now.digests.get(key)):
        sides = ({key: side.shown[key]} if key in side.shown else {} for side in (then, now))
        lines += differences(*sides) or [f"{key}: a variable in it has another value"]
    return lines


def _compare_replies(job: Job, output: Output, ledger: Ledger, *, needs_name: bool) -> None:
    from batchgen.engines.served import replying_model

    if not (earlier := _models_in(output, ledger) - job.model.adapters.keys()):
        return
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((TryAgain, SlowDown, TimeoutError)),
        stop=tenacity.stop_after_delay(min(health.FIRST_CONTACT_S, job.retry.stall_timeout_s)),
        wait=tenacity.wait_exponential(0.1, max=2),
        reraise=True,
    )
    try:
        named = retrying(lambda: asyncio.run(replying_model(job)))
    except (TryAgain, SlowDown, TimeoutError) as error:
        raise BatchgenError(
            f"The engine has not answered at {_ADDRESS}. {error}\n"
            "Nothing was changed. Submit the job again when it is back."
        ) from None
    if named not in earlier and (named or needs_name):
        now = f"`{named[:100]}`" if named else "no model"
        raise _refusal(output, [f"{_ADDRESS}: replies named `{min(earlier)}` then, {now} now"])


def _models_in(output: Output, ledger: Ledger) -> set[str]:
    """Returns the names that the engine gave in some of the answers so far."""
    names = sorted(name for name, part in ledger.parts.items() if part.tally.ok)
    tables = [parts.read_rows(output, name, ["model"]) for name in names[-_MAX_PARTS:]]
    for task in [] if tables else journal.tasks_in(output)[:_MAX_PARTS]:
        tables += journal.Journal(output, task, 0).entries()
    return {name for table in tables for name in table["model"].unique().to_pylist() if name}


def _refusal(output: Output, changed: list[str]) -> UsageError:
    return UsageError(
        f"{output.url} holds answers from an engine that may have served another model.\n"
        f"{listed(changed)}\nNothing was changed. Pass --same-model if it is the same one, "
        "or choose a new output.path."
    )


def _settings(job: Job) -> dict[str, Any]:
    spec = job.engine
    found: dict[str, Any] = {
        "engine.type": spec.type,
        "engine.command": spec.command,
        "engine.endpoint_name": spec.endpoint_name,
        "engine.args": spec.is_custom and spec.args,
    }
    if spec.traits.loads_model:
        loader = spec.args.get("load_format")
        found["engine.args.load_format"] = loader != "auto" and loader
        found |= model_digests.of_hub_companions(job)
    found |= model_digests.of_folders(job)
    if spec.base_url:
        from batchgen.engines.served import listed_model

        address = urlsplit(spec.base_url)
        host = address.netloc.rpartition("@")[2]
        found[_ADDRESS] = f"{address.scheme}://{host}{address.path.rstrip('/')}"
        found[_LISTED] = asyncio.run(listed_model(job))
    return found


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    return shlex.join(value) if isinstance(value, list) else str(value)
