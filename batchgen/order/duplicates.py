"""Groups identical requests, and says what to expect of each one's answer."""

from typing import NamedTuple

import msgspec

from batchgen.records import PROGRAM, Record
from batchgen.requests.kinds import KINDS

Duplicates = list[Record]  # identical requests, which are sent once

# One token of an answer takes about as long as this many bytes of a prompt.
_COST_OF_ANSWER_TOKEN = 100
_UNLIMITED_TOKENS = 1 << 20  # stands in for a request with no `max_tokens`


class ExpectedAnswer(NamedTuple):
    """Holds rough figures for an answer that has yet to be made."""

    cost: int  # in bytes of prompt that would take as long
    size: int  # in bytes
    is_deterministic: bool


class _Params(msgspec.Struct):
    """Holds the few fields of a body that ordering reads."""

    temperature: object = None
    max_tokens: object = None
    max_completion_tokens: object = None
    n: object = None
    logprobs: object = None
    top_logprobs: object = None
    dimensions: object = None


_read_params = msgspec.json.Decoder(_Params).decode
_NO_ANSWER = ExpectedAnswer(cost=0, size=0, is_deterministic=False)
_PROGRAM_ANSWER = ExpectedAnswer(
    cost=_UNLIMITED_TOKENS * _COST_OF_ANSWER_TOKEN, size=64 << 10, is_deterministic=False
)


def expected_answer(record: Record) -> ExpectedAnswer:
    if not record.body:
        return _NO_ANSWER
    if record.kind == PROGRAM:
        return _PROGRAM_ANSWER
    kind = KINDS[record.kind]
    params = msgspec.structs.asdict(_read_params(record.body))
    tokens = kind.answer_tokens(params)
    if tokens is None:
        tokens = _UNLIMITED_TOKENS
    cost = tokens * _COST_OF_ANSWER_TOKEN
    return ExpectedAnswer(cost, kind.answer_bytes(params), kind.is_deterministic(params))


def find_duplicates(
    records: list[Record], deduplicate: bool
) -> tuple[list[Duplicates], list[ExpectedAnswer]]:
    """Returns the requests to send, each as the list of its records, and each one's answer."""
    requests: list[Duplicates] = []
    answers: list[ExpectedAnswer] = []
    mergeable: dict[tuple[str, bytes], Duplicates] = {}  # by kind and body
    previous_settings = None
    for record in records:
        duplicates = mergeable.get((record.kind, record.body))
        if duplicates is not None:
            duplicates.append(record)
            continue
        # Most records have the parameters of the one before, and so the same expected answer.
        params = _read_params(record.body) if record.body else None
        settings = record.kind, params
        if settings != previous_settings:
            answer = expected_answer(record)
            previous_settings = settings
        duplicates = [record]
        requests.append(duplicates)
        answers.append(answer)
        if deduplicate and answer.is_deterministic:
            mergeable[record.kind, record.body] = duplicates
    return requests, answers
