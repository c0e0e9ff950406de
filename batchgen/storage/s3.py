"""Stores files on S3. It asks for nothing outside a job's own folders, and follows new keys."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from botocore.exceptions import NoCredentialsError, ProfileNotFound
from s3fs import S3FileSystem

from batchgen.errors import AccessDeniedError
from batchgen.storage import aws_keys
from batchgen.storage.base import Value
from batchgen.storage.bucket import Bucket, Info

_CONFIG = {"connect_timeout": 5, "read_timeout": 30, "retries": {"total_max_attempts": 1}}
# When access is denied, a client that is older than this is replaced, to pick up new keys.
_MIN_CLIENT_AGE_S = 1.0


class S3(Bucket):
    scheme = "s3"

    def __init__(self, options: dict[str, Any]) -> None:
        self._reconnect_lock = threading.Lock()
        self._job_keys = options.pop(aws_keys.JOB_KEYS_OPTION, None)
        self._job_keys_have_expired = False
        super().__init__(options)

    def filesystem(self) -> Any:
        return S3FileSystem(**self._options, skip_instance_cache=True)

    def replace(self, url: str, data: bytes, version: str) -> bool:
        return self._write(url, data, IfMatch=version)

    def checksum(self, url: str, content_tag: str) -> str:
        """Under SSE-KMS, the same bytes get a new ETag each time, but the same checksum."""
        bucket, key = _bucket_and_key(url)
        arguments = {"Bucket": bucket, "Key": key, "ChecksumMode": "ENABLED"}
        # Checksums need kms:Decrypt or more, which a policy may leave out.
        with suppress(FileNotFoundError, AccessDeniedError):
            head = self._call("read", url, lambda: self._fs.call_s3("head_object", **arguments))
            if head["ETag"] == content_tag:
                names = {name for name in head if name.startswith("Checksum")} - {"ChecksumType"}
                return " ".join(f"{name}={head[name]}" for name in sorted(names))
        return ""

    def region_of(self, folder: str) -> str | None:
        """Returns the region that boto signs for, once it has followed the bucket's redirect."""
        region: str | None = None

        def note_region(context: dict[str, Any], **_: object) -> None:
            nonlocal region
            region = context.get("signing", {}).get("region")

        events = self._fs.s3.meta.events
        events.register("after-call.s3.ListObjectsV2", note_region)
        try:
            self._call("list", folder, lambda: self._first_listed(f"{folder}/"))
        finally:
            events.unregister("after-call.s3.ListObjectsV2", note_region)
        return region

    def _connect(self) -> Any:
        options = dict(self._options)
        options["config_kwargs"] = _CONFIG | self._options.get("config_kwargs", {})
        if self._job_keys is not None and not aws_keys.has_login(self._options):
            options |= aws_keys.login_for(self._job_keys, have_expired=self._job_keys_have_expired)
        options["skip_instance_cache"] = True
        system = S3FileSystem(**options)
        system.retries = 1
        self._connected_at = time.monotonic()
        return system

    def _find(self, folder: str, prefix: str) -> dict[str, Info]:
        """Lists by prefix alone. Given an empty folder, s3fs would ask for a file of that name."""
        bucket, key = _bucket_and_key(folder)
        return super()._find(bucket, f"{key}/{prefix}".removeprefix("/"))

    def _info(self, url: str) -> Info:
        """Lists the file if a HEAD is refused, which may mean expired keys or no such file."""
        try:
            return super()._info(url)
        except OSError as error:
            if _status(error) not in (400, 403):
                raise
        info = self._first_listed(url)
        if info and info["name"] == url.removeprefix("s3://"):
            return info
        raise FileNotFoundError(url)

    def _first_listed(self, url_prefix: str) -> Info | None:
        """Describes the first file whose URL starts so, if there is one."""
        bucket, key = _bucket_and_key(url_prefix)
        page = self._fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        if not page.get("Contents"):
            return None
        item: Info = page["Contents"][0]
        return item | {"name": f"{bucket}/{item['Key']}", "type": "file", "size": item["Size"]}

    def _fetch(self, url: str, span: dict[str, Any]) -> bytes:
        try:
            # With more than one request allowed, s3fs would ask for the size first.
            return bytes(self._fs.cat_file(url, max_concurrency=1, **span))
        except PermissionError as error:
            if _code(error) == "AccessDenied":
                self._info(url)  # raises FileNotFoundError if that is the real cause
            raise

    def _try(self, operation: Callable[[], Value]) -> Value:
        """If access is denied, looks the keys up again, and tries once more with a new client."""
        used_fs = self._fs
        try:
            return operation()
        except Exception as error:
            if not self._is_access_denied(error):
                raise
            self._reconnect(used_fs, error)
            if self._fs is used_fs:
                raise
            try:
                return operation()
            except NoCredentialsError:  # there are no other keys, and the first error says more
                raise error from error.__cause__

    def _reconnect(self, used_fs: Any, error: Exception) -> None:
        """Replaces a client that was denied, unless it is brand new or a thread already has."""
        with self._reconnect_lock:
            has_dropped_keys = False
            if _code(error) in aws_keys.EXPIRED:
                has_dropped_keys = self._drop_session_keys()
            is_old = time.monotonic() - self._connected_at > _MIN_CLIENT_AGE_S
            if self._fs is used_fs and (has_dropped_keys or is_old):
                self._fs = self._connect()

    def _drop_session_keys(self) -> bool:
        """Stops using a session's keys, and tells whether any were in use."""
        if self._job_keys is None:
            return aws_keys.drop_session_keys()
        if self._job_keys_have_expired or aws_keys.SESSION_TOKEN not in self._job_keys:
            return False
        self._job_keys_have_expired = True
        return True

    def _is_transient(self, error: BaseException) -> bool:
        is_expired = _code(error) in aws_keys.EXPIRED or isinstance(error, NoCredentialsError)
        if is_expired and self._has_answered:  # keys that once worked may be renewed a little late
            return True
        return super()._is_transient(error)

    def _is_missing_bucket(self, error: FileNotFoundError) -> bool:
        return _code(error) == "NoSuchBucket"

    def _is_conflict(self, error: Exception) -> bool:
        # A 409 means that another conditional write is under way: that is retried.
        status = _status(error)
        return status == 412 or (isinstance(error, FileExistsError) and status != 409)

    def _is_access_denied(self, error: BaseException) -> bool:
        return (
            isinstance(error, PermissionError | NoCredentialsError | ProfileNotFound)
            or _status(error) in (401, 403)
            or _code(error) in aws_keys.EXPIRED
        )


def _bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _response(error: BaseException) -> dict[str, Any]:
    """Returns boto's response, which s3fs keeps in the cause of its own error."""
    response = getattr(error.__cause__ or error, "response", None)
    return response if isinstance(response, dict) else {}


def _status(error: BaseException) -> int | None:
    status: int | None = _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def _code(error: BaseException) -> str:
    return str(_response(error).get("Error", {}).get("Code"))
