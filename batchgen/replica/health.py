"""Tells a record's trouble from the engine's, with a tiny request that is known to be good."""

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
_PROBES = 5
_REFUSAL_S = 10.0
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

    async def send(self, probe: Request) -> JsonObject:
        """Sends a request that is no record's, and counts what it spends."""
        if not self._budget.is_clear():
            await self._budget.admit()
        if (engine := self._host.engine) is None:
            raise EngineDied("It has been stopped.")
        request = Request(probe.kind, body_to_send(probe.body, self._job))
        self._budget.sent_probe(request)
        try:
            response = await engine.send(request)
        except BaseException as error:
            self._budget.refused()
            raise as_protocol_error(error) if isinstance(error, Exception) else error from None
        self._budget.answered(response, 0)
        return response

    async def wait_for_turn(self, probe: Request) -> None:
        if self._pacer.is_on:
            await self._pacer.wait(probe)

    async def warm_up(self, samples: list[Request], *, first: bool) -> None:
        """`samples` are a few of the real requests, all of one kind."""
        patience = min(FIRST_CONTACT_S, self._stall_s) if first else self._stall_s

        async def refusal_of(request: Request, *, is_tiny: bool) -> str | None:
            return await self._ask_until_answered(request, patience, is_tiny)

        self._probe = await find_probe(self._job, samples, refusal_of)

    async def confirm(self) -> None:
        """Returns if the engine still answers. Callers at the same time share one check."""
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
        tries = failures = 0
        while failures < _PROBES:
            tries += 1
            asked = problem.retry_after if isinstance(problem, SlowDown) else None
            await asyncio.sleep(min(backoff(min(tries, 8), 0.04, asked), self._stall_s))
            if self.latest_answered_send > began:  # a real request has shown it
                return
            try:
                await self._ask(self._probe)
                return
            except (TryAgain, SlowDown, InvalidRecord) as error:
                problem = error
                failures += not isinstance(error, SlowDown)  # a busy engine is not a dead one
                if time.monotonic() - began > self._stall_s:
                    break
        if self.latest_answered_send <= began < self._host.latest_answered_send:
            raise BatchgenError(f"The engine answers other jobs, and no longer this one. {problem}")
        if self.latest_answered_send <= began:
            raise EngineDied(f"The engine has stopped answering. {problem}")

    async def _ask_until_answered(
        self, request: Request, patience_s: float, is_tiny: bool
    ) -> str | None:
        """Wait out an outage. Returns the engine's reason if it refuses the request."""
        began = time.monotonic()

        def seconds_left(error: BaseException | None) -> float:
            allowed = self._stall_s if isinstance(error, SlowDown) else patience_s
            return began + allowed - time.monotonic()

        def pause(state: tenacity.RetryCallState) -> float:
            error = state.outcome.exception() if state.outcome else None
            wanted = backoff(min(state.attempt_number, 6), 0.1, getattr(error, "retry_after", None))
            return max(0, min(wanted, seconds_left(error)))

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, TryAgain | SlowDown) and seconds_left(error) > 0
            ),
            wait=pause,
        )
        try:
            await retrying(self._ask if is_tiny else self._see_accepted, request)
        except InvalidRecord as error:
            return str(error)
        except (TryAgain, SlowDown) as error:
            raise BatchgenError(
                f"The engine has not answered for {time.monotonic() - began:.0f} s. {error}\n"
                "No record was failed for it. Submit the job again when it is back."
            ) from None
        return None

    async def _see_accepted(self, request: Request) -> None:
        """A refusal comes at once, so a long answer need not be waited for."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ask(request), _REFUSAL_S)

    async def _ask(self, request: Request) -> None:
        await self.wait_for_turn(request)
        sent_at = time.monotonic()
        with suppress(TimeoutError):
            # A cold engine compiles on its first request, which is no stall.
            async with asyncio.timeout(max(self._stall_s, 0 if self.latest_answered_send else 30)):
                read_answer(request, await self.send(request), 0, False)
                return self.answered(sent_at)
        raise TryAgain(f"A tiny request got no reply in {time.monotonic() - sent_at:.0f} s.")


def _mark_as_seen(check: "asyncio.Task[None]") -> None:
    """All who waited for it may have been cancelled, and asyncio would then log its error."""
    if not check.cancelled():
        check.exception()
