"""Talks to any OpenAI-compatible server: one that runs already, or one for each replica."""

import asyncio
import io
import mimetypes
import os
import urllib.request
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from batchgen import jsontext
from batchgen.engines import models
from batchgen.engines.base import DEFAULT_REQUEST_TIMEOUT_S, Engine, TryAgain
from batchgen.engines.logprobs import CHAT_FIELDS, ServedWeigher, needs_logprobs
from batchgen.engines.replies import read_reply
from batchgen.engines.server import Server
from batchgen.errors import BatchgenError, UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, Request, max_tokens
from batchgen.requests.base import require_room
from batchgen.requests.kinds import KINDS
from batchgen.requests.transcription import recording_in
from batchgen.spec.job import EngineSpec, Job


def secret_headers(spec: EngineSpec) -> dict[str, str]:
    headers = {
        name: _value_of(variable, f"engine.headers_env.{name}")
        for name, variable in spec.headers_env.items()
    }
    if spec.api_key_env:
        headers["Authorization"] = f"Bearer {_value_of(spec.api_key_env, 'engine.api_key_env')}"
    return headers


def _value_of(variable: str, key: str) -> str:
    """The error leaves the name out: a key such as `hf_abc`, typed in its place, looks like one."""
    if not (value := os.environ.get(variable, "").strip()):
        raise UsageError(f"The variable that {key} names is not set. Export it.")
    if not value.isprintable():
        raise UsageError(f"The variable that {key} names holds a line break. Export one line.")
    return value


def _proxy_for(url: str) -> str | None:
    """aiohttp can read these variables too, but it does so for each request, on a thread."""
    address = urlsplit(url)
    is_here = address.scheme == "http" and address.hostname in ("localhost", "127.0.0.1", "::1")
    proxy = urllib.request.getproxies().get(address.scheme)
    if not proxy or is_here or urllib.request.proxy_bypass(address.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _form(stored: JsonObject, fields: JsonObject) -> aiohttp.FormData:
    """OpenAI tells a recording's format by its file's name."""
    form, (media_type, data) = aiohttp.FormData(quote_fields=False), recording_in(stored)
    extension = mimetypes.guess_extension(media_type) or f".{media_type.rpartition('/')[2]}"
    form.add_field("file", io.BytesIO(data), filename=f"audio{extension}")
    for name, value in fields.items():
        for item in value if isinstance(value, list) else [value]:
            form.add_field(name + "[]" * isinstance(value, list), jsontext.as_text(item))
    return form


def _labels_of(job: Job) -> JsonObject:
    """A server names only the likeliest label. The others are in the model's configuration."""
    if job.request.task == "classify" and "/" in job.model.name:
        with suppress(BatchgenError):  # the model may be one that only the server knows
            return {"labels": models.labels_in(models.look_up(job).config)}
    return {}


class OpenAIEngine(Engine):
    _session: aiohttp.ClientSession | None = None
    _server: Server | None = None
    _can_count: bool | None = None  # whether it is vLLM's server, once we have asked

    async def start(self) -> None:
        spec = self.config.engine
        self._timeout_s = spec.request_timeout_s or DEFAULT_REQUEST_TIMEOUT_S
        # They go with each request: aiohttp would show a session's own headers to a proxy.
        self._headers = {"Content-Type": "application/json"} | secret_headers(spec)
        self._session = aiohttp.ClientSession(
            proxy=_proxy_for(spec.base_url) if spec.base_url else None,
            # Below uvicorn's 5 s, so that no request meets a connection as it is being closed.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s, sock_connect=15),
        )
        if spec.command:
            self._server = Server(spec.command)
            await self._server.wait_until_ready(self._session, self._headers, spec.start_timeout_s)
        base = urlsplit(self._server.url if self._server else spec.base_url or "")
        root = base.path.rstrip("/") or "/v1"
        self._urls = {
            name: base._replace(path=root + kind.endpoint).geturl() for name, kind in KINDS.items()
        }
        self._models_url = base._replace(path=f"{root}/models").geturl()
        # vLLM has these two beside /v1, and not under it.
        beside = root.removesuffix("/v1")
        self._tokenize_url = base._replace(path=f"{beside}/tokenize").geturl()
        self._urls["classify"] = base._replace(path=f"{beside}/classify").geturl()
        self._weigher = ServedWeigher(partial(self._post, self._tokenize_url), self.send)
        self._labels = await asyncio.to_thread(_labels_of, self.config.job)

    async def send(self, request: Request) -> JsonObject:
        url, body = self._urls[request.kind], KINDS[request.kind].as_sent(request.body)
        try:
            if needs_logprobs(request):
                return await self._weigher.answer(request)
            is_open_ended = request.kind == "completion" and body.get("max_tokens") is None
            if is_open_ended or (request.needs_room and request.kind in ("chat", "completion")):
                body = await self._fitted(request, is_open_ended)
            form = _form(request.body, body) if request.kind == "transcription" else None
            response = await self._post(url, body, form)
            return response | self._labels if request.kind == "classify" else response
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

    async def _post(
        self, url: str, body: JsonObject, form: aiohttp.FormData | None = None
    ) -> JsonObject:
        data = jsontext.encode(body)
        async with self._ask("POST", url, form or data) as reply:
            wait = reply.headers.get("Retry-After")
            return read_reply(reply.status, await reply.read(), wait, data)

    def _ask(self, method: str, url: str, data: bytes | aiohttp.FormData | None = None) -> Any:
        assert self._session
        headers = self._headers
        if isinstance(data, aiohttp.FormData):  # it has a type of its own
            headers = {name: value for name, value in headers.items() if name != "Content-Type"}
        options = {"headers": headers, "data": data, "allow_redirects": False}
        return self._session.request(method, url, **options)  # type: ignore[arg-type]

    async def _fitted(self, request: Request, is_open_ended: bool) -> JsonObject:
        """vLLM's server reads a completion's null max_tokens as 16, and lowers a high one."""
        body, room = request.body, None
        if lengths := await self._count(request):
            prompt, context = lengths
            room = max(1, context - prompt)
            if request.needs_room:
                require_room(prompt, max_tokens(body) or 1, context)
        return body | {"max_tokens": room} if is_open_ended else body

    async def _count(self, request: Request) -> tuple[int, int] | None:
        """Returns the tokens of the longest prompt and of the context, if the server will say."""
        if self._can_count is None:
            async with self._ask("GET", self._models_url) as reply:
                self._can_count = reply.status == 200 and b'"max_model_len"' in await reply.read()
        if not self._can_count:
            return None
        body, longest = request.body, 0
        if request.kind == "chat":
            prompts = [{key: body[key] for key in CHAT_FIELDS if key in body}]
        else:
            given = body["prompt"]
            is_several = isinstance(given, list) and not isinstance(given[0], int)
            each = given if is_several else [given]
            longest = max((len(one) for one in each if isinstance(one, list)), default=0)
            prompts = [{"prompt": one if isinstance(one, str) else ""} for one in each]
        for prompt in prompts:
            data = jsontext.encode({"model": body["model"]} | prompt)
            async with self._ask("POST", self._tokenize_url, data) as reply:
                if reply.status in (404, 405):  # a gateway that passes only /v1
                    return None
                counted = read_reply(reply.status, await reply.read(), sent=data)
            longest = max(longest, counted["count"])
        return longest, counted["max_model_len"]
