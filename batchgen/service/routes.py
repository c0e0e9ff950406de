"""Defines the HTTP routes."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from batchgen import jsontext
from batchgen.errors import BatchgenError, NoSpaceError
from batchgen.jsontext import JsonObject
from batchgen.service import uploads
from batchgen.service.batch_driver import BatchDriver
from batchgen.service.bodies import NewBatch, NewFile, nested, read_body
from batchgen.service.document_store import following
from batchgen.service.documents import Batch, File, Refusal, new_id
from batchgen.service.keys import Keys
from batchgen.service.models import Models
from batchgen.service.result_lines import error_body
from batchgen.service.results import lines_so_far
from batchgen.service.store import Store
from batchgen.sources.streams import BLOCK_BYTES
from batchgen.storage.base import in_parallel
from batchgen.storage.files import open_file

WINDOW_S = 24 * 3600
_MAX_BODY_BYTES = 1 << 20
_AS_DATA = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}

log = logging.getLogger(__name__)


async def _team_of(request: Request) -> str:
    team: str | None = request.app.state.keys.team_of(request.headers.get("authorization", ""))
    if team is None:
        raise Refusal(
            401, "Send a valid key as: Authorization: Bearer KEY", None, "invalid_api_key"
        )
    return team


Team = Annotated[str, Depends(_team_of)]


def build_app(keys: Keys, models: Models, store: Store, batch_driver: BatchDriver) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.keys, started = keys, int(time.time())
    for kind in (Refusal, HTTPException, RequestValidationError, BatchgenError, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    _add_file_routes(app, store)
    _add_batch_routes(app, store, batch_driver)

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def list_models(_: Team) -> Any:
        same = {"object": "model", "created": started, "owned_by": "batchgen"}
        return {"object": "list", "data": [{"id": name} | same for name in models.by_name]}

    @app.get("/metrics")
    async def metrics(team: Team) -> Response:
        text = batch_driver.metrics[team].text(list(store.open.values()))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app


def _add_file_routes(app: FastAPI, store: Store) -> None:
    def growing(team: str, id_: str) -> Batch | None:
        """Returns the running batch whose answers so far have this id."""
        batches = (one for one in list(store.open.values()) if one.team == team)
        return next((b for b in batches if id_ in b.result_ids and not b.has_ended), None)

    def stored(team: str, id_: str) -> File:
        if file := store.file(team, id_):
            return file
        raise Refusal(404, "There is no such file.", "id")

    @app.post("/v1/files")
    async def create_file(request: Request, team: Team) -> Any:
        kind, length = (request.headers.get(f"content-{n}", "") for n in ("type", "length"))
        with store.scratch_file() as path:
            with path.open("wb") as written:
                upload = await uploads.receive(
                    kind, int(length or 0), request.stream(), written, store.reserve
                )
            asked, now = read_body(NewFile, nested(upload.fields)), int(time.time())
            if upload.filename is None:
                raise Refusal(400, "`file` is missing.", "file")
            expiry = now + asked.expires_after.seconds if asked.expires_after else None
            file = File(new_id("file-"), upload.size, now, upload.filename, asked.purpose, expiry)
            await run_in_threadpool(store.add_file, team, file, path)
        return file.as_json()

    @app.get("/v1/files")
    def list_files(
        team: Team,
        purpose: str | None = None,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        order: Literal["asc", "desc"] = "desc",
    ) -> Any:
        def fetch(id_: str) -> File | None:
            return (
                file
                if (file := store.file(team, id_)) and purpose in (None, file.purpose)
                else None
            )

        return _page(
            following(store.files.ids(team), after, newest_first=order == "desc"), fetch, limit
        )

    @app.get("/v1/files/{id_}")
    def get_file(id_: str, team: Team) -> Any:
        if batch := growing(team, id_):
            return File(id_, 0, batch.created_at, f"{batch.id}.jsonl", "batch_output").as_json()
        return stored(team, id_).as_json()

    @app.get("/v1/files/{id_}/content")
    def get_content(id_: str, team: Team) -> Response:
        if batch := growing(team, id_):
            lines = lines_so_far(store, batch, errors=id_ == batch.result_ids[1])
            return StreamingResponse(lines, headers=_AS_DATA)
        size = stored(team, id_).bytes
        content = open_file(store.storage, store.content_url(id_), size, BLOCK_BYTES)
        blocks = iter(lambda: content.read(BLOCK_BYTES), b"")
        return StreamingResponse(blocks, headers=_AS_DATA | {"Content-Length": str(size)})

    @app.delete("/v1/files/{id_}")
    def delete_file(id_: str, team: Team) -> Any:
        if growing(team, id_):
            raise Refusal(409, "The file's batch has not ended. Cancel it first.", "id")
        store.delete_file(team, stored(team, id_))
        return {"id": id_, "object": "file", "deleted": True}


def _add_batch_routes(app: FastAPI, store: Store, batch_driver: BatchDriver) -> None:
    def shown(batch: Batch | None) -> JSONResponse:
        if batch is None:
            raise Refusal(404, "There is no such batch.", "id")
        return JSONResponse(batch.as_json())

    def create(team: str, asked: NewBatch, key: str | None) -> Batch:
        with store.lock:
            id_, now = new_id("batch_"), int(time.time())
            if key:
                parameters = msgspec.json.encode(asked.model_dump(), order="sorted")
                if earlier := store.batch(team, id_ := store.id_for(team, key, parameters, id_)):
                    return earlier
            file = store.file(team, asked.input_file_id)
            given = asked.endpoint, asked.input_file_id, now, now + WINDOW_S
            lasts_s = asked.output_expires_after.seconds if asked.output_expires_after else None
            size = file.bytes if file else None
            store.save(batch := Batch(id_, team, *given, size, asked.metadata, lasts_s))
        batch_driver.changed.set()
        return batch

    @app.post("/v1/batches")
    async def create_batch(request: Request, team: Team) -> Response:
        asked = read_body(NewBatch, await _json_of(request))
        key = request.headers.get("idempotency-key") or asked.idempotency_key
        return shown(await run_in_threadpool(create, team, asked, key))

    @app.get("/v1/batches")
    def list_batches(
        team: Team, after: str | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 20
    ) -> Any:
        ids = following(store.batch_ids(team), after, newest_first=True)
        return _page(ids, lambda id_: store.batch(team, id_), limit)

    @app.get("/v1/batches/{id_}")
    def get_batch(id_: str, team: Team) -> Response:
        return shown(store.batch(team, id_))

    @app.post("/v1/batches/{id_}/cancel")
    def cancel_batch(id_: str, team: Team) -> Response:
        return shown(batch_driver.cancel(team, id_))


async def _json_of(request: Request) -> Any:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_BODY_BYTES:
            raise Refusal(413, f"The body is over {_MAX_BODY_BYTES >> 20} MiB.")
    try:
        return jsontext.parse(body.decode())
    except ValueError:
        raise Refusal(400, "The body is not JSON.") from None


def _page(ids: Iterable[str], fetch: Callable[[str], File | Batch | None], limit: int) -> Response:
    def fetched(rest: Iterator[str]) -> Iterator[File | Batch]:
        while some := list(itertools.islice(rest, min(limit + 1, 256))):
            yield from filter(None, in_parallel(fetch, some))

    found = list(itertools.islice(fetched(iter(ids)), limit + 1))
    data = [one.as_json() for one in found[:limit]]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
    page: JsonObject = {"object": "list", "data": data, "first_id": None, "last_id": None}
    return JSONResponse(page | ends | {"has_more": len(found) > limit})


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = Refusal(400, f"{first['loc'][-1]}: {first['msg']}.", str(first["loc"][-1]))
    elif isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}.")
    elif isinstance(error, ClientDisconnect):
        error = Refusal(400, "The request was cut off.")
    elif not isinstance(error, Refusal):
        log.warning("A request failed. %s", error)
        if isinstance(error, NoSpaceError):
            error = Refusal(507, "The service's disk is too full. Delete files, and try again.")
        else:
            error = Refusal(503, "The service's storage is not answering. Try again later.")
    body = error_body(error.status, str(error), error.param, error.code)
    # OpenAI's clients would try a 409 again.
    headers = {"x-should-retry": "false"} if error.status == 409 else {}
    return JSONResponse(body, error.status, headers)
