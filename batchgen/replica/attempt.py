"""Makes one attempt at one request, and decides what follows from it."""

import time
from dataclasses import dataclass

import msgspec

from batchgen import jsontext
from batchgen.engines.base import DirectResponse, Engine, Misconfigured, SlowDown, TryAgain
from batchgen.records import ErrorCode, InvalidRecord, Request, Result
from batchgen.replica.answers import read_answer
from batchgen.replica.budget import Budget
from batchgen.replica.grammar_check import GrammarCheck
from batchgen.replica.health import Health, send
from batchgen.replica.limits import Pacer, backoff
from batchgen.replica.recent_errors import RecentErrors
from batchgen.replica.tasks import PendingRequest
from batchgen.requests import grammars
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import Job

FIRST_BACKOFF_S = 0.5
_FIRST_OVERLOAD_BACKOFF_S = 0.1
_MAX_RETRY_AFTER_S = 600.0
_decode = msgspec.json.Decoder().decode


@dataclass(frozen=True)
class SendLater:
    """Asks for the request to be sent again after a while."""

    delay_s: float
    overloaded: bool = False


class Attempts:
    def __init__(
        self,
        engine: Engine,
        job: Job,
        health: Health,
        pacer: Pacer,
        budget: Budget,
        errors: RecentErrors,
    ) -> None:
        self._errors = errors
        self._grammar_check = GrammarCheck(engine, job, pacer, budget)
        self._engine, self._job, self._health, self._pacer = engine, job, health, pacer
        self._budget, self._truncates = budget, job.request.on_overflow == "truncate"

    async def make(self, pending: PendingRequest, body: bytes) -> Result | SendLater:
        """`body` has its files in it. Raises EngineDied, or a BatchgenError that ends the job."""
        request = Request(pending.kind, _decode(body), self._truncates)
        pending.answer_limit = KINDS[pending.kind].answer_tokens(request.body)
        try:
            result = await self._send(pending, request)
        except SlowDown as error:
            self._errors.count(overload=str(error))
            return await self._refused(pending, error)
        except TryAgain as error:
            self._errors.count(str(error))
            await self._health.confirm()
            return failed_try(self._job, pending, error)
        except Misconfigured as error:
            self._errors.count(str(error))
            # With the engine answering others, this either passes or is about this record.
            await self._health.confirm()
            outcome = failed_try(
                self._job, pending, TryAgain(str(error), code=ErrorCode.BAD_REQUEST)
            )
            if isinstance(outcome, Result) and request.body["model"] in self._job.model.adapters:
                raise
            return outcome
        except InvalidRecord as error:
            if error.code is not ErrorCode.CONTEXT_LENGTH:
                await self._health.confirm()
            elif self._truncates and self._shorten(pending):
                return SendLater(0)
            self._errors.count(str(error))
            return Result.error(error.code, str(error), pending.attempts + 1)
        self._errors.count(result.error_code and result.error_message)
        pending.attempts += 1
        may_differ = result.error_code and not KINDS[pending.kind].is_deterministic(request.body)
        return (
            SendLater(0)
            if may_differ and pending.attempts < self._job.retry.max_attempts
            else result
        )

    async def _send(self, pending: PendingRequest, request: Request) -> Result:
        if fields := grammars.fields_in(request.body):
            await self._grammar_check.require_enforced(request, fields)
        guess = await self._pacer.wait(request, len(pending.body)) if self._pacer.is_on else 0
        sent_at = time.monotonic()
        response, used = await send(self._engine, request, self._budget, len(pending.body))
        result = read_answer(
            request, response, used, pending.attempts + 1, pending.prompt_truncated
        )
        pending.direct = isinstance(response, DirectResponse)
        self._health.answered(sent_at)
        if guess and result.prompt_tokens:
            self._pacer.correct(guess, result.prompt_tokens + (result.completion_tokens or 0))
        return result

    async def _refused(self, pending: PendingRequest, error: SlowDown) -> Result | SendLater:
        """Gives up only on a record that stays refused while the engine answers others."""
        now = time.monotonic()
        if not pending.refusals:
            pending.first_refused_at = now
        pending.refusals += 1
        long_refused = now - pending.first_refused_at > self._job.retry.stall_timeout_s
        if long_refused and pending.refusals > max(5, self._job.retry.max_attempts):
            await self._health.confirm()
            return Result.error(ErrorCode.RATE_LIMITED, str(error), pending.attempts + 1)
        delay = backoff(pending.refusals, _FIRST_OVERLOAD_BACKOFF_S, _bounded(error.retry_after))
        return SendLater(delay, overloaded=True)

    @staticmethod
    def _shorten(pending: PendingRequest) -> bool:
        body = _decode(pending.body)
        if not KINDS[pending.kind].shorten(body):
            return False
        pending.body, pending.prompt_truncated = jsontext.encode(body), True
        return True


def failed_try(job: Job, pending: PendingRequest, error: TryAgain) -> Result | SendLater:
    pending.attempts += 1
    if pending.attempts >= job.retry.max_attempts:
        return Result.error(error.code, str(error), pending.attempts)
    return SendLater(backoff(pending.attempts, FIRST_BACKOFF_S, _bounded(error.retry_after)))


def _bounded(retry_after: float | None) -> float | None:
    return None if retry_after is None else min(retry_after, _MAX_RETRY_AFTER_S)
