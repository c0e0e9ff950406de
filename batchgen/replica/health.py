"""Tells a record's trouble from the engine's, with a probe: a tiny request known to be good."""

import asyncio
import time
from contextlib import suppress

import tenacity

from batchgen.engines.base import EngineDied, SlowDown, TryAgain
from batchgen.errors import BatchgenError, describe
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord, Request
from batchgen.replica.answers import read_answer
from batchgen.replica.budget import Budget
from batchgen.replica.host import EngineHost
from batchgen.replica.pacing import Pacer, backoff
from batchgen.replica.tenant_keys import body_to_send
from batchgen.replica.warm_up import find_probe
from batchgen.spec.job import Job

# An engine that has never answered is more likely a wrong address than an outage.
FIRST_CONTACT_S = 20.0
_MAX_FAILED_PROBES = 5
# A request that has not been refused after this long counts as accepted.
_REFUSAL_S = 10.0
# A cold engine compiles on its first request, which is no stall.
_MIN_FIRST_ANSWER_S = 30
# The pause between probes doubles with each try, up to this try.
_CHECK_FIRST_BACKOFF_S = 0.04
_CHECK_LAST_DOUBLING = 8
_WARM_UP_FIRST_BACKOFF_S = 0.1
_WARM_UP_LAST_DOUBLING = 6
_PROTOCOL_ERRORS = (InvalidRecord, TryAgain, SlowDown, EngineDied, BatchgenError)


def as_protocol_error(error: Exception) -> Exception:
    """An exception outside the engines' protocol fails only that try."""
    return error if isinstance(error, _PROTOCOL_ERRORS) else TryAgain(describe(error))


class Health:
    """Checks for one job whether the host's engine answers."""

    def __init__(self, host: EngineHost, job: Job, pacer: Pacer, budget: Budget) -> None:
        self._host = host
        self._job = job
        self._pacer = pacer
        self._budget = budget
        self._stall_s = job.retry.stall_timeout_s
        self._probe = Request("chat", {})
        self._check: asyncio.Task[None] | None = None
        self.latest_answered_send = 0.0  # when the newest request that got an answer was sent
        self.answered_at = time.monotonic()

    def answered(self, sent_at: float) -> None:
        self.answered_at = time.monotonic()
        self.latest_answered_send = max(self.latest_answered_send, sent_at)
        self._host.latest_answered_send = max(self._host.latest_answered_send, sent_at)

    async def send_probe(self, probe: Request) -> JsonObject:
        """Sends a request that is no record's, and counts what it spends."""
        if not self._budget.can_send_now():
            await self._budget.admit()
        engine = self._host.engine
        if engine is None:
            raise EngineDied("It has been stopped.")
        request = Request(probe.kind, body_to_send(probe.body, self._job))
        self._budget.sent_probe(request)
        try:
            response = await engine.send(request)
        except BaseException as error:
            self._budget.refused()
            if isinstance(error, Exception):
                raise as_protocol_error(error) from None
            raise
        self._budget.answered(response, request_bytes=0)
        return response

    async def wait_for_pacer(self, probe: Request) -> None:
        if self._pacer.is_on:
            await self._pacer.wait(probe)

    async def warm_up(self, samples: list[Request], *, first: bool) -> None:
        """Waits until the engine answers, and chooses the probe for later checks.

        `samples` are a few of the real requests, all of one kind. `first` says that no engine has
        answered this job on this replica yet.
        """
        patience_s = min(FIRST_CONTACT_S, self._stall_s) if first else self._stall_s

        async def refusal_of(request: Request, *, is_tiny: bool) -> InvalidRecord | None:
            return await self._ask_until_answered(request, patience_s, is_tiny)

        self._probe = await find_probe(self._job, samples, refusal_of)

    async def confirm(self) -> None:
        """Raises unless the engine still answers. Callers at the same time share one check."""
        if self._check is None or self._check.done():
            self._check = asyncio.create_task(self._confirm())
            self._check.add_done_callback(_mark_as_seen)
        await asyncio.shield(self._check)

    def reset(self) -> None:
        """Forgets an engine that is gone."""
        if self._check:
            self._check.cancel()
        self._check = None
        self.latest_answered_send = 0.0

    async def _confirm(self) -> None:
        began = time.monotonic()
        problem: Exception | None = None
        tries = 0
        failures = 0
        while failures < _MAX_FAILED_PROBES:
            tries += 1
            await asyncio.sleep(self._pause_before_probe_s(tries, problem))
            if self.latest_answered_send > began:  # a real request has shown that it answers
                return
            try:
                await self._ask(self._probe)
                return
            except SlowDown as error:  # a busy engine is not a dead one
                problem = error
            except (TryAgain, InvalidRecord) as error:
                problem = error
                failures += 1
            if time.monotonic() - began > self._stall_s:
                break

        if self.latest_answered_send > began:
            return
        if self._host.latest_answered_send > began:
            raise BatchgenError(f"The engine answers other jobs, and no longer this one. {problem}")
        raise EngineDied(f"The engine has stopped answering. {problem}")

    def _pause_before_probe_s(self, tries: int, problem: Exception | None) -> float:
        retry_after = problem.retry_after if isinstance(problem, SlowDown) else None
        pause_s = backoff(min(tries, _CHECK_LAST_DOUBLING), _CHECK_FIRST_BACKOFF_S, retry_after)
        return min(pause_s, self._stall_s)

    async def _ask_until_answered(
        self, request: Request, patience_s: float, is_tiny: bool
    ) -> InvalidRecord | None:
        """Waits out an outage. Returns the engine's error if it refuses the request."""
        began = time.monotonic()

        def seconds_left(error: BaseException | None) -> float:
            allowed_s = self._stall_s if isinstance(error, SlowDown) else patience_s
            return began + allowed_s - time.monotonic()

        def is_worth_retrying(error: BaseException) -> bool:
            return isinstance(error, TryAgain | SlowDown) and seconds_left(error) > 0

        def pause_s(state: tenacity.RetryCallState) -> float:
            error = state.outcome.exception() if state.outcome else None
            tries = min(state.attempt_number, _WARM_UP_LAST_DOUBLING)
            retry_after = getattr(error, "retry_after", None)
            wanted_s = backoff(tries, _WARM_UP_FIRST_BACKOFF_S, retry_after)
            return max(0, min(wanted_s, seconds_left(error)))

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_worth_retrying), wait=pause_s
        )
        ask = self._ask if is_tiny else self._ask_until_accepted
        try:
            await retrying(ask, request)
        except InvalidRecord as error:
            return error
        except (TryAgain, SlowDown) as error:
            raise BatchgenError(
                f"The engine has not answered for {time.monotonic() - began:.0f} s. {error}\n"
                "No record was failed for it. Submit the job again when it is back."
            ) from error
        return None

    async def _ask_until_accepted(self, request: Request) -> None:
        """A refusal comes at once, so a long answer need not be waited for."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ask(request), _REFUSAL_S)

    async def _ask(self, request: Request) -> None:
        """Sends the request once, and raises unless it gets an answer."""
        await self.wait_for_pacer(request)
        timeout_s = self._stall_s
        if not self.latest_answered_send:
            timeout_s = max(timeout_s, _MIN_FIRST_ANSWER_S)
        sent_at = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                response = await self.send_probe(request)
                read_answer(request, response, attempts=0, truncated=False)
                self.answered(sent_at)
                return
        raise TryAgain(f"A tiny request got no reply in {time.monotonic() - sent_at:.0f} s.")


def _mark_as_seen(check: "asyncio.Task[None]") -> None:
    """All who waited for it may have been cancelled, and asyncio would then log its error."""
    if not check.cancelled():
        check.exception()
