"""Makes locations absolute, however users write them."""

import os
from pathlib import Path

from batchgen.errors import UsageError

HUB = "hf://"
_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}


def is_local(location: str) -> bool:
    return "://" not in location


def resolve(location: str, folder: Path) -> str:
    """Returns an absolute path, or an `s3://` or `gs://` address, with no final slash."""
    path = location.removeprefix("file://")
    if is_local(path):
        return os.path.abspath(folder / os.path.expanduser(path))
    scheme, _, rest = path.partition("://")
    if scheme.lower() not in _SCHEMES or not rest.strip("/"):
        raise UsageError(f"{location} is not a local path, s3://bucket/... or gs://bucket/...")
    return f"{_SCHEMES[scheme.lower()]}://{rest.rstrip('/')}"


def resolve_input(location: str, folder: Path) -> str:
    return location.rstrip("/") if location.startswith(HUB) else resolve(location, folder)


def resolve_model(name: str, folder: Path) -> str:
    """Works like `resolve`, but a name that is no path stays a hub id."""
    is_path = name.startswith(("/", "./", "../", "~")) or not is_local(name)
    if is_path or (folder / name).is_dir():
        return resolve(name, folder)
    return name


def resolve_media(location: str, folder: Path) -> str:
    return location if location.startswith(("http://", "https://")) else resolve(location, folder)


def is_inside(location: str, folder: str) -> bool:
    """A folder counts as inside itself."""
    return f"{location}/".startswith(f"{folder.rstrip('/')}/")
