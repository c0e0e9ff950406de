"""Decides what each reply of the engine means: a result, another try, or the end of the job."""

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
                self.judge_error(pending, request, reply)
                continue
            try:
                result = read_answer(request, reply, pending.attempts + 1, pending.prompt_truncated)
            except (TryAgain, InvalidRecord) as error:
                self.budget.answered(reply, len(pending.body))
                self.judge_error(pending, request, error)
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

    def judge_error(self, pending: PendingRequest, request: Request, error: Exception) -> None:
        """The request stays in flight until it is known whose fault the error was."""
        self.queue.judge(pending, self._judge(pending, request, as_protocol_error(error)))

    def settle_unsent(self, pending: PendingRequest, error: InvalidRecord | TryAgain) -> None:
        """Takes an error in which the engine had no part."""
        self._conclude(pending, self._failed_try(pending, error))

    def _settle_unusual(
        self, pending: PendingRequest, request: Request, reply: JsonObject, result: Result
    ) -> None:
        """Takes an answer that is bad, or whose tokens the engine has not counted."""
        self.budget.answered(reply, len(pending.body))
        self.errors.count(result.error_code and result.error_message)
        self._note_answers([pending], [result])
        may_differ = result.error_code and not KINDS[pending.kind].is_deterministic(request.body)
        if may_differ and pending.attempts < self.job.retry.max_attempts:
            self.queue.back_off(pending, 0)
        else:
            self.finish([pending], [result])

    def _note_answers(self, answered: list[PendingRequest], results: list[Result]) -> None:
        self.health.answered(answered[-1].sent_at)
        self.rates.answered(answered, results)
        self.limit.answered(len(results))
        if self.pacer.is_on:
            for pending, result in zip(answered, results, strict=True):
                self.pacer.correct(pending.paced_tokens, result)

    async def _judge(self, pending: PendingRequest, request: Request, error: Exception) -> None:
        try:
            outcome = await self._outcome_of(pending, request, error)
            del self.queue.judged[pending]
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
        """Raises EngineDied, or a BatchgenError that ends the job."""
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
                # With the engine answering others, this either passes or is about this record.
                await self.health.confirm()
                cause = TryAgain(str(error), code=ErrorCode.BAD_REQUEST)
                outcome = self._failed_try(pending, cause)
                if isinstance(outcome, Result) and request.body["model"] in self.job.model.adapters:
                    raise error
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
        long_refused = now - pending.first_refused_at > self.job.retry.stall_timeout_s
        if long_refused and pending.refusals > max(5, self.job.retry.max_attempts):
            await self.health.confirm()
            return Result.error(ErrorCode.RATE_LIMITED, str(error), pending.attempts + 1)
        # A record that is refused again and again says little about the load.
        if pending.refusals <= 2:
            # With nothing left to cut, and no other request passing, all must wait.
            self.queue.is_paused |= self.limit.is_lowest and self.queue.in_flight == 1
            self.limit.overloaded(pending.sent_at, self.queue.in_flight)
        return backoff(pending.refusals, _FIRST_OVERLOAD_BACKOFF_S, _bounded(error.retry_after))


def _shorten(pending: PendingRequest) -> bool:
    body = msgspec.json.decode(pending.body)
    if not KINDS[pending.kind].shorten(body):
        return False
    pending.body = jsontext.encode(body)
    pending.prompt_truncated = True
    return True


def _bounded(retry_after: float | None) -> float | None:
    return None if retry_after is None else min(retry_after, _MAX_RETRY_AFTER_S)
