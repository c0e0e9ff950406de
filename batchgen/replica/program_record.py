"""Follows one record's program: answers it, from the journal if it can, and makes its row."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec

from batchgen import jsontext
from batchgen.programs.link import Link
from batchgen.programs.model import Reply
from batchgen.programs.request_builder import RequestBuilder, with_seed_of_draw
from batchgen.programs.saved_calls import RUN_PREFIX, Outcome, SavedRun
from batchgen.records import ErrorCode, InvalidRecord, Result, Status, now_micros
from batchgen.replica.active_job import ActiveJob, Precaution
from batchgen.replica.tasks import PendingRequest
from batchgen.spec.job import Job

# A record may call `model.run` this many times for each request that it may make.
_RUNS_PER_REQUEST = 100
_DIGEST_CHARS = 24
_decode_outcome = msgspec.json.Decoder(Outcome).decode
_decode_run = msgspec.json.Decoder(SavedRun).decode


class StopReason(NamedTuple):
    code: ErrorCode
    message: str


class _Request(NamedTuple):
    call_number: int  # in the order in which the program asked
    key: str  # in the journal: the digest of its body, and the number of its draw
    body: bytes
    enclosing_runs: list[str]  # the keys of the calls of `model.run` that it was made in


@dataclass
class _RequestTally:
    """Tallies the requests of a record, or of one of its calls of `model.run`."""

    count: int = 0
    answered: list[str] = field(default_factory=list)  # the keys of their outcomes
    last: _Request | None = None  # of those that got an answer, and not an error

    def note_answer(self, request: _Request) -> None:
        if self.last is None or request.call_number > self.last.call_number:
            self.last = request


class ProgramRecord:
    """Outlives the processes that it is run in. Each of them runs the function from its start."""

    def __init__(
        self,
        job: Job,
        pending: PendingRequest,
        builder: RequestBuilder,
        active: ActiveJob,
        precaution: Precaution | None,
    ) -> None:
        self._job = job
        self.pending = pending
        self._builder = builder
        self._active = active
        self._precaution = precaution

        # The body holds the record's fields and file. The rest are the parameters of a retry.
        body = msgspec.json.decode(pending.body)
        self._fields = body.pop("record")
        self._source = body.pop("source", "")
        self._overrides = body

        self._journal = pending.task.calls_of(pending.position)
        # The code's digest keeps a mended function from being given what it returned before.
        # Results that were saved without `run:` are never used: unlike calls could share a key.
        code_digest = job.request.program_digest or ""
        self._run_prefix = f"{RUN_PREFIX}{code_digest}:"

        self._in_flight: dict[str, PendingRequest] = {}  # by key
        self.stop_reason: StopReason | None = None  # once it has been told to stop
        self.has_lost_process = False  # and was started again as if it were innocent
        # The tokens of its longest conversation, less those that it shares with other records.
        self.context_tokens = 0
        self._shared_tokens: int | None = None  # what its first request found in the cache
        self._reset()

    def _reset(self) -> None:
        """Forgets what the function has done, as it is about to run from its start."""
        self._awaited: dict[str, _Request] = {}  # by key
        self._next_draws: Counter[str] = Counter()  # by the digest of a body
        self._tally = _RequestTally()
        self._run_tallies: dict[str, _RequestTally] = defaultdict(_RequestTally)  # by the run's key
        self._run_count = 0
        self._python_s = 0.0
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._cached_tokens = 0
        self._prompt_truncated = False
        self._cut_texts: list[str] = []

    @property
    def awaits_model(self) -> bool:
        return bool(self._awaited)

    @property
    def demand(self) -> int:
        """Returns how many requests it has in flight. A record that has yet to ask counts one."""
        return len(self._in_flight) if self._tally.count else 1

    def start(self, link: Link, number: int) -> None:
        """Runs the function in that process, which knows the record by its `number`."""
        self._link = link
        self._number = number
        self._reset()
        self._saved_runs = self._read_saved_runs()
        self._keys_in_saved_runs: set[str] = set()
        for run in self._saved_runs.values():
            self._keys_in_saved_runs.update(run.answered)
        saved_results = {key: run.result for key, run in self._saved_runs.items()}
        link.send("start", number, self._fields, saved_results)

    def count_time(self, seconds: float) -> None:
        """Stops the record if its time is up. Waiting for the model does not count."""
        if not self._awaited:
            self._python_s += seconds
        timeout_s = self._job.request.program_timeout_s
        if self._python_s > timeout_s:
            self.stop(
                ErrorCode.TIMEOUT,
                f"The program was still running after {timeout_s:g} s (request.program_timeout_s).",
            )

    def stop(self, code: ErrorCode, message: str) -> None:
        if self.stop_reason is None:
            self.stop_reason = StopReason(code, message)
            self.withdraw_requests()
            self._link.send("stop", self._number)

    def withdraw_requests(self) -> None:
        self._active.withdraw(set(self._in_flight.values()))
        self._in_flight.clear()
        self._awaited.clear()

    # These take the messages of its process, which `programs/link.py` lists.

    def on_request(self, call_number: int, kind: str, call: str, enclosing_runs: list[str]) -> None:
        max_requests = self._job.request.program_max_requests
        if self._tally.count >= max_requests:
            self.stop(
                ErrorCode.PROGRAM_ERROR,
                f"The program made over {max_requests:,} requests (request.program_max_requests).",
            )
        if self.stop_reason:
            return
        for tally in self._tallies(enclosing_runs):
            tally.count += 1
        try:
            body = self._builder.body(kind, call, self._source, self._overrides)
        except InvalidRecord as error:
            refusal = Outcome.of(Result.error(error.code, str(error)))
            self._link.send("reply", self._number, call_number, refusal)
            return

        encoded = jsontext.encode(body)
        digest = hashlib.sha256(encoded).hexdigest()[:_DIGEST_CHARS]
        draw = self._next_draw(digest)
        key = f"{digest}.{draw}"
        self._awaited[key] = _Request(call_number, key, encoded, enclosing_runs)
        if key in self._journal:
            self._deliver(key)
        elif key not in self._in_flight:  # an earlier process of this record may have sent it
            if draw:
                encoded = jsontext.encode(with_seed_of_draw(body, call, draw))
            self._send_to_engine(key, kind, encoded)

    def on_cancel(self, call_number: int) -> None:
        for key, request in list(self._awaited.items()):
            if request.call_number == call_number:
                del self._awaited[key]
                self._active.withdraw({self._in_flight.pop(key)})

    def on_ran(self, key: str, result: str) -> None:
        """Saves the result of a call of `model.run`."""
        tally = self._run_tallies.pop(key, _RequestTally())
        saved = SavedRun(result, requests=tally.count, answered=tally.answered)
        if tally.last:
            saved.last = (tally.last.key, tally.last.body.decode())
        self._save_call(self._run_prefix + key, saved)
        self._count_run()

    def on_replayed(self, call_number: int, key: str, enclosing_runs: list[str]) -> None:
        """The program has taken a saved result, so the requests behind it count as made."""
        saved = self._saved_runs.pop(key)
        for tally in self._tallies(enclosing_runs):
            tally.count += saved.requests
        for request_key in saved.answered:
            self._count_outcome(request_key, enclosing_runs)
        if saved.last:
            last_key, body = saved.last
            last = _Request(call_number, last_key, body.encode(), enclosing_runs)
            for tally in self._tallies(enclosing_runs):
                tally.note_answer(last)
        self._count_run()

    # These make its row.

    def row(self, text: str | None) -> Result:
        """`text` is what the function returned."""
        result = Result(
            status=Status.OK.value,
            finished_at=now_micros(),
            text=text,
            attempts=1,
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            cached_tokens=self._cached_tokens,
            prompt_truncated=self._prompt_truncated,
            model=self._job.model.name,
        )
        if text is not None:
            result.finish_reason = "length" if _has_cut_reply(text, self._cut_texts) else "stop"
        response: dict[str, Any] = {"calls": self._tally.count, "messages": []}
        if last := self._tally.last:
            outcome = _decode_outcome(self._journal[last.key])
            response.update(_conversation(last, outcome))
            result.model = outcome.model
        result.response = jsontext.dumps(response)
        return result

    def error_row(self, code: ErrorCode, message: str) -> Result:
        return self.row(None).with_error(code, message)

    def _read_saved_runs(self) -> dict[str, SavedRun]:
        runs = {}
        for key, text in self._journal.items():
            if key.startswith(self._run_prefix):
                run = _decode_run(text)
                # A journal that was read while it was being swept may lack some entries.
                if all(request_key in self._journal for request_key in run.answered):
                    runs[key.removeprefix(self._run_prefix)] = run
        return runs

    def _save_call(self, key: str, value: Outcome | SavedRun) -> None:
        self.pending.task.note_call(self.pending.position, key, jsontext.dumps(value))

    def _tallies(self, enclosing_runs: list[str]) -> list[_RequestTally]:
        """A request counts for the record, and for each call of `model.run` that it is made in."""
        run_tallies = [self._run_tallies[key] for key in enclosing_runs]
        return [self._tally, *run_tallies]

    def _next_draw(self, digest: str) -> int:
        """Numbers equal requests from 0. A reply that went into a saved result is not reused."""
        draw = self._next_draws[digest]
        while f"{digest}.{draw}" in self._keys_in_saved_runs:
            draw += 1
        self._next_draws[digest] = draw + 1
        return draw

    def _count_run(self) -> None:
        self._run_count += 1
        max_runs = _RUNS_PER_REQUEST * self._job.request.program_max_requests
        if self._run_count > max_runs:
            message = f"The program called model.run over {max_runs:,} times."
            self.stop(ErrorCode.PROGRAM_ERROR, message)

    def _send_to_engine(self, key: str, kind: str, body: bytes) -> None:
        request = PendingRequest(self.pending.task, self.pending.position, kind, body)
        request.on_result = partial(self._on_result, key)
        self._in_flight[key] = request
        self._active.add_call(request, self._precaution)

    def _on_result(self, key: str, result: Result) -> None:
        request = self._in_flight.pop(key)
        self.pending.direct = request.direct
        self._save_call(key, Outcome.of(result))
        if key in self._awaited:
            self._deliver(key)

    def _deliver(self, key: str) -> None:
        """Gives the program the outcome that the journal has for that request."""
        request = self._awaited.pop(key)
        outcome = self._count_outcome(key, request.enclosing_runs)
        if outcome.answer:
            for tally in self._tallies(request.enclosing_runs):
                tally.note_answer(request)
        self._link.send("reply", self._number, request.call_number, outcome)

    def _count_outcome(self, key: str, enclosing_runs: list[str]) -> Outcome:
        for tally in self._tallies(enclosing_runs):
            tally.answered.append(key)
        outcome = _decode_outcome(self._journal[key])
        prompt_tokens, completion_tokens, cached_tokens = outcome.tokens
        self._prompt_tokens += prompt_tokens
        self._completion_tokens += completion_tokens
        self._cached_tokens += cached_tokens
        if outcome.prompt_truncated:
            self._prompt_truncated = True
        if outcome.answer and outcome.is_cut:
            self._cut_texts.append(outcome.answer["text"])

        if self._shared_tokens is None:
            self._shared_tokens = cached_tokens
        unshared_tokens = prompt_tokens + completion_tokens - self._shared_tokens
        self.context_tokens = max(self.context_tokens, unshared_tokens)
        return outcome


def _conversation(request: _Request, outcome: Outcome) -> dict[str, Any]:
    """Returns the keys of a row's `response` that describe one request and its reply."""
    body = msgspec.json.decode(request.body)
    reply = Reply(**(outcome.answer or {}))
    turns = body.get("messages") or [{"role": "user", "content": body["prompt"]}]
    conversation: dict[str, Any] = {"messages": [*turns, reply.message]}
    if body.get("tools"):
        conversation["tools"] = body["tools"]
    if reply.finish_reason == "length":
        conversation["cut"] = True
    return conversation


def _has_cut_reply(returned: str, cut_texts: list[str]) -> bool:
    """Tells whether the program returned a reply that was cut short, as its text or as a turn."""
    cut = {text.strip() for text in cut_texts if text.strip()}
    if not cut:
        return False
    texts = [returned, *_assistant_texts(returned)]
    return any(text.strip() in cut for text in texts)


def _assistant_texts(returned: str) -> list[str]:
    """Returns what the assistant says in the turns that a program has returned, if it has."""
    try:
        value = msgspec.json.decode(returned)
        turns = value if isinstance(value, list) else value["messages"]
        return [str(turn.get("content")) for turn in turns if turn.get("role") == "assistant"]
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
        return []
