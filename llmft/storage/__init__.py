"""Folders on a disk or in S3, with atomic commits and a lock against a second job."""

from pathlib import Path

from llmft.storage.folders import LocalStorage, Storage


def open_storage(location: str) -> Storage:
    if not location.startswith("s3://"):
        return LocalStorage(Path(location))
    # boto3 takes a while to import.
    from llmft.storage.s3 import S3Storage

    return S3Storage.from_url(location)
