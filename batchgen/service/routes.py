"""Defines the HTTP routes."""

import bisect
import itertools
import logging
import time
from collections.abc import Callable, Iterable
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
from batchgen.service.bodies import NewBatch, NewFile, read_body, with_nested_expiry
from batchgen.service.documents import Batch, File, Refusal, new_id
from batchgen.service.keys import Keys
from batchgen.service.metrics import Metrics
from batchgen.service.models import Models
from batchgen.service.result_lines import error_body
from batchgen.service.results import lines_so_far
from batchgen.service.store import Store
from batchgen.sources.streams import BLOCK_BYTES
from batchgen.storage.base import in_parallel
from batchgen.storage.files import open_file

WINDOW_S = 24 * 3600
_MAX_BODY_BYTES = 1 << 20
_MAX_FETCHES_AT_ONCE = 256
_DOWNLOAD_HEADERS = {
    "Content-Type": "application/octet-stream",
    "X-Content-Type-Options": "nosniff",
}

log = logging.getLogger(__name__)


async def _team_of(request: Request) -> str:
    keys: Keys = request.app.state.keys
    authorization = request.headers.get("authorization", "")
    if keys.is_admin(authorization):
        message = "The admin key is only for GET /metrics. Send a team's key."
        raise Refusal(403, message, code="insufficient_permissions")
    team = keys.team_of(authorization)
    if team is None:
        raise Refusal(401, "Send a valid key as: Authorization: Bearer KEY", code="invalid_api_key")
    return team


Team = Annotated[str, Depends(_team_of)]


def build_app(keys: Keys, models: Models, store: Store, batch_driver: BatchDriver) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.keys = keys
    started_at = int(time.time())
    metrics = Metrics(keys.teams, models, store, batch_driver)
    for kind in (Refusal, HTTPException, RequestValidationError, BatchgenError, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    _add_file_routes(app, store)
    _add_batch_routes(app, store, batch_driver)

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def list_models(_: Team) -> Any:
        data = [
            {"id": name, "object": "model", "created": started_at, "owned_by": "batchgen"}
            for name in models.by_name
        ]
        return {"object": "list", "data": data}

    @app.get("/metrics")
    async def get_metrics(request: Request) -> Response:
        if keys.is_admin(request.headers.get("authorization", "")):
            text = metrics.of_service()
        else:
            text = metrics.of_team(await _team_of(request))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app


def _add_file_routes(app: FastAPI, store: Store) -> None:
    def batch_writing(team: str, file_id: str) -> Batch | None:
        """Returns the batch whose output file or error file this is, if it has not ended."""
        for batch in list(store.open.values()):
            if batch.team == team and file_id in batch.result_ids and not batch.has_ended:
                return batch
        return None

    def require_file(team: str, id_: str) -> File:
        if file := store.file(team, id_):
            return file
        raise Refusal(404, "There is no such file.", "id")

    @app.post("/v1/files")
    async def create_file(request: Request, team: Team) -> Any:
        content_type = request.headers.get("content-type", "")
        length = int(request.headers.get("content-length") or 0)
        with store.scratch_file() as path:
            with path.open("wb") as content:
                upload = await uploads.receive(
                    content_type, length, request.stream(), content, store.reserve
                )
            body = read_body(NewFile, with_nested_expiry(upload.fields))
            if upload.filename is None:
                raise Refusal(400, "`file` is missing.", "file")
            now = int(time.time())
            file = File(
                id=new_id("file-"),
                bytes=upload.size,
                created_at=now,
                filename=upload.filename,
                purpose=body.purpose,
                expires_at=now + body.expires_after.seconds if body.expires_after else None,
            )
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
        def fetch(id_: str) -> JsonObject | None:
            file = store.file(team, id_)
            if file and (purpose is None or file.purpose == purpose):
                return file.as_json()
            return None

        ids = _ids_after(store.files.ids(team), after, newest_first=order == "desc")
        return _page(ids, fetch, limit)

    @app.get("/v1/files/{id_}")
    def get_file(id_: str, team: Team) -> Any:
        if batch := batch_writing(team, id_):
            unfinished = File(
                id=id_,
                bytes=0,
                created_at=batch.created_at,
                filename=f"{batch.id}.jsonl",
                purpose="batch_output",
            )
            return unfinished.as_json()
        return require_file(team, id_).as_json()

    @app.get("/v1/files/{id_}/content")
    def get_content(id_: str, team: Team) -> Response:
        if batch := batch_writing(team, id_):
            _, error_file_id = batch.result_ids
            lines = lines_so_far(store, batch, errors=id_ == error_file_id)
            return StreamingResponse(lines, headers=_DOWNLOAD_HEADERS)
        size = require_file(team, id_).bytes
        content = open_file(store.storage, store.content_url(id_), size, BLOCK_BYTES)
        blocks = iter(lambda: content.read(BLOCK_BYTES), b"")
        return StreamingResponse(blocks, headers=_DOWNLOAD_HEADERS | {"Content-Length": str(size)})

    @app.delete("/v1/files/{id_}")
    def delete_file(id_: str, team: Team) -> Any:
        if batch_writing(team, id_):
            raise Refusal(409, "The file's batch has not ended. Cancel it first.", "id")
        store.delete_file(team, require_file(team, id_))
        return {"id": id_, "object": "file", "deleted": True}


def _add_batch_routes(app: FastAPI, store: Store, batch_driver: BatchDriver) -> None:
    def shown(batch: Batch) -> JsonObject:
        return batch.as_json(batch_driver.waiting_for(batch))

    def response_with(batch: Batch | None) -> JSONResponse:
        if batch is None:
            raise Refusal(404, "There is no such batch.", "id")
        return JSONResponse(shown(batch))

    def create(team: str, body: NewBatch, idempotency_key: str | None) -> Batch:
        with store.lock:
            id_ = new_id("batch_")
            now = int(time.time())
            if idempotency_key:
                parameters = msgspec.json.encode(body.model_dump(), order="sorted")
                id_ = store.id_for(team, idempotency_key, parameters, id_)
                if earlier := store.batch(team, id_):
                    return earlier
            file = store.file(team, body.input_file_id)
            output_expiry = body.output_expires_after
            batch = Batch(
                id=id_,
                team=team,
                endpoint=body.endpoint,
                input_file_id=body.input_file_id,
                created_at=now,
                expires_at=now + WINDOW_S,
                input_bytes=file.bytes if file else None,
                metadata=body.metadata,
                output_lasts_s=output_expiry.seconds if output_expiry else None,
            )
            store.save(batch)
        batch_driver.changed.set()
        return batch

    @app.post("/v1/batches")
    async def create_batch(request: Request, team: Team) -> Response:
        body = read_body(NewBatch, await _json_of(request))
        idempotency_key = request.headers.get("idempotency-key") or body.idempotency_key
        return response_with(await run_in_threadpool(create, team, body, idempotency_key))

    @app.get("/v1/batches")
    def list_batches(
        team: Team, after: str | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 20
    ) -> Any:
        def fetch(id_: str) -> JsonObject | None:
            batch = store.batch(team, id_)
            return shown(batch) if batch else None

        ids = _ids_after(store.batch_ids(team), after, newest_first=True)
        return _page(ids, fetch, limit)

    @app.get("/v1/batches/{id_}")
    def get_batch(id_: str, team: Team) -> Response:
        return response_with(store.batch(team, id_))

    @app.post("/v1/batches/{id_}/cancel")
    def cancel_batch(id_: str, team: Team) -> Response:
        return response_with(batch_driver.cancel(team, id_))


async def _json_of(request: Request) -> Any:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise Refusal(413, f"The body is over {_MAX_BODY_BYTES >> 20} MiB.")
    try:
        return jsontext.parse(body.decode())
    except ValueError:
        raise Refusal(400, "The body is not JSON.") from None


def _ids_after(ids: list[str], after: str | None, *, newest_first: bool) -> Iterable[str]:
    """`ids` are oldest first. `after` is the last id of the page before, and may be gone by now."""
    if newest_first:
        end = bisect.bisect_left(ids, after) if after else len(ids)
        return reversed(ids[:end])
    start = bisect.bisect_right(ids, after) if after else 0
    return ids[start:]


def _page(ids: Iterable[str], fetch: Callable[[str], JsonObject | None], limit: int) -> Response:
    """Lists the first `limit` documents. An id for which `fetch` returns None is left out."""
    wanted = limit + 1  # one more, to learn whether there is another page
    remaining = iter(ids)
    documents: list[JsonObject] = []
    while len(documents) < wanted:
        next_ids = list(itertools.islice(remaining, min(wanted, _MAX_FETCHES_AT_ONCE)))
        if not next_ids:
            break
        documents += [document for document in in_parallel(fetch, next_ids) if document]
    data = documents[:limit]
    page = {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(documents) > limit,
    }
    return JSONResponse(page)


async def _error_response(_: Request, error: Exception) -> Response:
    refusal = _as_refusal(error)
    body = error_body(refusal.status, str(refusal), refusal.param, refusal.code)
    # OpenAI's clients would try a 409 again.
    headers = {"x-should-retry": "false"} if refusal.status == 409 else {}
    return JSONResponse(body, refusal.status, headers)


def _as_refusal(error: Exception) -> Refusal:
    """The details of the service's own troubles go to its log, and not to the client."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        param = str(first["loc"][-1])
        return Refusal(400, f"{param}: {first['msg']}.", param)
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, f"{error.detail}.")
    if isinstance(error, ClientDisconnect):
        return Refusal(400, "The request was cut off.")
    log.warning("A request failed. %s", error)
    if isinstance(error, NoSpaceError):
        return Refusal(507, "The service's disk is too full. Delete files, and try again.")
    return Refusal(503, "The service's storage is not answering. Try again later.")
