"""Checks that an engine takes the job's requests, so that a bad setting spoils no record."""

from typing import Protocol

from batchgen.engines.room import RoomCheckFailed, UnknownRoom
from batchgen.errors import BatchgenError, Misconfigured, UsageError
from batchgen.jsontext import JsonObject
from batchgen.records import LENGTH_KEYS, InvalidRecord, Request, max_tokens
from batchgen.requests.base import PROBE_TEXT
from batchgen.requests.completion import is_open_ended
from batchgen.requests.kinds import KINDS
from batchgen.sources import media
from batchgen.spec.job import Job

# A probe is sent without these parameters of the job. It must be short, and come in one piece.
_LEFT_OUT = frozenset({*LENGTH_KEYS, "min_tokens", "ignore_eos", "stream", "stream_options"})


class Ask(Protocol):
    async def __call__(self, request: Request, *, is_tiny: bool) -> InvalidRecord | None:
        """Returns the engine's error if it refuses the request.

        Only for a tiny request does it wait for the whole answer.
        """


async def find_probe(job: Job, samples: list[Request], refusal_of: Ask) -> Request:
    """Returns a request that the engine answers, with which to check its health later."""
    try:
        probe = await _probe_of_kind(job, samples[0].kind, samples, refusal_of)
    except Misconfigured:
        # If only some records ask for this kind, the job can go on without it.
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
        if isinstance(error.__cause__, RoomCheckFailed):
            raise UsageError(str(error.__cause__)) from None
        raise
    if isinstance(refusal, UnknownRoom):
        raise UsageError(str(refusal))


async def _probe_of_kind(job: Job, kind: str, samples: list[Request], refusal_of: Ask) -> Request:
    """Raises UsageError if only the job's settings are refused, or Misconfigured if all is."""
    # A round's parameters are left out: a round that was refused here could never end.
    fields = job.request.fields()
    params = {key: value for key, value in fields.items() if key not in _LEFT_OUT}
    if "tools" not in params:  # the records may bring them
        params.pop("tool_choice", None)
    # The probes grow in size. The last may have the job's own `max_tokens`.
    probes = [{"model": job.model.name} | probe for probe in KINDS[kind].probes(fields)]
    *smaller, full = probes

    # Find the smallest probe that the engine answers with the job's parameters.
    refusals = []
    answered = None
    for body in probes:
        is_tiny = body is not full or not smaller
        refusal = await refusal_of(Request(kind, params | body), is_tiny=is_tiny)
        if not refusal:
            answered = body
            break
        refusals.append(refusal)

    if answered:
        # A server may refuse the job's own limit. For vLLM, that was checked before it loaded.
        has_unchecked_limit = max_tokens(full) and not job.engine.traits.loads_model
        if answered is full or not has_unchecked_limit:
            return Request(kind, answered)
        refusal = await refusal_of(Request(kind, params | full), is_tiny=False)
        if not refusal:
            return Request(kind, answered)
        refusals = [refusal]

    # It may be only the probe that the engine minds, or the records may bring other parameters.
    for sample in samples:
        if media.has_references(sample.body):  # its files have not been fetched
            continue
        if not await refusal_of(sample, is_tiny=False):
            return Request(kind, answered) if answered else sample

    # The job's settings are at fault if the engine answers without them.
    if answered or (params and await _answers_any(kind, smaller or probes, refusal_of)):
        raise UsageError(f"The engine refuses the job's `request` settings: {refusals[-1]}")
    # The words are the server's own, for a model that takes no chats.
    lacks_template = "chat template" in str(refusals[0])
    hint = "task: completion" if lacks_template else "request.task and model.name"
    raise Misconfigured(f"The engine refuses every {kind} request: {refusals[-1]}\nTry {hint}.")


async def _answers_any(kind: str, bodies: list[JsonObject], refusal_of: Ask) -> bool:
    for body in bodies:
        if not await refusal_of(Request(kind, body), is_tiny=True):
            return True
    return False
