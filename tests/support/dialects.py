"""Scripts that make the test server behave as other servers do.

Ray Serve LLM and llama.cpp answer as they do in `tests/real`. The others follow their manuals.
"""

import asyncio
import json
import re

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
        if refusal := self.refusal_of(body):
            return self.error(*refusal)
        self.busy += 1
        await asyncio.sleep(0.001)
        self.busy -= 1
        words = self.text_for(body).split()
        kept = words[: body.get("max_tokens")]
        reply = answer(body, " ".join(kept), self.finish_reason if kept == words else "length")
        return reply | {"usage": {"prompt_tokens": tokens, "completion_tokens": len(kept)}}

    def refusal_of(self, body):
        if body.get("temperature", 0) < 0 or not isinstance(body.get("max_tokens") or 0, int):
            return self.bad_parameter()
        return None

    def text_for(self, body):
        return f"re: {prompt_of(body)}"

    def add_routes(self, server):
        pass

    def error(self, status, body):
        if isinstance(body, str):
            return web.Response(text=body, status=status)
        return web.json_response(body, status=status)


def pick(labels, body):
    """The model's choice: the label that the prompt names, or else the first."""
    return next((label for label in labels if label in str(prompt_of(body))), labels[0])


def schema_in(body):
    return body.get("response_format", {}).get("json_schema", {}).get("schema")


def value_for(schema, body):
    if "enum" in schema:
        return pick(schema["enum"], body)
    return {name: value_for(inner, body) for name, inner in schema["properties"].items()}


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
    """Ray 2.61's, over vLLM 0.32."""

    def __init__(self, slots=None, models=("m", "llama-70b")):
        super().__init__(slots)
        self.models = models

    def overloaded(self):
        queue = "num_queued_requests=4, max_queued_requests=4"
        return 503, f"Request dropped due to backpressure ({queue})."

    def too_long(self, tokens):
        return self._refusal(
            f"This model's maximum context length is {CONTEXT} tokens. However, your prompt "
            f"contains at least {CONTEXT + 1} input tokens, which exceeds this limit even without "
            "any output tokens. Please reduce the length of the input prompt."
        )

    def bad_parameter(self):
        return self._refusal("temperature must be non-negative, got -1.0.")

    def unknown_model(self, name):
        why = f'Got request for model "{name}". Could not find base model with ID "{name}".'
        return 404, {"detail": why}

    def refusal_of(self, body):
        if body["model"] not in self.models:
            return self.unknown_model(body["model"])
        return super().refusal_of(body)

    def text_for(self, body):
        if labels := body.get("structured_outputs", {}).get("choice"):
            return pick(labels, body)
        if schema := schema_in(body):
            return json.dumps(value_for(schema, body))
        return super().text_for(body)

    def add_routes(self, server):
        cards = [{"id": name, "owned_by": "organization-owner"} for name in self.models]
        server.models = lambda: web.json_response({"data": cards})
        server.routes["/tokenize"] = lambda body: self.error(*self._tokenize(body))

    def _tokenize(self, body):
        if body["model"] not in self.models:
            return self.unknown_model(body["model"])
        if "prompt" in body:
            return self._refusal("This model does not support the 'tokenization' task.")
        why = "Invalid request format: Field required at ('body', 'prompt')"
        return 400, {"error": {"message": why, "type": "missing", "code": "invalid_parameter"}}

    def _refusal(self, why):
        error = {"message": why, "type": "OpenAIHTTPException", "param": None, "code": 400}
        return 400, {"error": error}


class LlamaCpp(Dialect):
    """Build 9222. It queues, takes any model's name or temperature, and ignores unknown fields."""

    def too_long(self, tokens):
        why = (
            f"request ({tokens} tokens) exceeds the available context size ({CONTEXT} tokens), "
            "try increasing it"
        )
        return 400, {"error": {"code": 400, "message": why, "type": "exceed_context_size_error"}}

    def refusal_of(self, body):
        return None

    def text_for(self, body):
        if grammar := body.get("grammar"):
            literals = re.findall(r'"(?:[^"\\]|\\.)*"', grammar)
            return pick([json.loads(literal) for literal in literals], body)
        # Its completions ignore `response_format`.
        if "messages" in body and (schema := schema_in(body)):
            return json.dumps(value_for(schema, body))
        return super().text_for(body)

    def add_routes(self, server):
        cards = [{"id": "model.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": CONTEXT}}]
        server.models = lambda: web.json_response({"data": cards})
        server.routes["/tokenize"] = self._tokenize

    def _tokenize(self, body):
        """It reads only `content`."""
        words = body.get("content", "").split()
        return web.json_response({"tokens": list(range(len(words)))})


def aws_error(status, code, message, **fields):
    body = {"Message": message} | fields
    return web.json_response(body, status=status, headers={"x-amzn-ErrorType": code})


def engine_for(dialect, server, monkeypatch):
    """Makes `server` speak the dialect, and gives the job's `engine` section for it."""
    server.script = dialect
    dialect.add_routes(server)
    if not isinstance(dialect, SageMaker):
        return {"type": "openai", "base_url": server.url}
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.removesuffix("/v1"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
    return {"type": "sagemaker", "endpoint_name": "llama", "region": "us-east-1"}
