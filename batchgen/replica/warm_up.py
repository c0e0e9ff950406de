"""Checks that an engine takes the job's requests, so that a bad setting spoils no record."""

from typing import Protocol

from batchgen.errors import BatchgenError, Misconfigured, UsageError
from batchgen.records import LENGTH_KEYS, Request, max_tokens
from batchgen.requests.base import PROBE_TEXT
from batchgen.requests.completion import UNKNOWN_ROOM, is_open_ended
from batchgen.requests.kinds import KINDS
from batchgen.sources import media
from batchgen.spec.job import Job

_LEFT_OUT = frozenset({*LENGTH_KEYS, "min_tokens", "ignore_eos", "stream", "stream_options"})


class Ask(Protocol):
    async def __call__(self, request: Request, *, is_tiny: bool) -> str | None:
        """Returns the engine's reason if it refuses the request."""


async def find_probe(job: Job, samples: list[Request], refusal_of: Ask) -> Request:
    """Returns a request that the engine answers, with which to check its health later."""
    try:
        probe = await _probe_of_kind(job, samples[0].kind, samples, refusal_of)
    except Misconfigured:
        # A kind that only some records ask for is not one that the engine must know.
        if samples[0].kind == job.request.kind:
            raise
        return await _probe_of_kind(job, job.request.kind, [], refusal_of)
    if job.engine.traits.calls_server and any(map(is_open_ended, samples)):
        await _require_known_room(job, refusal_of)
    return probe


async def _require_known_room(job: Job, refusal_of: Ask) -> None:
    """Sends a completion with no limit, which its stop strings keep short."""
    body = {"model": job.model.name, "prompt": PROBE_TEXT, "max_tokens": None, "stop": [" ", "e"]}
    try:
        refusal = await refusal_of(Request("completion", body), is_tiny=False)
    except BatchgenError as error:
        if UNKNOWN_ROOM not in (refusal := str(error)):
            raise
    if refusal and UNKNOWN_ROOM in refusal:
        raise UsageError(refusal[refusal.index(UNKNOWN_ROOM) :].partition("\n")[0])


async def _probe_of_kind(job: Job, kind: str, samples: list[Request], refusal_of: Ask) -> Request:
    # A round's parameters are left out: a round that was refused here could never end.
    fields = job.request.fields()
    params = {key: value for key, value in fields.items() if key not in _LEFT_OUT}
    if "tools" not in params:  # the records may bring them
        params.pop("tool_choice", None)
    probes = [{"model": job.model.name} | probe for probe in KINDS[kind].probes(fields)]
    *smaller, full = probes
    refusals, answered = [], None
    for body in probes:
        is_tiny = body is not full or not smaller
        if refusal := await refusal_of(Request(kind, params | body), is_tiny=is_tiny):
            refusals.append(refusal)
        else:
            answered = body
            break
    # A server may refuse the job's own limit. For vLLM, that was checked before it loaded.
    has_unchecked_limit = max_tokens(full) and not job.engine.traits.loads_model
    if answered and answered is not full and has_unchecked_limit:
        refusal = await refusal_of(Request(kind, params | full), is_tiny=False)
        if refusal:
            refusals = [refusal]
    if answered and not refusal:
        return Request(kind, answered)
    # It may be only the probe that the engine minds, or the records may bring other parameters.
    for sample in samples:
        if not media.has_references(sample.body) and not await refusal_of(sample, is_tiny=False):
            return Request(kind, answered) if answered else sample
    for body in smaller or probes:
        if answered or (params and not await refusal_of(Request(kind, body), is_tiny=True)):
            raise UsageError(f"The engine refuses the job's `request` settings: {refusals[-1]}")
    hint = "task: completion" if "chat template" in refusals[0] else "request.task and model.name"
    raise Misconfigured(f"The engine refuses every {kind} request: {refusals[-1]}\nTry {hint}.")
