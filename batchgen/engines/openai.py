"""Talks to any OpenAI-compatible server: one that runs already, or one for each replica."""

import asyncio
import io
import mimetypes
import os
import random
import re
import shutil
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import SplitResult, unquote, unquote_plus, urlsplit

import aiohttp

from batchgen import jsontext, secrets
from batchgen.engines import models, vllm_command
from batchgen.engines.base import DEFAULT_REQUEST_TIMEOUT_S, Engine, TryAgain
from batchgen.engines.constraint_support import ConstraintSupport
from batchgen.engines.logprobs import ServedLogprobs, needs_logprobs
from batchgen.engines.replies import read_reply
from batchgen.engines.room import RoomCheck
from batchgen.engines.server import Server
from batchgen.errors import BatchgenError, UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.proxies import proxy_for
from batchgen.records import ErrorCode, Request
from batchgen.requests.generation import Generation
from batchgen.requests.kinds import KINDS
from batchgen.requests.transcription import recording_in
from batchgen.spec.job import EngineSpec, Job

_LISTING_TIMEOUT_S = 5
_CONNECT_TIMEOUT_S = 15
# This is below uvicorn's 5 s, so that no request meets a connection as it is being closed.
_KEEPALIVE_S = 3
_REQUEST_SEED_BITS = 62  # vLLM takes 63, and adds each choice's index to the seed
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]+")


def check_settings(spec: EngineSpec) -> None:
    _secret_headers(spec)  # raises if a variable is not set
    if spec.command and not shutil.which(spec.command[0]):
        raise UsageError(f"engine.command starts {spec.command[0]}, which cannot be found.")


def _secret_headers(spec: EngineSpec) -> dict[str, str]:
    headers = {
        name: _value_of(variable, f"engine.headers_env.{name}")
        for name, variable in spec.headers_env.items()
    }
    if spec.api_key_env:
        headers["Authorization"] = f"Bearer {_value_of(spec.api_key_env, 'engine.api_key_env')}"
    return headers


def _value_of(variable: str, key: str) -> str:
    """The errors leave the variable's name out, since a user may have put the secret there."""
    value = os.environ.get(variable, "").strip()
    if not value:
        raise UsageError(f"The variable that {key} names is not set. Export it.")
    if not value.isprintable():
        raise UsageError(f"The variable that {key} names holds a line break. Export one line.")
    return value


def _remember_secrets(address: SplitResult) -> None:
    """A key may be anywhere in the query or the login, and a server's error may quote either."""
    pairs = address.query.split("&")
    values = [pair.partition("=")[2] for pair in pairs]
    spellings = []
    for part in (*pairs, *values, address.username, address.password):
        if part:
            spellings += [part, unquote(part), unquote_plus(part)]
    secrets.remember(spellings, secret=True)


def _transcription_form(stored_body: JsonObject, fields: JsonObject) -> aiohttp.FormData:
    media_type, data = recording_in(stored_body)
    # OpenAI tells a recording's format by its file's name.
    extension = mimetypes.guess_extension(media_type) or f".{media_type.rpartition('/')[2]}"
    form = aiohttp.FormData(quote_fields=False)
    form.add_field("file", io.BytesIO(data), filename=f"audio{extension}")
    for name, value in fields.items():
        if isinstance(value, list):
            for item in value:
                form.add_field(f"{name}[]", jsontext.as_text(item))
        else:
            form.add_field(name, jsontext.as_text(value))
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
    _request_seeds: random.Random | None = None  # for a server that was given no seed

    async def start(self) -> None:
        spec = self.config.engine
        self._timeout_s = spec.request_timeout_s or DEFAULT_REQUEST_TIMEOUT_S
        # They go with each request: aiohttp would show a session's own headers to a proxy.
        self._headers = {"Content-Type": "application/json"} | _secret_headers(spec)
        self._session = aiohttp.ClientSession(
            proxy=proxy_for(spec.base_url) if spec.base_url else None,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s, sock_connect=_CONNECT_TIMEOUT_S),
        )
        base_url = spec.base_url or ""
        if command := spec.command:
            if vllm_command.starts_vllm(command):
                command = vllm_command.with_seed(command, self.config.seed)
            self._server = Server(command)
            await self._server.wait_until_ready(self._session, self._headers, spec.start_timeout_s)
            base_url = self._server.url
        address = urlsplit(base_url)
        _remember_secrets(address)
        self._set_urls(address)
        self._logprobs = ServedLogprobs(partial(self._post, self._tokenize_url), self.send)
        self._constraints = ConstraintSupport(self._send_as_is)
        self._room = RoomCheck(self._request, self._models_url, self._tokenize_url)
        self._labels = await asyncio.to_thread(_labels_of, self.config.job)
        if await self._is_vllm_behind_script():
            # Such a server starts from the same seed each time, so the requests must bring seeds.
            self._request_seeds = random.Random(self.config.seed)

    async def send(self, request: Request) -> JsonObject:
        return await self._constraints.send(request)

    async def _send_as_is(self, request: Request) -> JsonObject:
        url = self._urls[request.kind]
        body = KINDS[request.kind].as_sent(request.body)
        try:
            if needs_logprobs(request):
                return await self._logprobs.answer(request)
            body = self._seeded(request.kind, body)
            body = await self._room.fitted(request, body)
            form = None
            if request.kind == "transcription":
                form = _transcription_form(request.body, body)
            response = await self._post(url, body, form)
            if request.kind == "classify":
                return response | self._labels
            return response
        except aiohttp.ClientError as error:
            if self._server:
                await self._server.check_alive()
            message = f"No whole reply from {url.partition('?')[0]}: {describe(error)}"
            raise TryAgain(_LOGIN_OR_QUERY.sub("", message)) from None
        except TimeoutError:
            message = f"No reply in {self._timeout_s:g} s (engine.request_timeout_s)."
            raise TryAgain(message, code=ErrorCode.TIMEOUT) from None

    def summary_warnings(self, job: Job) -> list[str]:
        return self._constraints.warnings_for(job)

    async def list_models(self) -> Any:
        async with self._request("GET", self._models_url) as reply:
            return jsontext.parse(await reply.text())["data"]

    async def stop(self) -> None:
        if self._session:
            await self._session.close()
        if self._server:
            await self._server.stop()

    def _set_urls(self, address: SplitResult) -> None:
        def url_of(path: str) -> str:
            return address._replace(path=path).geturl()

        api_path = address.path.rstrip("/") or "/v1"
        self._urls = {name: url_of(api_path + kind.endpoint) for name, kind in KINDS.items()}
        self._models_url = url_of(f"{api_path}/models")
        # vLLM has these two beside /v1, and not under it.
        root_path = api_path.removesuffix("/v1")
        self._tokenize_url = url_of(f"{root_path}/tokenize")
        self._urls["classify"] = url_of(f"{root_path}/classify")

    async def _is_vllm_behind_script(self) -> bool:
        """Tells whether `engine.command` started vLLM through a script, and so with no seed."""
        command = self.config.engine.command
        if not command or vllm_command.starts_vllm(command):
            return False
        with suppress(aiohttp.ClientError, TimeoutError):
            return await asyncio.wait_for(self._room.is_vllm(must_know=False), _LISTING_TIMEOUT_S)
        return False

    def _seeded(self, kind_name: str, body: JsonObject) -> JsonObject:
        if self._request_seeds is None or body.get("seed") is not None:
            return body
        kind = KINDS[kind_name]
        if not isinstance(kind, Generation) or kind.is_deterministic(body):
            return body
        return body | {"seed": self._request_seeds.getrandbits(_REQUEST_SEED_BITS)}

    async def _post(
        self, url: str, body: JsonObject, form: aiohttp.FormData | None = None
    ) -> JsonObject:
        data = jsontext.encode(body)
        async with self._request("POST", url, form or data) as reply:
            retry_after = reply.headers.get("Retry-After")
            return read_reply(reply.status, await reply.read(), retry_after, sent=data)

    def _request(self, method: str, url: str, data: bytes | aiohttp.FormData | None = None) -> Any:
        assert self._session
        headers = self._headers
        if isinstance(data, aiohttp.FormData):  # it has a content type of its own
            headers = {name: value for name, value in headers.items() if name != "Content-Type"}
        return self._session.request(method, url, headers=headers, data=data, allow_redirects=False)
