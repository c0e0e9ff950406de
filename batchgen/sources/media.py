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
# A host has this long for a file, and a second more for so many bytes that it has sent.
PATIENCE_S = 60.0
_SLOWEST_BYTES_PER_S = 32 << 10
_KEYS = ("image_url", "audio_url", "video_url", "file_url")
_PROMPTS = ("messages", "input", "text_1", "text_2", "query", "documents")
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
        return FileVersion(self.content_tag, hashlib.sha256(self.data).hexdigest()[:32])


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
    """Make each reference absolute (from the input file's folder), and check it."""
    for holder, key in _references(body):
        url = holder[key].removeprefix("file://")
        if is_local(url) and not url.startswith("/"):
            scheme, separator, path = f"{source.rpartition('/')[0]}/{url}".rpartition("://")
            url = scheme + separator + posixpath.normpath(path)
        holder[key] = _allowed(url, spec)


def has_references(body: JsonObject) -> bool:
    return any(_references(body))


async def inline(body: JsonObject, spec: InputSpec) -> Files:
    """Replace each reference by a data URL, so that no engine fetches anything.

    Returns the versions of those files. Raises OSError where trying again may help. Once it is
    cancelled, nothing waits for a host.
    """
    versions = {}
    for holder, key in _references(body):
        file = await _fetch(holder[key], spec)
        versions[holder[key]] = file.version
        holder[key] = _data_url(file.data, file.url)
    return versions


async def is_replaced(url: str, then: FileVersion, spec: InputSpec) -> bool:
    """A file that cannot be fetched has not been replaced: its answer is the best there is."""
    try:
        if then.content_tag:
            entry = await _in_thread(partial(storage_for(url, spec.storage_options).stat, url))
            if entry is None or entry.content_tag == then.content_tag:
                return False
        file = await _fetch(url, spec)
    except (InvalidRecord, AccessDeniedError, OSError):
        return False
    return file.version.digest != then.digest


def has_media(body: JsonObject) -> bool:
    return any(_addresses(body))


def _references(body: JsonObject) -> Iterator[tuple[JsonObject, str]]:
    for holder, key in _addresses(body):
        if not isinstance(url := holder.get(key), str):
            raise InvalidRecord("An image or a recording needs a `url`.")
        if not url.startswith("data:"):
            yield holder, key


def _addresses(body: JsonObject) -> Iterator[tuple[JsonObject, str]]:
    """Yields each place at which an engine would look for the address of a file."""
    if "file_url" in body:
        yield body, "file_url"
    for name in body.keys() & _PROMPTS:
        for turn in _objects(body[name]):
            for part in (turn, *_objects([turn.get("content"), turn.get("output")])):
                for key in part.keys() & _KEYS:
                    if part[key] is None:
                        continue
                    if name == "messages" and not isinstance(part[key], dict):
                        part[key] = {"url": part[key]}
                    yield (part[key], "url") if isinstance(part[key], dict) else (part, key)


def _objects(value: Any) -> list[JsonObject]:
    if isinstance(value, list):
        return [one for item in value for one in _objects(item)]
    return [value] if isinstance(value, dict) else []


def _allowed(url: str, spec: InputSpec) -> str:
    if "\0" not in url:
        if is_local(url):
            real = os.path.realpath(url)
            if any(is_local(p) and is_inside(real, os.path.realpath(p)) for p in spec.media_paths):
                return real
        elif ".." not in unquote(url).replace("\\", "/").split("/") and any(
            is_inside(url, place) for place in spec.media_paths if not is_local(place)
        ):
            return url
    raise InvalidRecord(f"{url[:300]} is not in a place that input.media_paths allows.")


async def _in_thread(read: Callable[[], Value]) -> Value:
    """Not the loop's pool: the engine needs its few threads, and a stop waits for them."""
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
    try:
        entry = storage.stat(url)
        data = entry and entry.size and storage.read(url, 0, min(entry.size, MAX_MEDIA_BYTES + 1))
    except AccessDeniedError as error:
        # If the whole place is denied, the credentials are at fault: that ends the run.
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
        # As it is written, since a signature may cover its spelling.
        address = URL(quote(url, safe=string.punctuation), encoded=True)
        async with (
            asyncio.timeout(PATIENCE_S) as limit,
            aiohttp.ClientSession(proxy=proxy_for(url), timeout=aiohttp.ClientTimeout()) as session,
            session.get(address, allow_redirects=False) as reply,
        ):
            if reply.status >= 300:
                is_transient = reply.status >= 500 or reply.status in (408, 429)
                raise (OSError if is_transient else InvalidRecord)(
                    f"{url} answered HTTP {reply.status}."
                )
            while len(data) <= MAX_MEDIA_BYTES and (block := await reply.content.readany()):
                data += block
                earned = (limit.when() or 0) + len(block) / _SLOWEST_BYTES_PER_S
                limit.reschedule(min(earned, asyncio.get_running_loop().time() + PATIENCE_S))
    except TimeoutError:
        raise OSError(f"{url} is too slow: it sent {len(data):,} bytes.") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise OSError(f"{url} could not be fetched. {describe(error)}") from None
    if not data:
        raise InvalidRecord(f"{url} is empty.")
    return bytes(data)


def _data_url(data: bytes, name: str) -> str:
    kinds = (kind for start, kind in _SIGNATURES.items() if re.match(start, data, re.S))
    media_type = mimetypes.guess_type(name)[0] or next(kinds, "application/octet-stream")
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
