"""A folder in S3, through Composer's object store, with retries. A commit uploads its mark last."""

import errno
import functools
import re
import shutil
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import botocore.exceptions
import tenacity
from composer.utils import S3ObjectStore

from llmft.runtime import first_line
from llmft.runtime.scratch import scratch_folder
from llmft.storage.folders import Storage, files_in

Result = TypeVar("Result")

# A store that has never answered is more likely misnamed than down.
PATIENCE_AT_FIRST, PATIENCE_LATER = 20, 900
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "Throttling", "NoSuchUpload")
_URL = re.compile(r"\w+://\S+")


class Bucket:
    def __init__(self, name: str):
        self.name = name
        self.has_answered = False
        self.before_writing: Callable[[], None] = lambda: None

    @functools.cached_property
    def store(self) -> S3ObjectStore:
        client = {"retries": {"mode": "standard", "max_attempts": 2}, "connect_timeout": 10, "max_pool_connections": 64}
        return S3ObjectStore(self.name, client_config=client)

    @property
    def client(self) -> Any:
        return self.store.client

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
            if isinstance(error, FileNotFoundError) and status_of(error.__cause__) == 403:
                raise PermissionError(errno.EACCES, "access is denied") from None
            if isinstance(error, OSError):
                raise
            # An endpoint's URL may hold a password.
            raise OSError(errno.ECONNABORTED, _URL.sub("", first_line(error)).rstrip(': "')) from None
        self.has_answered = True
        return result


def status_of(error: BaseException | None) -> int:
    return getattr(error, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _is_transient(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, botocore.exceptions.ClientError):
            status = status_of(error)
            return status >= 500 or status == 429 or error.response.get("Error", {}).get("Code") in _TRANSIENT_CODES
        if isinstance(error, botocore.exceptions.ConnectionError | botocore.exceptions.HTTPClientError):
            return True
        error = error.__context__ or getattr(error, "last_exception", None)
    return False


class S3Storage(Storage):
    def __init__(self, bucket: Bucket, prefix: str):
        self.bucket = bucket
        self.prefix = prefix
        self._copies, self._draft = scratch_folder() / uuid.uuid4().hex, scratch_folder() / uuid.uuid4().hex

    @classmethod
    def from_url(cls, url: str) -> "S3Storage":
        bucket, *parts = filter(None, url.removeprefix("s3://").split("/"))
        return cls(Bucket(bucket), "".join(f"{part}/" for part in parts))

    def __str__(self) -> str:
        return f"s3://{self.bucket.name}/{self.prefix}".rstrip("/")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, S3Storage) and str(self) == str(other)

    def __truediv__(self, name: str) -> "S3Storage":
        return S3Storage(self.bucket, f"{self.prefix}{name}/")

    def names(self) -> set[str]:
        return {name.partition("/")[0] for name in self._sizes()} - {""}

    def files(self) -> set[str]:
        # Some tools mark a folder with an empty object.
        return {name for name in self._sizes() if name and not name.endswith("/")}

    def size(self, name: str) -> int | None:
        return self._sizes().get(name)

    def is_committed(self, mark: str) -> bool:
        return mark in self._sizes()

    def fetch(self, name: str) -> Path:
        path = self._copies / name
        if not path.exists():
            self.bucket.call(lambda: self.bucket.store.download_object(self.prefix + name, path))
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
        self.bucket.before_writing()
        self.bucket.call(lambda: self.bucket.store.upload_object(self.prefix + name, str(self._draft / name)))
        (self._draft / name).unlink()

    def commit(self, mark: str) -> None:
        for name in sorted(files_in(self._draft), key=lambda name: name == mark):
            self.send(name)
        self.discard_draft()

    def remove(self, mark: str) -> None:
        for name in sorted(self._sizes(), key=lambda name: name != mark):
            self.delete(name)

    def delete(self, name: str) -> None:
        self.bucket.before_writing()
        self.bucket.call(lambda: self.bucket.client.delete_object(Bucket=self.bucket.name, Key=self.prefix + name))
        (self._copies / name).unlink(missing_ok=True)

    def _rename(self, name: str, new_name: str) -> None:
        for old in [file for file in self._sizes() if file == name or file.startswith(f"{name}/")]:
            source, key = {"Bucket": self.bucket.name, "Key": self.prefix + old}, new_name + old.removeprefix(name)
            self.bucket.call(functools.partial(self.bucket.client.copy, source, self.bucket.name, self.prefix + key))
            self.delete(old)

    def _sizes(self) -> dict[str, int]:
        """Not Composer's listing, which is empty if any page is. Directory buckets list only up to a slash."""

        def listing() -> dict[str, int]:
            paginator = self.bucket.client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self.bucket.name, Prefix=self.prefix)
            entries = (entry for page in pages for entry in page.get("Contents", ()))
            return {entry["Key"].removeprefix(self.prefix): entry["Size"] for entry in entries}

        return self.bucket.call(listing)
