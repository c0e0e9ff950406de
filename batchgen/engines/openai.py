"""Talks to any OpenAI-compatible server: one that runs already, or one for each replica."""

import os
from urllib.parse import urlsplit

import aiohttp

from batchgen import jsontext
from batchgen.engines.base import DEFAULT_REQUEST_TIMEOUT_S, Engine, TryAgain
from batchgen.engines.replies import read_reply
from batchgen.engines.server import Server
from batchgen.errors import UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, Request
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import EngineSpec


def api_key(spec: EngineSpec) -> str | None:
    """The error leaves the name out: a key such as `hf_abc`, typed in its place, looks like one."""
    if spec.api_key_env and not os.environ.get(spec.api_key_env, "").strip():
        raise UsageError("The variable that engine.api_key_env names is not set. Export it.")
    return os.environ[spec.api_key_env].strip() if spec.api_key_env else None


class OpenAIEngine(Engine):
    _session: aiohttp.ClientSession | None = None
    _server: Server | None = None
    _can_count: bool | None = None  # whether it is vLLM's server, once we have asked

    async def start(self) -> None:
        spec = self.config.engine
        self._timeout_s = spec.request_timeout_s or DEFAULT_REQUEST_TIMEOUT_S
        headers = {"Content-Type": "application/json"}
        if key := api_key(spec):
            headers["Authorization"] = f"Bearer {key}"
        self._session = aiohttp.ClientSession(
            headers=headers,
            # Below uvicorn's 5 s, so that no request meets a connection as it is being closed.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s, sock_connect=15),
        )
        if spec.command:
            self._server = Server(spec.command)
            await self._server.wait_until_ready(self._session, spec.start_timeout_s)
        base = urlsplit(self._server.url if self._server else spec.base_url or "")
        root = base.path.rstrip("/") or "/v1"
        self._urls = {
            name: base._replace(path=root + kind.endpoint).geturl() for name, kind in KINDS.items()
        }
        self._models_url = base._replace(path=f"{root}/models").geturl()
        self._tokenize_url = base._replace(path=root.removesuffix("/v1") + "/tokenize").geturl()

    async def send(self, request: Request) -> JsonObject:
        assert self._session
        url, body = self._urls[request.kind], request.body
        try:
            if request.kind == "completion" and body.get("max_tokens") is None:
                body = body | {"max_tokens": await self._room_after_prompt(body)}
            data = jsontext.encode(body)
            async with self._session.post(url, data=data, allow_redirects=False) as reply:
                return read_reply(
                    reply.status, await reply.read(), reply.headers.get("Retry-After")
                )
        except aiohttp.ClientError as error:
            if self._server:
                await self._server.check_alive()
            raise TryAgain(
                f"No whole reply from {url.partition('?')[0]}: {describe(error)}"
            ) from None
        except TimeoutError:
            message = f"No reply in {self._timeout_s:g} s (engine.request_timeout_s)."
            raise TryAgain(message, code=ErrorCode.TIMEOUT) from None

    async def stop(self) -> None:
        if self._session:
            await self._session.close()
        if self._server:
            await self._server.stop()

    async def _room_after_prompt(self, body: JsonObject) -> int | None:
        """vLLM's server reads a null max_tokens as 16, and refuses one that does not fit."""
        assert self._session
        if self._can_count is None:
            async with self._session.get(self._models_url, allow_redirects=False) as reply:
                self._can_count = reply.status == 200 and b'"max_model_len"' in await reply.read()
        if not self._can_count:
            return None
        prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
        if isinstance(prompts[0], int):
            prompts = [prompts]
        rooms = []
        for prompt in prompts:
            is_text = isinstance(prompt, str)  # else it is tokens already
            asked = {"model": body["model"], "prompt": prompt if is_text else ""}
            async with self._session.post(
                self._tokenize_url, data=jsontext.encode(asked), allow_redirects=False
            ) as reply:
                if reply.status in (404, 405):  # a gateway that passes only /v1
                    return None
                counted = read_reply(reply.status, await reply.read())
            rooms.append(counted["max_model_len"] - (counted["count"] if is_text else len(prompt)))
        return max(1, int(min(rooms)))
