"""Fetches images and recordings, only from the places that the job allows."""

import base64
import http.client
import mimetypes
import os
import posixpath
import re
import string
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from batchgen.errors import AccessDeniedError
from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.spec.job import InputSpec
from batchgen.spec.paths import is_inside, is_local
from batchgen.storage.opening import storage_for

MAX_MEDIA_BYTES = 32 << 20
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


def inline(body: JsonObject, spec: InputSpec) -> None:
    """Replace each reference by a data URL, so that no engine fetches anything."""
    for holder, key in _references(body):
        url = _allowed(holder[key], spec)
        data = _fetch(url, spec)
        if len(data) > MAX_MEDIA_BYTES:
            raise InvalidRecord(f"{url} is over the limit of {MAX_MEDIA_BYTES >> 20} MiB.")
        holder[key] = _data_url(data, url)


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


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def _fetch(url: str, spec: InputSpec) -> bytes:
    """Raises OSError where trying again may help."""
    if url.startswith(("http://", "https://")):
        return _download(url)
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
    if not data:
        raise InvalidRecord(f"{url} does not exist, or is empty.")
    return data


def _download(url: str) -> bytes:
    opener = urllib.request.build_opener(_NoRedirects)
    try:
        with opener.open(quote(url, safe=string.punctuation), timeout=60) as reply:
            data = bytes(reply.read(MAX_MEDIA_BYTES + 1))
            if reply.length and len(data) <= MAX_MEDIA_BYTES:
                raise OSError(f"{url} was cut off")
            return data
    except urllib.error.HTTPError as error:
        if error.code >= 500 or error.code == 429:
            raise
        raise InvalidRecord(f"{url} answered HTTP {error.code}.") from None
    except http.client.HTTPException as error:
        raise OSError(f"{url} could not be fetched: {error!r}") from None


def _data_url(data: bytes, name: str) -> str:
    kinds = (kind for start, kind in _SIGNATURES.items() if re.match(start, data, re.S))
    media_type = mimetypes.guess_type(name)[0] or next(kinds, "application/octet-stream")
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
