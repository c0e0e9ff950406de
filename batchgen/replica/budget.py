"""Counts what one replica spends, and stops it at the job's limits."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from batchgen.engines.base import TryAgain
from batchgen.errors import LimitError
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, Request, Result
from batchgen.replica.answers import MAX_TOKENS
from batchgen.replica.pacing import BYTES_PER_TOKEN
from batchgen.replica.tasks import PendingRequest
from batchgen.requests.base import tokens_used, usage_in
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import Job
from batchgen.state.spending import Spending, enforce_limits, limits_reached, takes_share

# At a limit, requests in flight get this long to end. They are paid for either way.
_LAST_ANSWERS_S = 2.0
# Between them, the replicas spend at most this share of a limit that a kill could hide.
_MAX_UNSTORED = 0.02


class Budget:
    def __init__(
        self,
        job: Job,
        gpus: float,
        report: Callable[[], Awaitable[object]],
        store: Callable[[Spending], Awaitable[object]],
    ) -> None:
        """`report` tells the scheduler what has been spent, and ends by calling `learn`."""
        self._job, self._gpus, self._report, self._store = job, gpus, report, store
        self._stored, self._storing = Spending(), asyncio.Lock()
        self._has_limits = job.limits.is_set
        self._prompt = self._completion = self._estimated = self.failed_records = 0
        self._answers = self._answered_prompt = self._answered_completion = 0
        self._open = 0
        self._latest: tuple[Request, int] | None = None
        self._gpu_hours, self._counted_at = 0.0, time.monotonic()
        self._whole = self._reported = Spending()
        self._replicas = 1
        self._asking = asyncio.Lock()

    def spent(self) -> Spending:
        counts = self._prompt, self._completion, self._estimated, self.failed_records
        return Spending(*counts, self._gpu_hours)

    def in_flight(self) -> Spending:
        return self._usual_try() * self._open

    def count_time(self, share: float) -> None:
        """Jobs that are on a replica at the same time each pay a `share` of its GPUs."""
        now = time.monotonic()
        self._gpu_hours += self._gpus * share * (now - self._counted_at) / 3600
        self._counted_at = now

    def learn(self, whole: Spending, reported: Spending, replicas: int) -> None:
        """Takes the job's `whole` spending, of which `reported` is this replica's."""
        self._whole, self._reported, self._replicas = whole, reported, replicas
        # GPUs cost money whether or not anything is sent.
        if self._gpus and limits_reached(self._job, whole).keys() & {"max_gpu_hours", "max_cost"}:
            enforce_limits(self._job, whole)

    def is_clear(self) -> bool:
        """Tells whether requests may go with no more ado. If not, await `admit`."""
        return not (self._has_limits and (self._is_store_due() or self._may_be_at_limit()))

    async def admit(self) -> None:
        """Stores what has been spent, if that is due. Raises LimitError if the job is at one."""
        if self._is_store_due():
            async with self._storing:
                if self._is_store_due():  # those that waited share one write
                    await self._store((spent := self.spent()) + self.in_flight())
                    self._stored = spent
        if not self._may_be_at_limit():
            return
        before = self._whole
        async with self._asking:
            if self._whole is before:  # those that waited share one report
                await self._report()
        try:
            enforce_limits(self._job, self._whole)
        except LimitError:
            deadline = time.monotonic() + _LAST_ANSWERS_S
            while self._open and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            raise

    def sent(self, requests: dict[PendingRequest, Request]) -> None:
        self._open += len(requests)
        pending, request = next(reversed(requests.items()))
        self._latest = request, len(pending.body)

    def sent_probe(self, probe: Request) -> None:
        self._open += 1
        self._latest = probe, 0

    def answered_all(self, results: list[Result]) -> None:
        """Takes answers whose tokens the engine has counted."""
        prompt = max(0, sum([result.prompt_tokens or 0 for result in results]))
        completion = max(0, sum([result.completion_tokens or 0 for result in results]))
        self._open -= len(results)
        self._prompt += prompt
        self._completion += completion
        self._answers += len(results)
        self._answered_prompt += prompt
        self._answered_completion += completion

    def answered(self, response: JsonObject, size: int) -> None:
        """A probe has no `size`. A server that reports no usage is charged by the bytes."""
        self._open -= 1
        prompt, completion, _ = map(_plausible, tokens_used(response))
        # A transcription is billed by its duration, and not in tokens.
        if not prompt and usage_in(response).get("type") != "duration":
            written = response.get("choices", "") if isinstance(response, dict) else ""
            prompt, completion = size // BYTES_PER_TOKEN, len(str(written)) // BYTES_PER_TOKEN
            self._estimated += prompt + completion
        self._prompt += prompt
        self._completion += completion
        if size:
            self._answers += 1
            self._answered_prompt += prompt
            self._answered_completion += completion

    def refused(self) -> None:
        self._open -= 1

    def failed(self, error: Exception) -> None:
        if isinstance(error, TryAgain) and error.code is ErrorCode.TIMEOUT:
            self.lost(1)
        else:
            self.refused()

    def lost(self, tries: int) -> None:
        """A try that timed out or was given up may still be on the bill."""
        self._open -= tries
        usual = self._usual_try() * tries
        self._prompt += usual.prompt_tokens
        self._completion += usual.completion_tokens
        self._estimated += usual.tokens

    def _may_be_at_limit(self) -> bool:
        """Between reports, all replicas are taken to spend as this one does."""
        own = self.spent() - self._reported
        return bool(limits_reached(self._job, self._whole + own * self._replicas))

    def _is_store_due(self) -> bool:
        return takes_share(self._job, self.spent() - self._stored, _MAX_UNSTORED / self._replicas)

    def _usual_try(self) -> Spending:
        if count := self._answers:
            return Spending.estimate(
                self._answered_prompt // count, self._answered_completion // count
            )
        if self._latest is None:
            return Spending()
        request, size = self._latest
        most = KINDS[request.kind].answer_tokens(request.body)
        return Spending.estimate(size // BYTES_PER_TOKEN, most or 0)


def _plausible(tokens: int | None) -> int:
    return tokens if tokens and 0 < tokens <= MAX_TOKENS else 0
