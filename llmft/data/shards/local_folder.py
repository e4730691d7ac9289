"""The folder that a job downloads shards to: its own, and free of what a crash or older shards have left."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

from llmft.runtime import explained
from llmft.runtime.cache import cache_folder

INDEX = "index.json"
UNCHECKED = ".unchecked"
_CLAIM = ".llmft-cache"


def claim_cache(key: str, index: bytes, source: str, cache: str | None, claim: contextlib.ExitStack) -> Path:
    """A folder that no other job is using, with this index. Two jobs would evict each other's shards."""
    first = Path(cache) if cache else cache_folder("shards") / hashlib.sha256(source.encode()).hexdigest()[:16]
    with explained(f"{key}.local: cannot write to {first}", "name another folder", OSError):
        for folder in itertools.chain([first], (first / f".job-{number}" for number in itertools.count(2))):
            folder.mkdir(parents=True, exist_ok=True)
            # Shards that we did not fetch may be someone's only copy, and must not be evicted.
            is_foreign = any(folder.glob("[!.]*")) and not (folder / _CLAIM).exists()
            if not is_foreign and _try_to_lock(folder / _CLAIM, claim):
                break
        known = (folder / INDEX).read_bytes() if (folder / INDEX).exists() else index
        then, now = (folder / _CLAIM).read_text(), _time_of_index(source)
        # The dataset may have been written anew, or a download killed.
        outdated = json.loads(known)["shards"] if known != index or then != now else []
        names = [file["basename"] for shard in outdated for file in shard_files(shard)]
        for path in [*map(folder.joinpath, names), *folder.glob(f"[!.]*{UNCHECKED}*")]:
            path.unlink(missing_ok=True)
        (folder / _CLAIM).write_text(now)
        (folder / f"{INDEX}.tmp").write_bytes(index)
        (folder / f"{INDEX}.tmp").replace(folder / INDEX)
    return folder.resolve()


def _try_to_lock(path: Path, claim: contextlib.ExitStack) -> bool:
    """The lock lasts until `claim` is closed. Where the file system has none, every job gets it."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    claim.callback(os.close, descriptor)
    with contextlib.suppress(OSError):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def shard_files(shard: dict[str, Any]) -> list[dict[str, Any]]:
    return [shard[part] for part in ("raw_data", "zip_data") if shard.get(part)]


def _time_of_index(source: str) -> str:
    """Shards that were written anew may have the very same index: by default it holds no checksums."""
    if "://" not in source:
        return str(Path(source, INDEX).stat().st_mtime_ns)
    if source.startswith("s3://"):
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError

        bucket, _, name = f"{source}/{INDEX}".removeprefix("s3://").partition("/")
        with contextlib.suppress(BotoCoreError, ClientError):
            client = boto3.Session().client("s3", endpoint_url=os.environ.get("S3_ENDPOINT_URL"))
            return str(client.head_object(Bucket=bucket, Key=name)["LastModified"])
    return ""
