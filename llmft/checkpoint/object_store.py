"""A folder in S3, through Composer's object store, with retries. A commit uploads its mark last."""

import errno
import functools
import re
import shutil
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import botocore.exceptions
import tenacity
from composer.utils import S3ObjectStore

from llmft.checkpoint.storage import Storage
from llmft.errors import first_line
from llmft.scratch import scratch_folder

Result = TypeVar("Result")

# A store that has never answered is more likely misnamed than down.
PATIENCE_AT_FIRST, PATIENCE_LATER = 20, 900
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "Throttling", "NoSuchUpload")
_URL = re.compile(r"\w+://\S+")


class _Bucket:
    def __init__(self, name: str):
        self.name = name
        self.has_answered = False

    @functools.cached_property
    def store(self) -> S3ObjectStore:
        client = {"retries": {"mode": "standard", "max_attempts": 2}, "connect_timeout": 10, "max_pool_connections": 64}
        return S3ObjectStore(self.name, client_config=client)

    def call(self, request: Callable[[], Result]) -> Result:
        failed_at: list[float] = []

        def gives_up(attempt: tenacity.RetryCallState) -> bool:
            # From the first failure, as a long upload may have run for minutes before it.
            failed_at.append(attempt.seconds_since_start or 0)
            if len(failed_at) == 1 and self.has_answered:
                warnings.warn(
                    f"s3://{self.name} does not answer; trying again for {PATIENCE_LATER // 60} minutes.", stacklevel=1
                )
            return failed_at[-1] - failed_at[0] > (PATIENCE_LATER if self.has_answered else PATIENCE_AT_FIRST)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_random_exponential(max=10),
            stop=gives_up,
            reraise=True,
        )
        try:
            result = retrying(request)
        # boto3's errors share no base class.
        except Exception as error:
            # Composer reports a refusal as a missing file, which would count as damage.
            if isinstance(error, FileNotFoundError) and _status_of(error.__cause__) == 403:
                raise PermissionError(errno.EACCES, "access is denied") from None
            if isinstance(error, OSError):
                raise
            # An endpoint's URL may hold a password.
            raise OSError(errno.ECONNABORTED, _URL.sub("", first_line(error)).rstrip(': "')) from None
        self.has_answered = True
        return result


def _status_of(error: BaseException | None) -> int:
    return getattr(error, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _is_transient(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, botocore.exceptions.ClientError):
            status = _status_of(error)
            return status >= 500 or status == 429 or error.response.get("Error", {}).get("Code") in _TRANSIENT_CODES
        if isinstance(error, botocore.exceptions.ConnectionError | botocore.exceptions.HTTPClientError):
            return True
        error = error.__context__ or getattr(error, "last_exception", None)
    return False


class S3Storage(Storage):
    def __init__(self, bucket: _Bucket, prefix: str):
        self._bucket = bucket
        self._prefix = prefix
        self._copies, self._draft = scratch_folder() / uuid.uuid4().hex, scratch_folder() / uuid.uuid4().hex

    @classmethod
    def from_url(cls, url: str) -> "S3Storage":
        bucket, *parts = filter(None, url.removeprefix("s3://").split("/"))
        return cls(_Bucket(bucket), "".join(f"{part}/" for part in parts))

    def __str__(self) -> str:
        return f"s3://{self._bucket.name}/{self._prefix}".rstrip("/")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, S3Storage) and str(self) == str(other)

    def __truediv__(self, name: str) -> "S3Storage":
        return S3Storage(self._bucket, f"{self._prefix}{name}/")

    def names(self) -> set[str]:
        return {key.removeprefix(self._prefix).partition("/")[0] for key in self._keys()}

    def is_committed(self, mark: str) -> bool:
        return self._prefix + mark in self._keys(mark)

    def fetch(self, name: str) -> Path:
        path = self._copies / name
        if not path.exists():
            self._bucket.call(lambda: self._bucket.store.download_object(self._prefix + name, path))
        return path

    def forget_copies(self) -> None:
        shutil.rmtree(self._copies, ignore_errors=True)

    def put(self, name: str, content: bytes) -> None:
        self.forget_copies()
        (self.draft() / name).write_bytes(content)
        self.send(name)

    def draft(self) -> Path:
        self._draft.mkdir(exist_ok=True)
        return self._draft

    def discard_draft(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)

    def send(self, name: str) -> None:
        self._bucket.call(lambda: self._bucket.store.upload_object(self._prefix + name, str(self._draft / name)))
        (self._draft / name).unlink()

    def commit(self, mark: str) -> None:
        names = [path.relative_to(self._draft).as_posix() for path in self._draft.rglob("*") if path.is_file()]
        for name in sorted(names, key=lambda name: name == mark):
            self.send(name)
        self.discard_draft()

    def remove(self, mark: str) -> None:
        for key in sorted(self._keys(), key=lambda key: key != self._prefix + mark):
            # Composer's store cannot delete.
            self._bucket.call(
                functools.partial(self._bucket.store.client.delete_object, Bucket=self._bucket.name, Key=key)
            )

    def _keys(self, start: str = "") -> list[str]:
        return self._bucket.call(lambda: self._bucket.store.list_objects(self._prefix + start))
