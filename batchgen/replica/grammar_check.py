"""Finds out whether an engine enforces grammars, with one that allows a single odd word."""

import asyncio

from batchgen.engines.base import TryAgain
from batchgen.errors import UsageError
from batchgen.records import InvalidRecord, Request
from batchgen.replica.answers import read_answer
from batchgen.replica.health import Health
from batchgen.requests import grammars
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import Job


class GrammarCheck:
    def __init__(self, job: Job, health: Health) -> None:
        self._job = job
        self._health = health
        self._probe_lock = asyncio.Lock()
        # By the kind of request, and the fields that hold its grammar.
        self._is_enforced: dict[tuple[str, tuple[str, ...]], bool] = {}

    def allows(self, request: Request) -> bool:
        """Tells whether it has no grammar, or one that the engine is known to enforce."""
        fields = grammars.fields_in(request.body)
        if not fields:
            return True
        if self._job.engine.traits.speaks_vllm and grammars.VLLM_FIELD in fields:
            return True
        return self._is_enforced.get((request.kind, fields), False)

    async def require_enforced(self, request: Request) -> None:
        """Raises if the engine ignores the request's grammar.

        That is a UsageError if the job file has a grammar, and otherwise an InvalidRecord. The
        probe may also raise whatever an engine does.
        """
        if self.allows(request):
            return
        fields = grammars.fields_in(request.body)
        key = (request.kind, fields)
        async with self._probe_lock:
            if key not in self._is_enforced:
                self._is_enforced[key] = await self._probe(request, fields)
        if self._is_enforced[key]:
            return
        problem = (
            f"The engine ignores the grammar in `{fields[-1]}`. vLLM takes one in "
            "structured_outputs.grammar, llama.cpp in `grammar`, and SGLang in `ebnf`. "
            "Use that name, or request.choices or request.json_schema, which batchgen checks."
        )
        params = self._job.request.fields()
        if grammars.fields_in(params) or grammars.fields_in(params.get("extra_body") or {}):
            raise UsageError(f"{problem}\nNo record was failed for it.")
        raise InvalidRecord(problem)

    async def _probe(self, request: Request, fields: tuple[str, ...]) -> bool:
        """Returns whether the engine keeps to a grammar in those fields."""
        # The last probe has the request's own length: a model may think before a grammar applies.
        body = KINDS[request.kind].probes(request.body)[-1]
        body |= {key: request.body[key] for key in grammars.PROBE_FIELDS if key in request.body}
        probe = Request(request.kind, body | grammars.allowing_only(grammars.ODD_WORD, fields))
        await self._health.wait_for_pacer(probe)
        response = await self._health.send_probe(probe)
        result = read_answer(probe, response, attempts=1, truncated=False)
        text = (result.text or "").strip()
        if not text:
            raise TryAgain(f"A test of the engine's grammars got no text. {result.error_message}")
        return grammars.ODD_WORD.startswith(text)
