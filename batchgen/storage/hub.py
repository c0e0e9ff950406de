"""Reads a data set on the Hugging Face hub, as `hf://datasets/OWNER/NAME@COMMIT/PATH`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote, unquote

from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from batchgen.errors import AccessDeniedError, StorageError, UsageError, describe
from batchgen.storage.base import Entry

_URL = re.compile(
    r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?"
    r"/?(?P<path>.*)",
    re.S,
)
_TIMEOUT_S = 60
_TRANSIENT_STATUSES = (408, 429, *range(500, 600))


class HubPath(NamedTuple):
    repo: str
    revision: str | None
    inner: str  # the path inside the data set

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        match = _URL.fullmatch(url)
        if not match:
            raise UsageError(f"{url} is not hf://datasets/OWNER/NAME, with @REVISION or /PATH.")
        revision = unquote(match["revision"]) if match["revision"] else None
        return cls(match["repo"], revision, match["path"])

    @property
    def is_pinned(self) -> bool:
        """Tells whether the revision is a commit, and not a branch or a tag."""
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))

    @property
    def url(self) -> str:
        return f"hf://datasets/{self.repo}@{self.revision}/{self.inner}".rstrip("/")


class Hub:
    """Sends every request through `http_backoff`, since `HfApi` retries only some of its calls."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        self._token = options.get("token")

    def pinned(self, url: str) -> str:
        """Returns the URL with its revision replaced by the commit that it stands for now."""
        path = HubPath.parse(url)
        if not path.is_pinned:
            with _explained(url):
                description = self._request("GET", self._api_url(path, "revision")).json()
                path = path._replace(revision=description["sha"])
        return path.url

    def files(self, folder: str, prefix: str = "") -> list[Entry]:
        path = HubPath.parse(folder)
        tree_url = f"{self._api_url(path, 'tree')}/{quote(path.inner, safe='')}".rstrip("/")
        items = []
        with _explained(folder), suppress(errors.EntryNotFoundError):
            page_url = f"{tree_url}?recursive=true"
            while page_url:
                reply = self._request("GET", page_url)
                items += reply.json()
                page_url = reply.links.get("next", {}).get("url")
        start = f"{folder}/{prefix}"
        return [entry for entry in _entries(path, items) if entry.url.startswith(start)]

    def children(self, folder: str) -> list[str]:
        below = (entry.url.removeprefix(f"{folder}/") for entry in self.files(folder))
        return list({path.partition("/")[0] for path in below})

    def subfolders(self, folder: str) -> list[str]:
        below = (entry.url.removeprefix(f"{folder}/") for entry in self.files(folder))
        return list({path.partition("/")[0] for path in below if "/" in path})

    def stat(self, url: str) -> Entry | None:
        path = HubPath.parse(url)
        if not path.inner:
            return None
        with _explained(url):
            api_url = self._api_url(path, "paths-info")
            items = self._request("POST", api_url, data={"paths": path.inner}).json()
        entries = _entries(path, items)
        return entries[0] if entries else None

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes | None:
        path = HubPath.parse(url)
        file_url = f"{self._endpoint}/datasets/{path.repo}/resolve/{path.revision}"
        file_url += f"/{quote(path.inner)}"
        headers = {"Accept-Encoding": "identity"}
        if start or end is not None:
            last_byte = "" if end is None else end - 1
            headers["Range"] = f"bytes={start}-{last_byte}"
        with _explained(url), suppress(errors.EntryNotFoundError):
            reply = self._request("GET", file_url, headers)
            if reply.status_code == HTTPStatus.PARTIAL_CONTENT:
                return bytes(reply.content)
            return bytes(reply.content[start:end])  # the server sent the whole file
        return None

    def _api_url(self, path: HubPath, action: str) -> str:
        """With no revision, this is the URL of the data set's description, whatever the action."""
        repo_url = f"{self._endpoint}/api/datasets/{path.repo}"
        if not path.revision:
            return repo_url
        return f"{repo_url}/{action}/{quote(path.revision, safe='')}"

    def _request(
        self, method: Any, url: str, headers: dict[str, str] | None = None, **body: Any
    ) -> Any:
        reply = http_backoff(
            method,
            url,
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


def _entries(dataset: HubPath, items: list[Any]) -> list[Entry]:
    """Returns the files among the items that the hub's API has listed."""
    entries = []
    for item in items:
        if item["type"] == "file":
            url = dataset._replace(inner=item["path"]).url
            entries.append(Entry(url, item["size"], version=item["oid"], content_tag=item["oid"]))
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
