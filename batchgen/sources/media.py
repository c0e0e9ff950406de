"""Fetches images and recordings, only from the places that the job allows."""

import asyncio
import base64
import hashlib
import mimetypes
import os
import posixpath
import re
import string
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from batchgen.errors import AccessDeniedError, describe
from batchgen.jsontext import JsonObject
from batchgen.proxies import proxy_for
from batchgen.records import InvalidRecord
from batchgen.spec.job import InputSpec
from batchgen.spec.paths import is_inside, is_local
from batchgen.state.media_versions import Files, FileVersion
from batchgen.storage.opening import storage_for

Value = TypeVar("Value")

MAX_MEDIA_BYTES = 32 << 20
# A download fails once it is this far behind the minimum speed, or has been silent for this long.
PATIENCE_S = 60.0
_MIN_BYTES_PER_S = 32 << 10
_URL_KEYS = ("image_url", "audio_url", "video_url", "file_url")
_PROMPT_KEYS = ("messages", "input", "text_1", "text_2", "query", "documents")
_SIGNATURES = {
    rb"\x89PNG": "image/png",
    rb"\xff\xd8": "image/jpeg",
    rb"GIF8": "image/gif",
    rb"RIFF....WAVE": "audio/wav",
    rb"RIFF": "image/webp",
    rb"fLaC": "audio/flac",
    rb"OggS": "audio/ogg",
    rb"ID3": "audio/mpeg",
}


class _Fetched(NamedTuple):
    url: str  # the real one, past any link
    data: bytes
    content_tag: str = ""

    @property
    def version(self) -> FileVersion:
        digest = hashlib.sha256(self.data).hexdigest()[:32]
        return FileVersion(self.content_tag, digest)


def image_part(image: Any) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": address_of(image)}}


def address_of(given: Any) -> str:
    """Takes a path, a URL, bytes, or the `{bytes, path}` of Hugging Face data sets."""
    if isinstance(given, dict):
        given = given.get("bytes") or given.get("path") or given.get("url")
    if isinstance(given, bytes):
        given = _data_url(given, "")
    if not isinstance(given, str) or not given:
        raise InvalidRecord("An image or audio field must hold a path, a URL or the file's bytes.")
    return given


def locate(body: JsonObject, source: str, spec: InputSpec) -> None:
    """Makes each reference absolute, from the folder of `source`, and checks that it is allowed."""
    for holder, key in _references(body):
        url = holder[key].removeprefix("file://")
        if is_local(url) and not url.startswith("/"):
            folder = source.rpartition("/")[0]
            scheme, separator, path = f"{folder}/{url}".rpartition("://")
            url = scheme + separator + posixpath.normpath(path)
        holder[key] = _allowed(url, spec)


def has_media(body: JsonObject) -> bool:
    """Tells whether the request has any file, whether inline or still to be fetched."""
    return any(_addresses(body))


def has_references(body: JsonObject) -> bool:
    """Tells whether the request has a file that is still to be fetched."""
    return any(_references(body))


async def inline(body: JsonObject, spec: InputSpec) -> Files:
    """Replaces each reference by a data URL, so that no engine fetches anything.

    Returns the versions of those files. Raises OSError if the failure may be transient. A
    cancellation takes effect at once, even if a host hangs.
    """
    versions = {}
    for holder, key in _references(body):
        file = await _fetch(holder[key], spec)
        versions[holder[key]] = file.version
        holder[key] = _data_url(file.data, file.url)
    return versions


async def is_replaced(url: str, then: FileVersion, spec: InputSpec) -> bool:
    """Tells whether a file's content differs from the version `then`.

    A file that cannot be fetched does not count as replaced, since no better answer can be had.
    """
    try:
        if then.content_tag:
            storage = storage_for(url, spec.storage_options)
            entry = await _in_thread(partial(storage.stat, url))
            if entry is None or entry.content_tag == then.content_tag:
                return False
        file = await _fetch(url, spec)
    except (InvalidRecord, AccessDeniedError, OSError):
        return False
    return file.version.digest != then.digest


def _references(body: JsonObject) -> Iterator[tuple[JsonObject, str]]:
    """Yields those of the addresses that are not data URLs."""
    for holder, key in _addresses(body):
        url = holder.get(key)
        if not isinstance(url, str):
            raise InvalidRecord("An image or a recording needs a `url`.")
        if not url.startswith("data:"):
            yield holder, key


def _addresses(body: JsonObject) -> Iterator[tuple[JsonObject, str]]:
    """Yields each dict and key at which an engine would look for the address of a file.

    In `messages`, it also wraps a bare address as `{"url": ...}`, which is the form engines take.
    """
    if "file_url" in body:
        yield body, "file_url"
    for name in body.keys() & _PROMPT_KEYS:
        for turn in _objects_in(body[name]):
            parts = _objects_in([turn.get("content"), turn.get("output")])
            for part in (turn, *parts):
                for key in part.keys() & _URL_KEYS:
                    if part[key] is None:
                        continue
                    if isinstance(part[key], dict):
                        yield part[key], "url"
                    elif name == "messages":
                        part[key] = {"url": part[key]}
                        yield part[key], "url"
                    else:
                        yield part, key


def _objects_in(value: Any) -> list[JsonObject]:
    """Returns the value itself if it is a dict, or the dicts in a list, however deep."""
    if isinstance(value, dict):
        return [value]
    objects = []
    if isinstance(value, list):
        for item in value:
            objects += _objects_in(item)
    return objects


def _allowed(url: str, spec: InputSpec) -> str:
    """Returns the URL, past any links. Raises InvalidRecord unless `media_paths` allows it."""
    if "\0" in url:
        raise _not_allowed(url)
    if is_local(url):
        real_path = os.path.realpath(url)
        for place in spec.media_paths:
            if is_local(place) and is_inside(real_path, os.path.realpath(place)):
                return real_path
        raise _not_allowed(url)
    segments = unquote(url).replace("\\", "/").split("/")
    if ".." in segments:
        raise _not_allowed(url)
    for place in spec.media_paths:
        if not is_local(place) and is_inside(url, place):
            return url
    raise _not_allowed(url)


def _not_allowed(url: str) -> InvalidRecord:
    return InvalidRecord(f"{url[:300]} is not in a place that input.media_paths allows.")


async def _in_thread(read: Callable[[], Value]) -> Value:
    """Runs `read` on a daemon thread of its own.

    The event loop's pool would not do: the engine needs its few threads, and a stop waits for them.
    """
    result: Future[Value] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(read())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="media", daemon=True).start()
    return await asyncio.wrap_future(result)


async def _fetch(url: str, spec: InputSpec) -> _Fetched:
    if url.startswith(("http://", "https://")):
        file = _Fetched(url, await _download(_allowed(url, spec)))
    else:
        file = await _in_thread(partial(_read, url, spec))
    if len(file.data) > MAX_MEDIA_BYTES:
        raise InvalidRecord(f"{file.url} is over the limit of {MAX_MEDIA_BYTES >> 20} MiB.")
    return file


def _read(url: str, spec: InputSpec) -> _Fetched:
    url = _allowed(url, spec)
    storage = storage_for(url, spec.storage_options)
    data = None
    try:
        entry = storage.stat(url)
        if entry and entry.size:
            data = storage.read(url, 0, min(entry.size, MAX_MEDIA_BYTES + 1))
    except AccessDeniedError as error:
        # If this listing is denied too, the credentials are at fault, and its error ends the run.
        for place in spec.media_paths:
            if is_inside(url, place):
                storage.files(place, prefix=".batchgen-probe")
        raise InvalidRecord(str(error)) from None
    if not (entry and data):
        raise InvalidRecord(f"{url} does not exist, or is empty.")
    return _Fetched(url, data, entry.content_tag)


async def _download(url: str) -> bytes:
    import aiohttp
    from yarl import URL

    data = bytearray()
    try:
        # The URL is not normalised, since a signature may cover its exact spelling.
        address = URL(quote(url, safe=string.punctuation), encoded=True)
        async with (
            asyncio.timeout(PATIENCE_S) as timeout,
            aiohttp.ClientSession(proxy=proxy_for(url), timeout=aiohttp.ClientTimeout()) as session,
            session.get(address, allow_redirects=False) as reply,
        ):
            _check_status(url, reply.status)
            while len(data) <= MAX_MEDIA_BYTES:
                block = await reply.content.readany()
                if not block:
                    break
                data += block
                _extend_deadline(timeout, len(block))
    except TimeoutError:
        raise OSError(f"{url} is too slow: it sent {len(data):,} bytes.") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise OSError(f"{url} could not be fetched. {describe(error)}") from None
    if not data:
        raise InvalidRecord(f"{url} is empty.")
    return bytes(data)


def _check_status(url: str, status: int) -> None:
    """A redirect is refused too, since it could lead out of `media_paths`."""
    if status < 300:
        return
    problem = f"{url} answered HTTP {status}."
    is_transient = status >= 500 or status in (408, 429)
    if is_transient:
        raise OSError(problem)
    raise InvalidRecord(problem)


def _extend_deadline(timeout: asyncio.Timeout, received_bytes: int) -> None:
    earned = (timeout.when() or 0) + received_bytes / _MIN_BYTES_PER_S
    latest = asyncio.get_running_loop().time() + PATIENCE_S
    timeout.reschedule(min(earned, latest))


def _data_url(data: bytes, name: str) -> str:
    media_type = mimetypes.guess_type(name)[0] or _type_by_signature(data)
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _type_by_signature(data: bytes) -> str:
    for signature, media_type in _SIGNATURES.items():
        if re.match(signature, data, re.S):
            return media_type
    return "application/octet-stream"
