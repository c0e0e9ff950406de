"""Reads a data set on the Hugging Face hub, as `hf://datasets/OWNER/NAME@COMMIT/PATH`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote, unquote

from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from batchgen.errors import AccessDeniedError, StorageError, UsageError, describe
from batchgen.storage.base import Entry

_URL = re.compile(
    r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/?(.*)", re.S
)
_TIMEOUT_S = 60
_TRANSIENT_STATUSES = (408, 429, *range(500, 600))


class Place(NamedTuple):
    repo: str
    revision: str | None
    path: str

    @classmethod
    def of(cls, url: str) -> "Place":
        if not (found := _URL.fullmatch(url)):
            raise UsageError(f"{url} is not hf://datasets/OWNER/NAME, with @REVISION or /PATH.")
        return cls(found[1], found[2] and unquote(found[2]), found[3])

    @property
    def is_pinned(self) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))

    @property
    def url(self) -> str:
        return f"hf://datasets/{self.repo}@{self.revision}/{self.path}".rstrip("/")


class Hub:
    """Asks for everything through `http_backoff`, since `HfApi` retries only some of its calls."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        self._token = options.get("token")

    def pinned(self, url: str) -> str:
        """Returns the address at the commit that its revision stands for now."""
        if not (place := Place.of(url)).is_pinned:
            with _explained(url):
                about = self._ask("GET", self._api(place, "revision")).json()
                place = place._replace(revision=about["sha"])
        return place.url

    def files(self, folder: str, prefix: str = "") -> list[Entry]:
        place, found = Place.of(folder), []
        address = f"{self._api(place, 'tree')}/{quote(place.path, safe='')}".rstrip("/")
        with _explained(folder), suppress(errors.EntryNotFoundError):
            page = f"{address}?recursive=true"
            while page:
                found += (reply := self._ask("GET", page)).json()
                page = reply.links.get("next", {}).get("url")
        return [e for e in _entries(place, found) if e.url.startswith(f"{folder}/{prefix}")]

    def children(self, folder: str) -> list[str]:
        return list({e.url[len(folder) + 1 :].partition("/")[0] for e in self.files(folder)})

    def stat(self, url: str) -> Entry | None:
        if not (place := Place.of(url)).path:
            return None
        with _explained(url):
            asked = {"paths": place.path}
            found = self._ask("POST", self._api(place, "paths-info"), data=asked).json()
        return next(iter(_entries(place, found)), None)

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes | None:
        place = Place.of(url)
        address = f"{self._endpoint}/datasets/{place.repo}/resolve/{place.revision}"
        address += f"/{quote(place.path)}"
        headers = {"Accept-Encoding": "identity"}
        if start or end is not None:
            headers["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        with _explained(url), suppress(errors.EntryNotFoundError):
            reply = self._ask("GET", address, headers)
            return bytes(reply.content if reply.status_code == 206 else reply.content[start:end])
        return None

    def _api(self, place: Place, action: str) -> str:
        """With no revision, it is the address of the data set's own description."""
        repo = f"{self._endpoint}/api/datasets/{place.repo}"
        return f"{repo}/{action}/{quote(place.revision, safe='')}" if place.revision else repo

    def _ask(
        self, method: Any, address: str, headers: dict[str, str] | None = None, **body: Any
    ) -> Any:
        reply = http_backoff(
            method,
            address,
            headers=build_hf_headers(token=self._token) | (headers or {}),
            timeout=_TIMEOUT_S,
            retry_on_status_codes=_TRANSIENT_STATUSES,
            **body,
        )
        hf_raise_for_status(reply)
        return reply

    def _refuse(self, *_: object) -> NoReturn:
        raise UsageError("hf:// is only for input. Write to a folder, s3:// or gs://.")

    put = create = replace = delete = upload = _refuse


def _entries(place: Place, found: list[Any]) -> list[Entry]:
    files = (one for one in found if one["type"] == "file")
    entries = (
        Entry(place._replace(path=f["path"]).url, f["size"], f["oid"], f["oid"]) for f in files
    )
    return sorted(entries, key=lambda entry: entry.url)


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise AccessDeniedError(
            f"{url} is gated. Accept its terms on the hub, and set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UsageError(f"The hub has no such revision: {url}. Check input.path.") from None
    except errors.RepositoryNotFoundError:
        raise UsageError(
            f"{url} is not on the hub. Check input.path, and set HF_TOKEN if it is private."
        ) from None
    except Exception as error:
        raise StorageError(f"Cannot read {url}: {describe(error)}") from None
