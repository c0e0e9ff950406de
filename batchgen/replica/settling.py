"""Decides what each reply of the engine means: a result, another try, or the end of the job."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from batchgen import jsontext
from batchgen.engines.base import DirectResponse, EngineDied, Misconfigured, SlowDown, TryAgain
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, InvalidRecord, Request, Result
from batchgen.replica.answers import read_answer
from batchgen.replica.budget import Budget
from batchgen.replica.health import Health, as_protocol_error
from batchgen.replica.pacing import ConcurrencyLimit, Pacer, backoff
from batchgen.replica.rates import Rates
from batchgen.replica.recent_errors import RecentErrors
from batchgen.replica.request_queue import RequestQueue
from batchgen.replica.senders import Replies
from batchgen.replica.tasks import PendingRequest
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import Job

FIRST_BACKOFF_S = 0.5
_FIRST_OVERLOAD_BACKOFF_S = 0.1
_MAX_RETRY_AFTER_S = 600.0
# A record is never failed for an overload until it has been refused more often than this.
_MIN_REFUSALS = 5
# A record that is refused more often than this says little about the load.
_MAX_TELLING_REFUSALS = 2

Finish = Callable[[list[PendingRequest], list[Result]], None]


@dataclass
class Settler:
    job: Job
    queue: RequestQueue
    health: Health
    budget: Budget
    pacer: Pacer
    limit: ConcurrencyLimit
    rates: Rates
    errors: RecentErrors
    finish: Finish
    fail: Callable[[Exception], None]  # takes EngineDied, or what ends the job

    def settle(self, replies: Replies) -> None:
        """The usual answers are counted together. Only the others are looked at one by one."""
        sent = self.queue.sent
        answered: list[PendingRequest] = []
        results: list[Result] = []
        for pending, reply in replies:
            if (request := sent.pop(pending, None)) is None:
                continue  # it has been withdrawn
            pending.prepared_body = None  # another try fetches its files again
            if isinstance(reply, EngineDied):
                sent[pending] = request  # it is one of the suspects
                self.fail(reply)
                continue
            if isinstance(reply, Exception):
                self.budget.failed(reply)
                self.diagnose(pending, request, reply)
                continue
            try:
                result = read_answer(request, reply, pending.attempts + 1, pending.prompt_truncated)
            except (TryAgain, InvalidRecord) as error:
                self.budget.answered(reply, len(pending.body))
                self.diagnose(pending, request, error)
                continue
            pending.attempts += 1
            pending.direct = type(reply) is DirectResponse
            if result.prompt_tokens and not result.error_code:
                answered.append(pending)
                results.append(result)
            else:
                self._settle_unusual(pending, request, reply, result)
        if answered:
            self.budget.answered_all(results)
            self.errors.count_successes(len(results))
            self._note_answers(answered, results)
            self.finish(answered, results)

    def diagnose(self, pending: PendingRequest, request: Request, error: Exception) -> None:
        """Finds out whose fault the error was. The request counts as in flight until then."""
        diagnosis = self._diagnose(pending, request, as_protocol_error(error))
        self.queue.diagnosing[pending] = asyncio.create_task(diagnosis)

    def settle_unsent(self, pending: PendingRequest, error: InvalidRecord | TryAgain) -> None:
        """Takes an error in which the engine had no part."""
        self._conclude(pending, self._failed_try(pending, error))

    def _settle_unusual(
        self, pending: PendingRequest, request: Request, reply: JsonObject, result: Result
    ) -> None:
        """Takes an answer that is bad, or whose tokens the engine has not counted."""
        self.budget.answered(reply, len(pending.body))
        self.errors.count(result.error_message if result.error_code else None)
        self._note_answers([pending], [result])
        kind = KINDS[pending.kind]
        has_attempts_left = pending.attempts < self.job.retry.max_attempts
        if result.error_code and has_attempts_left and not kind.is_deterministic(request.body):
            self.queue.back_off(pending, delay_s=0)  # another draw may give a good answer
        else:
            self.finish([pending], [result])

    def _note_answers(self, answered: list[PendingRequest], results: list[Result]) -> None:
        self.health.answered(answered[-1].sent_at)
        self.rates.answered(answered, results)
        self.limit.answered(len(results))
        if self.pacer.is_on:
            for pending, result in zip(answered, results, strict=True):
                self.pacer.correct(pending.paced_tokens, result)

    async def _diagnose(self, pending: PendingRequest, request: Request, error: Exception) -> None:
        try:
            outcome = await self._outcome_of(pending, request, error)
            del self.queue.diagnosing[pending]
            self._conclude(pending, outcome)
        except Exception as fatal:
            self.fail(fatal)

    def _conclude(self, pending: PendingRequest, outcome: Result | float) -> None:
        """Takes the request's result, or the seconds after which it is tried again."""
        if isinstance(outcome, Result):
            self.finish([pending], [outcome])
        else:
            self.queue.back_off(pending, outcome)

    async def _outcome_of(
        self, pending: PendingRequest, request: Request, error: Exception
    ) -> Result | float:
        """Returns the request's result, or the seconds after which it is tried again.

        Raises EngineDied, or a BatchgenError that ends the job.
        """
        match error:
            case SlowDown():
                self.errors.count(overload=str(error))
                return await self._after_refusal(pending, error)
            case InvalidRecord(code=ErrorCode.CONTEXT_LENGTH):
                if request.needs_room and _shorten(pending):
                    return 0
                self.errors.count(str(error))
                return self._failed_try(pending, error)
            case TryAgain() | InvalidRecord():
                self.errors.count(str(error))
                await self.health.confirm()
                return self._failed_try(pending, error)
            case Misconfigured():
                self.errors.count(str(error))
                # If the engine answers others, the error is transient or about this record.
                await self.health.confirm()
                cause = TryAgain(str(error), code=ErrorCode.BAD_REQUEST)
                outcome = self._failed_try(pending, cause)
                is_final = isinstance(outcome, Result)
                if is_final and request.body["model"] in self.job.model.adapters:
                    raise error  # the probe does not try the adapter, which may be what is wrong
                return outcome
        raise error

    def _failed_try(
        self, pending: PendingRequest, error: InvalidRecord | TryAgain
    ) -> Result | float:
        pending.attempts += 1
        if isinstance(error, InvalidRecord) or pending.attempts >= self.job.retry.max_attempts:
            return Result.error(error.code, str(error), pending.attempts)
        return backoff(pending.attempts, FIRST_BACKOFF_S, _bounded(error.retry_after))

    async def _after_refusal(self, pending: PendingRequest, error: SlowDown) -> Result | float:
        """Gives up only on a record that stays refused while the engine answers others."""
        now = time.monotonic()
        if not pending.refusals:
            pending.first_refused_at = now
        pending.refusals += 1
        is_long_refused = now - pending.first_refused_at > self.job.retry.stall_timeout_s
        is_often_refused = pending.refusals > max(_MIN_REFUSALS, self.job.retry.max_attempts)
        if is_long_refused and is_often_refused:
            await self.health.confirm()
            return Result.error(ErrorCode.RATE_LIMITED, str(error), pending.attempts + 1)
        if pending.refusals <= _MAX_TELLING_REFUSALS:
            # If even one request at a time is too many, all must wait for this one's back-off.
            if self.limit.is_lowest and self.queue.in_flight == 1:
                self.queue.is_paused = True
            self.limit.overloaded(pending.sent_at, self.queue.in_flight)
        return backoff(pending.refusals, _FIRST_OVERLOAD_BACKOFF_S, _bounded(error.retry_after))


def _shorten(pending: PendingRequest) -> bool:
    """Cuts the request's prompt. Returns False if it cannot be cut any further."""
    body = msgspec.json.decode(pending.body)
    if not KINDS[pending.kind].shorten(body):
        return False
    pending.body = jsontext.encode(body)
    pending.prompt_truncated = True
    return True


def _bounded(retry_after: float | None) -> float | None:
    return None if retry_after is None else min(retry_after, _MAX_RETRY_AFTER_S)
