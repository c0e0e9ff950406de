"""Follows one record's program: answers it, from the journal if it can, and makes its row."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec

from batchgen import jsontext
from batchgen.programs.calls import Calls, Outcome, SavedRun
from batchgen.programs.link import Link
from batchgen.programs.model import Reply
from batchgen.records import ErrorCode, InvalidRecord, Result, Status, now_micros
from batchgen.replica.active_job import ActiveJob, Precaution
from batchgen.replica.tasks import PendingRequest
from batchgen.spec.job import Job

# `model.run` may be called this many times as often as the model.
_RUNS_PER_REQUEST = 100
_decode_outcome = msgspec.json.Decoder(Outcome).decode
_decode_run = msgspec.json.Decoder(SavedRun).decode


class _Request(NamedTuple):
    number: int  # in the order in which the program asked
    key: str
    body: bytes
    enclosing_runs: list[str]  # the keys of the calls of `model.run` that it was made in


@dataclass
class _Requests:
    """Tallies the requests of a record, or of one of its calls of `model.run`."""

    count: int = 0
    answered: list[str] = field(default_factory=list)  # the keys of their outcomes
    last: _Request | None = None  # of those that got an answer

    def note_answer(self, request: _Request) -> None:
        if self.last is None or request.number > self.last.number:
            self.last = request


class ProgramRecord:
    """Outlives the processes that it is run in. Each of them runs the function from its start."""

    def __init__(
        self,
        job: Job,
        pending: PendingRequest,
        calls: Calls,
        active: ActiveJob,
        precaution: Precaution | None,
    ) -> None:
        self._job, self.pending, self._calls = job, pending, calls
        self._active, self._precaution, self._position = active, precaution, pending.position
        self._winning = msgspec.json.decode(pending.body)
        self._record, self._source = self._winning.pop("record"), self._winning.pop("source", "")
        self._journal = pending.task.calls.setdefault(self._position, {})
        # A mended function must not be answered with what it returned before. Results that were
        # saved without `run:` had keys that unlike calls could share, and are never used.
        source = job.request.program_source
        self._run_prefix = f"run:{source.digest if source else ''}:"
        self.in_flight: dict[str, PendingRequest] = {}  # by key
        self.verdict: tuple[ErrorCode, str] | None = None  # why it is being stopped
        self.is_suspect = False  # of ending a process
        self.context_tokens = 0  # of its longest conversation, less what others share
        self._shared_tokens: int | None = None
        self._reset()

    @property
    def awaits_model(self) -> bool:
        return bool(self._awaited)

    @property
    def demand(self) -> int:
        """Returns how many requests it has in flight. One that has yet to ask counts as one."""
        return len(self.in_flight) if self._requests.count else 1

    def start(self, link: Link, number: int) -> None:
        self._link, self._number = link, number
        self._reset()
        self._saved_runs = self._read_saved_runs()
        self._spent_draws = {key for run in self._saved_runs.values() for key in run.answered}
        results = {key: run.result for key, run in self._saved_runs.items()}
        link.send("start", number, self._record, results)

    def spend(self, seconds: float) -> None:
        if not self._awaited:
            self._own_s += seconds
        if self._own_s > (most := self._job.request.program_timeout_s):
            cause = f"The program was still running after {most:g} s (request.program_timeout_s)."
            self.stop(ErrorCode.TIMEOUT, cause)

    def stop(self, code: ErrorCode, cause: str) -> None:
        if self.verdict is None:
            self.verdict = code, cause
            self.withdraw()
            self._link.send("stop", self._number)

    def request(self, number: int, kind: str, asked: str, enclosing_runs: list[str]) -> None:
        if self._requests.count >= (most := self._job.request.program_max_requests):
            cause = f"The program made over {most:,} requests (request.program_max_requests)."
            self.stop(ErrorCode.PROGRAM_ERROR, cause)
        if self.verdict:
            return
        for tally in self._tallies(enclosing_runs):
            tally.count += 1
        try:
            body = self._calls.body(kind, asked, self._source, self._winning)
        except InvalidRecord as error:
            refusal = Outcome.of(Result.error(error.code, str(error)))
            self._link.send("reply", self._number, number, refusal)
            return
        digest = hashlib.sha256(data := jsontext.encode(body)).hexdigest()[:24]
        earlier = self._next_draw(digest)
        key = f"{digest}.{earlier}"
        self._awaited[key] = _Request(number, key, data, enclosing_runs)
        if key in self._journal:
            self._deliver(key)
        elif key not in self.in_flight:
            sent = jsontext.encode(self._calls.as_draw(body, asked, earlier)) if earlier else data
            self.in_flight[key] = call = PendingRequest(
                self.pending.task, self.pending.position, kind, sent
            )
            call.answered = partial(self._answered, key)
            self._active.add_call(call, self._precaution)

    def cancel(self, number: int) -> None:
        for key in [key for key, awaited in self._awaited.items() if awaited.number == number]:
            del self._awaited[key]
            self._active.withdraw({self.in_flight.pop(key)})

    def ran(self, key: str, result: str) -> None:
        inside = self._requests_in_runs.pop(key, _Requests())
        saved = SavedRun(result, inside.count, inside.answered)
        if inside.last:
            saved.last = inside.last.key, inside.last.body.decode()
        self.pending.task.note_call(self._position, self._run_prefix + key, jsontext.dumps(saved))
        self._count_run()

    def replayed(self, number: int, key: str, enclosing_runs: list[str]) -> None:
        """The program has taken a saved result, so the requests behind it count as made."""
        saved = self._saved_runs.pop(key)
        for tally in self._tallies(enclosing_runs):
            tally.count += saved.requests
        for answered in saved.answered:
            self._count_outcome(answered, enclosing_runs)
        if saved.last:
            last_key, body = saved.last
            for tally in self._tallies(enclosing_runs):
                tally.note_answer(_Request(number, last_key, body.encode(), enclosing_runs))
        self._count_run()

    def withdraw(self) -> None:
        self._active.withdraw(set(self.in_flight.values()))
        self.in_flight.clear()
        self._awaited.clear()

    def row(self, text: str | None) -> Result:
        response: dict[str, Any] = {"calls": self._requests.count, "messages": []}
        result = Result(Status.OK.value, now_micros(), text, attempts=1, model=self._job.model.name)
        result.prompt_tokens, result.completion_tokens, result.cached_tokens = self._tokens
        result.prompt_truncated = self._prompt_truncated
        if text is not None:
            result.finish_reason = "length" if _holds_any(text, self._cut_texts) else "stop"
        if last := self._requests.last:
            outcome = _decode_outcome(self._journal[last.key])
            body = msgspec.json.decode(last.body)
            reply = Reply(**outcome.answer or {})
            turns = body.get("messages") or [{"role": "user", "content": body["prompt"]}]
            response["messages"] = [*turns, reply.message]
            response |= {"tools": body["tools"]} if body.get("tools") else {}
            response |= {"cut": True} if reply.finish_reason == "length" else {}
            result.model = outcome.model
        result.response = jsontext.dumps(response)
        return result

    def _reset(self) -> None:
        self._awaited: dict[str, _Request] = {}  # by key
        self._equal = Counter[str]()
        self._requests = _Requests()
        self._requests_in_runs = defaultdict[str, _Requests](_Requests)
        self._runs = 0
        self._own_s, self._tokens, self._prompt_truncated = 0.0, [0, 0, 0], False
        self._cut_texts: list[str] = []

    def _read_saved_runs(self) -> dict[str, SavedRun]:
        runs = {}
        for key, text in self._journal.items():
            if key.startswith(self._run_prefix):
                run = _decode_run(text)
                # A journal that was read while it was being swept may lack some entries.
                if all(answered in self._journal for answered in run.answered):
                    runs[key.removeprefix(self._run_prefix)] = run
        return runs

    def _tallies(self, enclosing_runs: list[str]) -> list[_Requests]:
        return [self._requests, *(self._requests_in_runs[key] for key in enclosing_runs)]

    def _next_draw(self, digest: str) -> int:
        """Numbers equal requests. A reply that went into a saved result is not given again."""
        draw = self._equal[digest]
        while f"{digest}.{draw}" in self._spent_draws:
            draw += 1
        self._equal[digest] = draw + 1
        return draw

    def _count_run(self) -> None:
        self._runs += 1
        if self._runs > (most := _RUNS_PER_REQUEST * self._job.request.program_max_requests):
            self.stop(ErrorCode.PROGRAM_ERROR, f"The program called model.run over {most:,} times.")

    def _answered(self, key: str, result: Result) -> None:
        self.pending.direct = self.in_flight.pop(key).direct
        self.pending.task.note_call(self._position, key, jsontext.dumps(Outcome.of(result)))
        if key in self._awaited:
            self._deliver(key)

    def _deliver(self, key: str) -> None:
        request = self._awaited.pop(key)
        outcome = self._count_outcome(key, request.enclosing_runs)
        if outcome.answer:
            for tally in self._tallies(request.enclosing_runs):
                tally.note_answer(request)
        self._link.send("reply", self._number, request.number, outcome)

    def _count_outcome(self, key: str, enclosing_runs: list[str]) -> Outcome:
        for tally in self._tallies(enclosing_runs):
            tally.answered.append(key)
        outcome = _decode_outcome(self._journal[key])
        self._tokens = [sum(pair) for pair in zip(self._tokens, outcome.tokens, strict=True)]
        self._prompt_truncated |= outcome.prompt_truncated
        prompt, answer, cached = outcome.tokens
        self._shared_tokens = cached if self._shared_tokens is None else self._shared_tokens
        self.context_tokens = max(self.context_tokens, prompt + answer - self._shared_tokens)
        if outcome.answer and outcome.answer["finish_reason"] == "length":
            self._cut_texts.append(outcome.answer["text"])
        return outcome


def _holds_any(returned: str, cut_texts: list[str]) -> bool:
    """Tells whether the program returned a reply that was cut short, as its text or as a turn."""
    cut = {text.strip() for text in cut_texts} - {""}
    return bool(cut) and any(text.strip() in cut for text in (returned, *_replies_in(returned)))


def _replies_in(returned: str) -> list[str]:
    """Returns what the assistant says in the turns that a program has returned."""
    try:
        value = msgspec.json.decode(returned)
        turns = value if isinstance(value, list) else value["messages"]
        return [str(turn.get("content")) for turn in turns if turn.get("role") == "assistant"]
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
        return []
