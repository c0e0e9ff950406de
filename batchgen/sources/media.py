"""Fetches images and other media for chats, only from the places that the job allows."""

import base64
import http.client
import mimetypes
import os
import posixpath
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
_KEYS = ("image_url", "audio_url", "video_url")
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}


def image_part(image: Any) -> JsonObject:
    """Takes a path, a URL, bytes, or the `{bytes, path}` of Hugging Face data sets."""
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path") or image.get("url")
    if isinstance(image, bytes):
        image = _data_url(image, "")
    if not isinstance(image, str) or not image:
        raise InvalidRecord("The image field must hold a path, a URL or an image's bytes.")
    return {"type": "image_url", "image_url": {"url": image}}


def locate(body: JsonObject, source: str, spec: InputSpec) -> None:
    """Make each reference absolute (from the input file's folder), and check it."""
    for reference in _references(body):
        url = reference["url"].removeprefix("file://")
        if is_local(url) and not url.startswith("/"):
            scheme, separator, path = f"{source.rpartition('/')[0]}/{url}".rpartition("://")
            url = scheme + separator + posixpath.normpath(path)
        reference["url"] = _allowed(url, spec)


def has_references(body: JsonObject) -> bool:
    return any(_references(body))


def inline(body: JsonObject, spec: InputSpec) -> None:
    """Replace each reference by a data URL, so that no engine fetches anything."""
    for reference in _references(body):
        url = _allowed(reference["url"], spec)
        data = _fetch(url, spec)
        if len(data) > MAX_MEDIA_BYTES:
            raise InvalidRecord(f"{url} is over the limit of {MAX_MEDIA_BYTES >> 20} MiB.")
        reference["url"] = _data_url(data, url)


def _references(body: JsonObject) -> Iterator[JsonObject]:
    for message in body.get("messages") or ():
        content = message.get("content")
        if content is None or isinstance(content, str):
            continue
        for part in content if isinstance(content, list) else [content]:
            for key in part.keys() & _KEYS if isinstance(part, dict) else ():
                if not isinstance(part[key], dict):
                    part[key] = {"url": part[key]}
                if not isinstance(url := part[key].get("url"), str):
                    raise InvalidRecord(f"`{key}` needs a `url`.")
                if not url.startswith("data:"):
                    yield part[key]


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
    kinds = (f"image/{kind}" for start, kind in _SIGNATURES.items() if data.startswith(start))
    media_type = mimetypes.guess_type(name)[0] or next(kinds, "application/octet-stream")
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
