"""Groups identical requests, and says what to expect of each one's answer."""

from typing import NamedTuple

import msgspec

from batchgen.records import PROGRAM, Record
from batchgen.requests.kinds import KINDS

Duplicates = list[Record]  # identical requests, which are sent once

# An answer's token takes far longer than a prompt's byte.
_COST_OF_ANSWER_TOKEN = 100
_UNLIMITED_TOKENS = 1 << 20


class Answer(NamedTuple):
    """Holds rough figures for an answer that has yet to be made."""

    cost: int  # in bytes of prompt that would take as long
    size: int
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
_NO_ANSWER = Answer(0, 0, False)
_OF_A_PROGRAM = Answer(_UNLIMITED_TOKENS * _COST_OF_ANSWER_TOKEN, 64 << 10, False)


def expected_answer(record: Record) -> Answer:
    if not record.body:
        return _NO_ANSWER
    if record.kind == PROGRAM:
        return _OF_A_PROGRAM
    kind, params = KINDS[record.kind], msgspec.structs.asdict(_read_params(record.body))
    limit = kind.answer_tokens(params)
    cost = (_UNLIMITED_TOKENS if limit is None else limit) * _COST_OF_ANSWER_TOKEN
    return Answer(cost, kind.answer_bytes(params), kind.is_deterministic(params))


def find_duplicates(
    records: list[Record], deduplicate: bool
) -> tuple[list[Duplicates], list[Answer]]:
    requests: list[Duplicates] = []
    answers: list[Answer] = []
    shared: dict[tuple[str, bytes], Duplicates] = {}
    latest = None
    for record in records:
        if (duplicates := shared.get((record.kind, record.body))) is not None:
            duplicates.append(record)
            continue
        key = record.kind, record.body and _read_params(record.body)
        if key != latest:  # seldom, in most jobs
            latest, answer = key, expected_answer(record)
        requests.append([record])
        answers.append(answer)
        if deduplicate and answer.is_deterministic:
            shared[record.kind, record.body] = requests[-1]
    return requests, answers
