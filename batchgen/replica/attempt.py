"""One try at one unit, and the decision that follows from it."""

import asyncio
import time
from dataclasses import dataclass

import msgspec

from batchgen import jsontext
from batchgen.engines.base import DirectResponse, Engine, Misconfigured, SlowDown, TryAgain
from batchgen.errors import describe
from batchgen.records import ErrorCode, InvalidRecord, Request, Result, is_deterministic
from batchgen.replica import truncation
from batchgen.replica.answers import read_answer
from batchgen.replica.health import Health, send
from batchgen.replica.limits import Pacer, backoff
from batchgen.replica.tasks import Unit
from batchgen.sources import media
from batchgen.spec.job import Job

FIRST_BACKOFF_S = 0.5
_FIRST_OVERLOAD_BACKOFF_S = 0.1
_MAX_RETRY_AFTER_S = 600.0
_decode = msgspec.json.Decoder().decode


@dataclass(frozen=True)
class Later:
    """Send the unit again after a while."""

    delay_s: float
    overloaded: bool = False


class Attempts:
    def __init__(self, engine: Engine, job: Job, health: Health, pacer: Pacer) -> None:
        self._engine, self._job, self._health, self._pacer = engine, job, health, pacer

    async def make(self, unit: Unit) -> Result | Later:
        """Raises EngineDied, or a BatchgenError that ends the job."""
        request = Request(unit.kind, _decode(unit.body))
        if self._job.input.media_paths and media.has_references(request.body):
            try:
                await asyncio.to_thread(media.inline, request.body, self._job.input)
            except InvalidRecord as error:
                return Result.error(error.code, str(error), unit.attempts + 1)
            except OSError as error:
                return self._failed_try(unit, TryAgain(f"Cannot fetch an image: {describe(error)}"))
        try:
            result = await self._send(unit, request)
        except SlowDown as error:
            return await self._refused(unit, error)
        except TryAgain as error:
            await self._health.confirm()
            return self._failed_try(unit, error)
        except Misconfigured as error:
            # With the engine answering others, this either passes or is about this record.
            await self._health.confirm()
            outcome = self._failed_try(unit, TryAgain(str(error), code=ErrorCode.BAD_REQUEST))
            if isinstance(outcome, Result) and request.body["model"] in self._job.model.adapters:
                raise
            return outcome
        except InvalidRecord as error:
            if error.code is not ErrorCode.CONTEXT_LENGTH:
                await self._health.confirm()
            elif self._job.request.on_overflow == "truncate" and self._shorten(unit):
                return Later(0)
            return Result.error(error.code, str(error), unit.attempts + 1)
        unit.attempts += 1
        may_differ = result.error_code and not is_deterministic(unit.kind, request.body)
        return Later(0) if may_differ and unit.attempts < self._job.retry.max_attempts else result

    async def _send(self, unit: Unit, request: Request) -> Result:
        guess = await self._pacer.wait(request, len(unit.body)) if self._pacer.is_on else 0
        sent_at = time.monotonic()
        response = await send(self._engine, request)
        result = read_answer(request, response, unit.attempts + 1, unit.prompt_truncated)
        unit.direct = isinstance(response, DirectResponse)
        self._health.answered(sent_at)
        if guess and result.prompt_tokens:
            self._pacer.settle(guess, result.prompt_tokens + (result.completion_tokens or 0))
        return result

    def _failed_try(self, unit: Unit, error: TryAgain) -> Result | Later:
        unit.attempts += 1
        if unit.attempts >= self._job.retry.max_attempts:
            return Result.error(error.code, str(error), unit.attempts)
        return Later(backoff(unit.attempts, FIRST_BACKOFF_S, _bounded(error.retry_after)))

    async def _refused(self, unit: Unit, error: SlowDown) -> Result | Later:
        """Gives up only on a record that stays refused while the engine answers others."""
        now = time.monotonic()
        if not unit.refusals:
            unit.first_refused_at = now
        unit.refusals += 1
        long_refused = now - unit.first_refused_at > self._job.retry.stall_timeout_s
        if long_refused and unit.refusals > max(5, self._job.retry.max_attempts):
            await self._health.confirm()
            return Result.error(ErrorCode.RATE_LIMITED, str(error), unit.attempts + 1)
        delay = backoff(unit.refusals, _FIRST_OVERLOAD_BACKOFF_S, _bounded(error.retry_after))
        return Later(delay, overloaded=True)

    @staticmethod
    def _shorten(unit: Unit) -> bool:
        request = Request(unit.kind, _decode(unit.body))
        if not truncation.shorten(request):
            return False
        unit.body, unit.prompt_truncated = jsontext.encode(request.body), True
        return True


def _bounded(retry_after: float | None) -> float | None:
    return None if retry_after is None else min(retry_after, _MAX_RETRY_AFTER_S)
