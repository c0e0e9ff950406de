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
_MIN_SESSION_S = 1.0


class S3(Bucket):
    scheme = "s3"

    def __init__(self, options: dict[str, Any]) -> None:
        self._renewing = threading.Lock()
        self._variables = options.pop(aws_keys.OF_JOB, None)
        self._have_expired = False
        super().__init__(options)

    def filesystem(self) -> Any:
        return S3FileSystem(**self._options, skip_instance_cache=True)

    def replace(self, url: str, data: bytes, version: str) -> bool:
        return self._write(url, data, IfMatch=version)

    def checksum(self, url: str, content_tag: str) -> str:
        """Under SSE-KMS, the same bytes get a new ETag each time, but the same checksum."""
        bucket, _, key = url.removeprefix("s3://").partition("/")
        asked = {"Bucket": bucket, "Key": key, "ChecksumMode": "ENABLED"}
        # Checksums need kms:Decrypt or more, which a policy may leave out.
        with suppress(FileNotFoundError, AccessDeniedError):
            head = self._call("read", url, lambda: self._fs.call_s3("head_object", **asked))
            names = sorted(n for n in head if n.startswith("Checksum") and n != "ChecksumType")
            if head["ETag"] == content_tag:
                return " ".join(f"{name}={head[name]}" for name in names)
        return ""

    def region_of(self, folder: str) -> str | None:
        """Returns the region that boto signs for, once it has followed the bucket's redirect."""
        signed: list[str | None] = [None]

        def note(context: dict[str, Any], **_: object) -> None:
            signed.append(context.get("signing", {}).get("region"))

        events = self._fs.s3.meta.events
        events.register("after-call.s3.ListObjectsV2", note)
        try:
            self._call("list", folder, lambda: self._first_listed(f"{folder}/"))
        finally:
            events.unregister("after-call.s3.ListObjectsV2", note)
        return signed[-1]

    def _connect(self) -> Any:
        config = {"config_kwargs": _CONFIG | self._options.get("config_kwargs", {})}
        if self._variables is not None and not aws_keys.has_login(self._options):
            config |= aws_keys.login_for(self._variables, have_expired=self._have_expired)
        system = S3FileSystem(**self._options | config | {"skip_instance_cache": True})
        system.retries, self._connected_at = 1, time.monotonic()
        return system

    def _find(self, folder: str, prefix: str) -> dict[str, Info]:
        """Given an empty folder and no prefix, s3fs would ask whether a file has its name."""
        bucket, _, key = folder.removeprefix("s3://").partition("/")
        return super()._find(bucket, f"{key}/{prefix}".removeprefix("/"))

    def _info(self, url: str) -> Info:
        """A refused HEAD does not say why: the keys may be old, or the file may not exist."""
        try:
            return super()._info(url)
        except OSError as error:
            if _status(error) not in (400, 403):
                raise
        for found in self._first_listed(url):
            if found["name"] == url.removeprefix("s3://"):
                return found
        raise FileNotFoundError(url)

    def _first_listed(self, start: str) -> list[Info]:
        bucket, _, key = start.removeprefix("s3://").partition("/")
        page = self._fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        return [
            found | {"name": f"{bucket}/{found['Key']}", "type": "file", "size": found["Size"]}
            for found in page.get("Contents", ())
        ]

    def _fetch(self, url: str, span: dict[str, Any]) -> bytes:
        try:
            # With more than one request allowed, s3fs would ask for the size first.
            return bytes(self._fs.cat_file(url, max_concurrency=1, **span))
        except PermissionError as error:
            if _code(error) == "AccessDenied":
                self._info(url)  # raises FileNotFoundError if that is the real cause
            raise

    def _try(self, operation: Callable[[], Value]) -> Value:
        """After a refusal, the keys are looked up again."""
        used = self._fs
        try:
            return operation()
        except Exception as error:
            if not self._is_refusal(error):
                raise
            with self._renewing:
                dropped = _code(error) in aws_keys.EXPIRED and self._drop_session_keys()
                is_old = time.monotonic() - self._connected_at > _MIN_SESSION_S
                if self._fs is used and (dropped or is_old):
                    self._fs = self._connect()
            if self._fs is used:
                raise
            try:
                return operation()
            except NoCredentialsError:
                raise error from error.__cause__

    def _drop_session_keys(self) -> bool:
        if self._variables is None:
            return aws_keys.drop_session_keys()
        were_used = aws_keys.NAMES[2] in self._variables and not self._have_expired
        self._have_expired |= were_used
        return were_used

    def _is_transient(self, error: BaseException) -> bool:
        """Keys that once worked may be renewed a little late."""
        is_expired = _code(error) in aws_keys.EXPIRED or isinstance(error, NoCredentialsError)
        return (is_expired and self._has_answered) or super()._is_transient(error)

    def _is_conflict(self, error: Exception) -> bool:
        # A 409 means that another conditional write is under way: that is retried.
        status = _status(error)
        return status == 412 or (isinstance(error, FileExistsError) and status != 409)

    def _is_refusal(self, error: BaseException) -> bool:
        return (
            isinstance(error, PermissionError | NoCredentialsError | ProfileNotFound)
            or _status(error) in (401, 403)
            or _code(error) in aws_keys.EXPIRED
        )


def _response(error: BaseException) -> dict[str, Any]:
    response = getattr(error.__cause__ or error, "response", None)
    return response if isinstance(response, dict) else {}


def _status(error: BaseException) -> int | None:
    status: int | None = _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def _code(error: BaseException) -> str:
    return str(_response(error).get("Error", {}).get("Code"))
