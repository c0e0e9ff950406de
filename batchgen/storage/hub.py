"""Reads a data set on the Hugging Face hub, as `hf://datasets/OWNER/NAME@COMMIT/PATH`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote, unquote

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from batchgen.errors import AccessDeniedError, StorageError, UsageError, describe
from batchgen.storage.base import Entry

_URL = re.compile(
    r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/?(.*)", re.S
)
_TIMEOUT_S = 60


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
    def __init__(self, options: dict[str, Any]) -> None:
        self._api = hub.HfApi(options.get("endpoint"), options.get("token"))

    def pinned(self, url: str) -> str:
        """Returns the address at the commit that its revision stands for now."""
        if not (place := Place.of(url)).is_pinned:
            with _explained(url):
                info = self._api.dataset_info(place.repo, revision=place.revision)
            place = place._replace(revision=info.sha)
        return place.url

    def files(self, folder: str, prefix: str = "") -> list[Entry]:
        place, found = Place.of(folder), []
        with _explained(folder), suppress(errors.EntryNotFoundError):
            found = list(
                self._api.list_repo_tree(
                    place.repo,
                    place.path,
                    recursive=True,
                    revision=place.revision,
                    repo_type="dataset",
                )
            )
        return [e for e in _entries(place, found) if e.url.startswith(f"{folder}/{prefix}")]

    def children(self, folder: str) -> list[str]:
        return list({e.url[len(folder) + 1 :].partition("/")[0] for e in self.files(folder)})

    def stat(self, url: str) -> Entry | None:
        if not (place := Place.of(url)).path:
            return None
        with _explained(url):
            found = self._api.get_paths_info(
                place.repo, place.path, revision=place.revision, repo_type="dataset"
            )
        return next(iter(_entries(place, found)), None)

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes | None:
        place = Place.of(url)
        address = f"{self._api.endpoint}/datasets/{place.repo}/resolve/{place.revision}"
        address += f"/{quote(place.path)}"
        headers = build_hf_headers(token=self._api.token) | {"Accept-Encoding": "identity"}
        if start or end is not None:
            headers["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        with _explained(url), suppress(errors.EntryNotFoundError):
            hf_raise_for_status(
                reply := http_backoff("GET", address, headers=headers, timeout=_TIMEOUT_S)
            )
            return bytes(reply.content if reply.status_code == 206 else reply.content[start:end])
        return None

    def _refuse(self, *_: object) -> NoReturn:
        raise UsageError("hf:// is only for input. Write to a folder, s3:// or gs://.")

    put = create = replace = delete = upload = _refuse


def _entries(place: Place, found: list[Any]) -> list[Entry]:
    files = (one for one in found if isinstance(one, hub.RepoFile))
    entries = (Entry(place._replace(path=f.path).url, f.size, f.blob_id, f.blob_id) for f in files)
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
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(
            f"{url} is not on the hub. Check input.path, and set HF_TOKEN if it is private."
        ) from None
    except Exception as error:
        raise StorageError(f"Cannot read {url}: {describe(error)}") from None
