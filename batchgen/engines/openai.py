"""Any server that speaks the OpenAI API: one that runs already, or one for each replica."""

import os
from urllib.parse import urlsplit

import aiohttp

from batchgen import jsontext
from batchgen.engines.base import DEFAULT_REQUEST_TIMEOUT_S, Engine, TryAgain
from batchgen.engines.replies import read_reply
from batchgen.engines.server import Server
from batchgen.errors import UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.records import ENDPOINTS, ErrorCode, Request
from batchgen.spec.job import EngineSpec


def api_key(spec: EngineSpec) -> str | None:
    if spec.api_key_env and not os.environ.get(spec.api_key_env, "").strip():
        raise UsageError("The variable that engine.api_key_env names is not set. Export it.")
    return os.environ[spec.api_key_env].strip() if spec.api_key_env else None


class OpenAIEngine(Engine):
    _session: aiohttp.ClientSession | None = None
    _server: Server | None = None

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
        self._urls = {k: base._replace(path=root + path).geturl() for k, path in ENDPOINTS.items()}

    async def send(self, request: Request) -> JsonObject:
        assert self._session
        url, data = self._urls[request.kind], jsontext.encode(request.body)
        try:
            async with self._session.post(url, data=data, allow_redirects=False) as reply:
                return read_reply(
                    reply.status, await reply.read(), reply.headers.get("Retry-After")
                )
        except aiohttp.ClientError as error:
            if self._server:
                await self._server.check_alive()
            raise TryAgain(f"No whole reply from {url}: {describe(error)}") from None
        except TimeoutError:
            message = f"No reply in {self._timeout_s:g} s (engine.request_timeout_s)."
            raise TryAgain(message, code=ErrorCode.TIMEOUT) from None

    async def stop(self) -> None:
        if self._session:
            await self._session.close()
        if self._server:
            await self._server.stop()
