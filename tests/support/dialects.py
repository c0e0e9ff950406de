"""Scripts that make the test server behave as other servers are documented to."""

import asyncio
import json

from aiohttp import web

from tests.support.server import answer, prompt_of

CONTEXT = 256


class Dialect:
    """A word is a token. `slots` is how many requests it takes at once."""

    finish_reason = "stop"

    def __init__(self, slots=None):
        self.slots, self.busy, self.refused = slots, 0, 0

    async def __call__(self, body, tries):
        if self.slots is not None and self.busy >= self.slots:
            self.refused += 1
            return self.error(*self.overloaded())
        tokens = len(str(prompt_of(body)).split())
        if tokens > CONTEXT:
            return self.error(*self.too_long(tokens))
        if body.get("temperature", 0) < 0 or not isinstance(body.get("max_tokens") or 0, int):
            return self.error(*self.bad_parameter())
        self.busy += 1
        await asyncio.sleep(0.001)
        self.busy -= 1
        words = f"re: {prompt_of(body)}".split()
        kept = words[: body.get("max_tokens")]
        reply = answer(body, " ".join(kept), self.finish_reason if kept == words else "length")
        return reply | {"usage": {"prompt_tokens": tokens, "completion_tokens": len(kept)}}

    def error(self, status, body):
        return web.json_response(body, status=status)


class Tgi(Dialect):
    finish_reason = "eos_token"

    def overloaded(self):
        return 429, {"error": "Model is overloaded", "error_type": "overloaded"}

    def too_long(self, tokens):
        return self._invalid(
            f"`inputs` tokens + `max_new_tokens` must be <= {CONTEXT}. "
            f"Given: {tokens} `inputs` tokens and 4 `max_new_tokens`"
        )

    def bad_parameter(self):
        return self._invalid("`temperature` must be strictly positive")

    def _invalid(self, why):
        return 422, {"error": f"Input validation error: {why}", "error_type": "validation"}


class TgiOnNeuron(Tgi):
    def overloaded(self):
        why = "Cannot prefill 1 new request(s) with only 0 empty slots."
        return 424, {
            "error": f"Request failed during generation: {why}",
            "error_type": "generation",
        }


class SageMaker(TgiOnNeuron):
    """InvokeEndpoint, in front of that container."""

    def error(self, status, body):
        return aws_error(
            424,
            "ModelError",
            f"Received client error ({status}) from primary",
            OriginalStatusCode=status,
            OriginalMessage=json.dumps(body),
        )


class TensorRt(Dialect):
    """It queues, so it is never overloaded."""

    def too_long(self, tokens):
        return self.refusal(
            f"The sum of prompt length ({tokens}) and query length (0) "
            f"should not exceed max_num_tokens ({CONTEXT})"
        )

    def bad_parameter(self):
        return self.refusal("require temperature >= 0")

    def refusal(self, why):
        return 400, {"object": "error", "message": why, "type": "BadRequestError", "code": 400}


class RayServe(Dialect):
    def overloaded(self):
        return 503, {"detail": "Request dropped due to backpressure (max_queued_requests=4)."}

    def too_long(self, tokens):
        return self._refusal(
            f"This model's maximum context length is {CONTEXT} tokens. "
            f"However, your request has {tokens} input tokens."
        )

    def bad_parameter(self):
        return self._refusal("temperature must be non-negative")

    def _refusal(self, why):
        return 400, {"error": {"message": why, "type": "BadRequestError", "code": 400}}


def aws_error(status, code, message, **fields):
    body = {"Message": message} | fields
    return web.json_response(body, status=status, headers={"x-amzn-ErrorType": code})


def engine_for(dialect, server, monkeypatch):
    """Makes `server` speak the dialect, and gives the job's `engine` section for it."""
    server.script = dialect
    if not isinstance(dialect, SageMaker):
        return {"type": "openai", "base_url": server.url}
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.removesuffix("/v1"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
    return {"type": "sagemaker", "endpoint_name": "llama", "region": "us-east-1"}
