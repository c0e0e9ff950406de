"""Follows one record's program: answers it, from the journal if it can, and makes its row."""

import hashlib
from collections import Counter
from functools import partial
from typing import Any

import msgspec

from batchgen import jsontext
from batchgen.programs.calls import Calls, Outcome
from batchgen.programs.link import Link
from batchgen.programs.model import Reply
from batchgen.records import ErrorCode, InvalidRecord, Result, Status, now_micros
from batchgen.replica.sender import Care, Sender
from batchgen.replica.tasks import PendingRequest
from batchgen.spec.job import Job

# `model.run` may be called this many times as often as the model.
_RUNS_PER_REQUEST = 100
_decode_outcome = msgspec.json.Decoder(Outcome).decode


class ProgramRecord:
    """Outlives the processes that it is run in. Each of them runs the function from its start."""

    def __init__(
        self, job: Job, pending: PendingRequest, calls: Calls, sender: Sender, care: Care | None
    ) -> None:
        self._job, self.pending, self._calls = job, pending, calls
        self._sender, self._care, self._position = sender, care, pending.positions[0]
        self._winning = msgspec.json.decode(pending.body)
        self._record, self._source = self._winning.pop("record"), self._winning.pop("source", "")
        self._journal = pending.task.calls.setdefault(self._position, {})
        # A mended function must not be answered with what it returned before.
        source = job.request.program_source
        self._code = f"{source.digest if source else ''}:"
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
        return len(self.in_flight) if self._requests else 1

    def start(self, link: Link, number: int) -> None:
        self._link, self._number = link, number
        self._reset()
        skip = len(self._code)
        ran = {key[skip:]: one for key, one in self._journal.items() if key.startswith(self._code)}
        link.send("start", number, self._record, ran)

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

    def request(self, number: int, kind: str, asked: str) -> None:
        if self._requests >= (most := self._job.request.program_max_requests):
            cause = f"The program made over {most:,} requests (request.program_max_requests)."
            self.stop(ErrorCode.PROGRAM_ERROR, cause)
        if self.verdict:
            return
        self._requests += 1
        try:
            body = self._calls.body(kind, asked, self._source, self._winning)
        except InvalidRecord as error:
            refusal = Outcome.of(Result.error(error.code, str(error)))
            self._link.send("reply", self._number, number, refusal)
            return
        digest = hashlib.sha256(data := jsontext.encode(body)).hexdigest()[:24]
        earlier = self._equal[digest]
        self._equal[digest] += 1
        self._awaited[key := f"{digest}.{earlier}"] = number, data
        if key in self._journal:
            self._deliver(key)
        elif key not in self.in_flight:
            sent = jsontext.encode(self._calls.as_draw(body, asked, earlier)) if earlier else data
            self.in_flight[key] = call = PendingRequest(
                self.pending.task, self.pending.positions, kind, sent
            )
            call.answered = partial(self._answered, key)
            self._sender.add_call(call, self._care)

    def cancel(self, number: int) -> None:
        for key in [key for key, (awaited, _) in self._awaited.items() if awaited == number]:
            del self._awaited[key]
            self._sender.withdraw({self.in_flight.pop(key)})

    def ran(self, key: str, result: str) -> None:
        self._runs += 1
        self.pending.task.note_call(self._position, self._code + key, result)
        if self._runs > (most := _RUNS_PER_REQUEST * self._job.request.program_max_requests):
            self.stop(ErrorCode.PROGRAM_ERROR, f"The program called model.run over {most:,} times.")

    def withdraw(self) -> None:
        self._sender.withdraw(set(self.in_flight.values()))
        self.in_flight.clear()
        self._awaited.clear()

    def row(self, text: str | None) -> Result:
        response: dict[str, Any] = {"calls": self._requests, "messages": []}
        result = Result(Status.OK.value, now_micros(), text, attempts=1, model=self._job.model.name)
        result.prompt_tokens, result.completion_tokens, result.cached_tokens = self._tokens
        result.prompt_truncated = self._prompt_truncated
        if text is not None:
            result.finish_reason = "length" if _is_in(self._cut_texts, text) else "stop"
        if self._last:
            _, data, outcome = self._last
            body, reply = msgspec.json.decode(data), Reply(**outcome.answer or {})
            turns = body.get("messages") or [{"role": "user", "content": body["prompt"]}]
            response["messages"] = [*turns, reply.message]
            response |= {"tools": body["tools"]} if body.get("tools") else {}
            response |= {"cut": True} if reply.finish_reason == "length" else {}
            result.model = outcome.model
        result.response = jsontext.dumps(response)
        return result

    def _reset(self) -> None:
        self._awaited: dict[str, tuple[int, bytes]] = {}  # by key: its number, and its body
        self._equal = Counter[str]()
        self._requests = self._runs = 0
        self._own_s, self._tokens, self._prompt_truncated = 0.0, [0, 0, 0], False
        self._cut_texts: list[str] = []
        self._last: tuple[int, bytes, Outcome] | None = None

    def _answered(self, key: str, result: Result) -> None:
        self.pending.direct = self.in_flight.pop(key).direct
        self.pending.task.note_call(self._position, key, jsontext.dumps(Outcome.of(result)))
        if key in self._awaited:
            self._deliver(key)

    def _deliver(self, key: str) -> None:
        (number, data), outcome = self._awaited.pop(key), _decode_outcome(self._journal[key])
        self._tokens = [sum(pair) for pair in zip(self._tokens, outcome.tokens, strict=True)]
        self._prompt_truncated |= outcome.prompt_truncated
        prompt, answer, cached = outcome.tokens
        self._shared_tokens = cached if self._shared_tokens is None else self._shared_tokens
        self.context_tokens = max(self.context_tokens, prompt + answer - self._shared_tokens)
        if outcome.answer:
            if outcome.answer["finish_reason"] == "length":
                self._cut_texts.append(outcome.answer["text"])
            if self._last is None or number > self._last[0]:
                self._last = number, data, outcome
        self._link.send("reply", self._number, number, outcome)


def _is_in(cut_texts: list[str], text: str) -> bool:
    """Tells whether the program returned, as its text, a reply that was cut short."""
    return bool(text.strip()) and text.strip() in map(str.strip, cut_texts)
