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
from batchgen.state.spending import Spending, enforce_limits, exceeds_share, limits_reached

# At a limit, requests in flight get this long to end. They are paid for either way.
_LAST_ANSWERS_S = 2.0
_LAST_ANSWERS_POLL_S = 0.05
# A kill hides what has not been stored. For all replicas together, that is this share of a limit.
_MAX_UNSTORED_SHARE = 0.02
# These grow with time, whether or not anything is sent.
_GPU_LIMITS = {"max_gpu_hours", "max_cost"}


class Budget:
    def __init__(
        self,
        job: Job,
        gpus: float,
        report: Callable[[], Awaitable[object]],
        store: Callable[[Spending], Awaitable[object]],
    ) -> None:
        """`report` tells the scheduler what has been spent, and ends by calling `update_total`."""
        self._job = job
        self._has_limits = job.limits.is_set
        self._is_cheap_model = job.is_cheap_job
        self._gpus = gpus
        self._report = report
        self._store = store

        # What this replica has spent.
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._estimated_tokens = 0
        self.failed_records = 0
        self._gpu_hours = 0.0
        self._time_counted_at = time.monotonic()

        # These give an estimate for the tries that have no answer.
        self._tries_in_flight = 0
        self._answers = 0
        self._answered_prompt_tokens = 0
        self._answered_completion_tokens = 0
        self._latest_request: Request | None = None
        self._latest_request_bytes = 0

        self._stored = Spending()
        self._store_lock = asyncio.Lock()

        # As of the latest report.
        self._job_total = Spending()
        self._reported = Spending()  # this replica's part of that total
        self._replicas = 1
        self._report_lock = asyncio.Lock()

    def spent(self) -> Spending:
        spent = Spending(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            estimated_tokens=self._estimated_tokens,
            failed_records=self.failed_records,
            gpu_hours=self._gpu_hours,
        )
        return spent.by_cheap_model() if self._is_cheap_model else spent

    def in_flight(self) -> Spending:
        estimate = self._estimate_of_one_try() * self._tries_in_flight
        return estimate.by_cheap_model() if self._is_cheap_model else estimate

    def count_time(self, share: float) -> None:
        """Charges that `share` of the replica's GPUs for the time since the last call."""
        now = time.monotonic()
        self._gpu_hours += self._gpus * share * (now - self._time_counted_at) / 3600
        self._time_counted_at = now

    def update_total(self, job_total: Spending, reported: Spending, replicas: int) -> None:
        """Takes what the whole job has spent, of which `reported` is this replica's part."""
        self._job_total = job_total
        self._reported = reported
        self._replicas = replicas
        if self._gpus and limits_reached(self._job, job_total).keys() & _GPU_LIMITS:
            enforce_limits(self._job, job_total)

    def can_send_now(self) -> bool:
        """If this is False, await `admit` before sending."""
        if not self._has_limits:
            return True
        return not self._is_store_due() and not self._may_be_at_limit()

    async def admit(self) -> None:
        """Stores what has been spent, if that is due. Raises LimitError if the job is at one."""
        if self._is_store_due():
            await self._store_spent()
        if not self._may_be_at_limit():
            return
        await self._refresh_total()
        try:
            enforce_limits(self._job, self._job_total)
        except LimitError:
            await self._wait_for_last_answers()
            raise

    def sent(self, requests: dict[PendingRequest, Request]) -> None:
        self._tries_in_flight += len(requests)
        last = next(reversed(requests))
        self._latest_request = requests[last]
        self._latest_request_bytes = len(last.body)

    def sent_probe(self, probe: Request) -> None:
        self._tries_in_flight += 1
        self._latest_request = probe
        self._latest_request_bytes = 0

    def answered_all(self, results: list[Result]) -> None:
        """Takes answers whose tokens the engine has counted."""
        prompt = max(0, sum([result.prompt_tokens or 0 for result in results]))
        completion = max(0, sum([result.completion_tokens or 0 for result in results]))
        self._tries_in_flight -= len(results)
        self._prompt_tokens += prompt
        self._completion_tokens += completion
        self._answers += len(results)
        self._answered_prompt_tokens += prompt
        self._answered_completion_tokens += completion

    def answered(self, response: JsonObject, request_bytes: int) -> None:
        """Takes any other answer. If it reports no usage, its tokens are estimated from its bytes.

        `request_bytes` is 0 for a probe, which is charged but says nothing of a usual answer.
        """
        self._tries_in_flight -= 1
        prompt, completion, _ = map(_plausible, tokens_used(response))
        # A transcription is billed by its duration, and not in tokens.
        if not prompt and usage_in(response).get("type") != "duration":
            choices = response.get("choices", "") if isinstance(response, dict) else ""
            prompt = request_bytes // BYTES_PER_TOKEN
            completion = len(str(choices)) // BYTES_PER_TOKEN
            self._estimated_tokens += prompt + completion
        self._prompt_tokens += prompt
        self._completion_tokens += completion
        if request_bytes:
            self._answers += 1
            self._answered_prompt_tokens += prompt
            self._answered_completion_tokens += completion

    def refused(self) -> None:
        """Takes a try that cost nothing."""
        self._tries_in_flight -= 1

    def failed(self, error: Exception) -> None:
        if isinstance(error, TryAgain) and error.code is ErrorCode.TIMEOUT:
            self.lost(1)
        else:
            self.refused()

    def lost(self, tries: int) -> None:
        """A try that timed out or was given up may still be on the bill."""
        self._tries_in_flight -= tries
        estimate = self._estimate_of_one_try() * tries
        self._prompt_tokens += estimate.prompt_tokens
        self._completion_tokens += estimate.completion_tokens
        self._estimated_tokens += estimate.tokens

    async def _store_spent(self) -> None:
        async with self._store_lock:
            if self._is_store_due():  # callers that waited share one write
                spent = self.spent()
                await self._store(spent + self.in_flight())
                self._stored = spent

    async def _refresh_total(self) -> None:
        total_before = self._job_total
        async with self._report_lock:
            if self._job_total is total_before:  # callers that waited share one report
                await self._report()

    async def _wait_for_last_answers(self) -> None:
        deadline = time.monotonic() + _LAST_ANSWERS_S
        while self._tries_in_flight and time.monotonic() < deadline:
            await asyncio.sleep(_LAST_ANSWERS_POLL_S)

    def _may_be_at_limit(self) -> bool:
        """Between reports, all replicas are taken to spend as this one does."""
        unreported = self.spent() - self._reported
        likely_total = self._job_total + unreported * self._replicas
        return bool(limits_reached(self._job, likely_total))

    def _is_store_due(self) -> bool:
        unstored = self.spent() - self._stored
        return exceeds_share(self._job, unstored, _MAX_UNSTORED_SHARE / self._replicas)

    def _estimate_of_one_try(self) -> Spending:
        """Returns the mean answer so far. Before the first, it goes by the latest request."""
        if self._answers:
            return Spending.estimate(
                self._answered_prompt_tokens // self._answers,
                self._answered_completion_tokens // self._answers,
            )
        request = self._latest_request
        if request is None:
            return Spending()
        prompt_tokens = self._latest_request_bytes // BYTES_PER_TOKEN
        max_answer_tokens = KINDS[request.kind].answer_tokens(request.body)
        return Spending.estimate(prompt_tokens, max_answer_tokens or 0)


def _plausible(tokens: int | None) -> int:
    """Returns 0 for a count that is missing, negative or absurdly large."""
    return tokens if tokens and 0 < tokens <= MAX_TOKENS else 0
