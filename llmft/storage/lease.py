"""Makes sure that a folder in S3 is this job's alone: it keeps rewriting one object, with conditional writes."""

import contextlib
import email.utils
import json
import os
import socket
import threading
import time
import uuid
import warnings
from typing import Any

from botocore.exceptions import ClientError

from llmft.runtime import ConfigError, RunError, say
from llmft.storage.lock import LOCK
from llmft.storage.s3 import S3Storage, status_of

# A lease that nobody has rewritten for this long is a dead job's.
SECONDS = 30
_RENEWALS = 10
_CONFLICTS, _NOT_MET, _NOT_IMPLEMENTED = (404, 409, 412), 412, 501


class Lease:
    """For rank 0. Until `close`, each write through `storage` first makes sure that no other job has taken over."""

    def __init__(self, storage: S3Storage):
        self._storage, self._bucket = storage, storage.bucket
        self._address = {"Bucket": storage.bucket.name, "Key": storage.prefix + LOCK}
        self._id, self._tag, self._renewed_at = uuid.uuid4().hex, None, 0.0
        self._is_conditional, self._is_lost = True, False
        self._turn, self._closed = threading.Lock(), threading.Event()
        self._take()
        self._bucket.before_writing = self.require
        threading.Thread(target=self._keep, name="lease", daemon=True).start()

    def require(self) -> None:
        if time.monotonic() - self._renewed_at > SECONDS / 3:
            self._bucket.call(self._renew)
        if self._is_lost:
            raise RunError(f"save_folder: another job has taken {self._storage} over; let that one go on.")

    def close(self) -> None:
        """One try: a lease that stays behind only makes the next job wait."""
        self._closed.set()
        with contextlib.suppress(Exception), self._turn:
            if (held := self._read()) and held["id"] == self._id:
                self._bucket.client.delete_object(**self._address)

    def _take(self) -> None:
        first = held = self._bucket.call(self._read)
        if first is not None:
            deadline = time.monotonic() + SECONDS - first["age"]
            if first["age"] < SECONDS:
                say(f"Waiting up to {SECONDS} s to see whether {first['holder']} still runs in {self._storage}")
            while held and held["tag"] == first["tag"] and time.monotonic() < deadline:
                time.sleep(SECONDS / _RENEWALS / 3)
                held = self._bucket.call(self._read)
        if held is None or held["tag"] == first["tag"]:
            self._tag = held and held["tag"]
            self._bucket.call(self._renew)
            if not self._is_lost:
                return
        holder = (self._bucket.call(self._read) or {}).get("holder", "just ending")
        raise ConfigError(
            f"save_folder: another job is running in {self._storage} ({holder}); stop it, or name another folder."
        )

    def _keep(self) -> None:
        while not self._closed.wait(SECONDS / _RENEWALS):
            # A store that is down is for the next write to report.
            with contextlib.suppress(Exception):
                self._renew()

    def _renew(self) -> None:
        with self._turn:
            while not (self._is_lost or self._closed.is_set() or self._write()):
                # It may be our own, from a write whose answer never came.
                held = self._read()
                if held is None or held["id"] == self._id:
                    self._is_lost, self._tag = held is None and self._tag is not None, held and held["tag"]
                else:
                    self._is_lost = True

    def _write(self) -> bool:
        """Whether the object was still the one that we know."""
        # A server may take no notice of a write's condition.
        if self._has_changed():
            return False
        started, holder = time.monotonic(), f"process {os.getpid()} on {socket.gethostname()}"
        content = json.dumps({"id": self._id, "holder": holder, "renewal": uuid.uuid4().hex}).encode()
        condition = {"IfNoneMatch": "*"} if self._tag is None else {"IfMatch": self._tag}
        try:
            answer = self._bucket.client.put_object(
                **self._address, Body=content, **condition if self._is_conditional else {}
            )
        except ClientError as error:
            # Some refuse a condition that holds.
            is_misjudged = status_of(error) == _NOT_MET and not self._has_changed()
            if self._is_conditional and (is_misjudged or status_of(error) == _NOT_IMPLEMENTED):
                self._is_conditional = False
                problem = "has no conditional writes, so two jobs that start at one moment would go unnoticed"
                warnings.warn(f"save_folder: the server of {self._storage} {problem}.", stacklevel=1)
                return self._write()
            if status_of(error) not in _CONFLICTS:
                raise
            return False
        self._tag, self._renewed_at = answer["ETag"], started
        return True

    def _has_changed(self) -> bool:
        return (self._read() or {}).get("tag") != self._tag

    def _read(self) -> Any:
        """None if there is no lease. Its age is by the server's clock alone."""
        try:
            answer = self._bucket.client.get_object(**self._address)
        except ClientError as error:
            if error.response.get("Error", {}).get("Code") == "NoSuchKey":
                return None
            raise
        now = email.utils.parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
        found = {"id": None, "holder": "an unknown job", "tag": answer["ETag"]}
        with contextlib.suppress(ValueError, TypeError):
            found = found | json.loads(answer["Body"].read())
        return found | {"age": (now - answer["LastModified"]).total_seconds()}
