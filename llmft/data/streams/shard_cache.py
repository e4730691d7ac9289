"""Opens MDS shards through Streaming, in a way that neither a crash nor another job can disturb."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import streaming
from composer.utils import dist
from streaming.base.storage import CloudDownloader

from llmft.data.cache import cache_folder
from llmft.errors import ConfigError
from llmft.parallel import ranks
from llmft.scratch import scratch_folder

INDEX = "index.json"
_CLAIM = ".llmft-cache"
_DOWNLOAD_TRIES = 6
# Until the process ends.
_claims: list[IO[str]] = []


class ReportingStream(streaming.Stream):
    """If a download raised, Streaming would take it to be under way for ever, and every reader would wait for it."""

    failure: Exception | None = None

    def prepare_shard(self, shard: Any) -> int:
        try:
            return super().prepare_shard(shard)
        except Exception as error:
            self.failure = error
            return 0


def fetch_small_file(folder: str, name: str) -> bytes:
    if "://" not in folder:
        return Path(folder, name).read_bytes()
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as target:
        CloudDownloader.direct_download(f"{folder}/{name}", f"{target}/{name}")
        return Path(target, name).read_bytes()


def open_shards(
    key: str, index: bytes, source: str, cache: str | None, reads_in_place: bool, cache_limit: int | None
) -> streaming.StreamingDataset:
    """Every rank must call this. The ranks of a node share each download."""
    alias = None
    with ranks.together():
        if dist.get_local_rank() == 0:
            # Streaming refuses a path that it has seen before, even in a job that is long dead.
            alias = Path(tempfile.mkdtemp(dir=scratch_folder()), "shards")
            alias.symlink_to(Path(source).resolve() if reads_in_place else _claim(key, index, source, cache))
    local = ranks.gather(alias)[ranks.rank() - dist.get_local_rank()]
    stream = ReportingStream(
        remote=None if reads_in_place else source, local=str(local), download_retry=_DOWNLOAD_TRIES
    )
    logging.getLogger("streaming").setLevel(logging.ERROR)
    with _one_job_at_a_time():
        return streaming.StreamingDataset(streams=[stream], cache_limit=cache_limit, batch_size=1)


def _claim(key: str, index: bytes, source: str, cache: str | None) -> Path:
    """A folder that no other job is using, with this index. Two jobs would evict each other's shards."""
    first = Path(cache) if cache else cache_folder("shards") / hashlib.sha256(source.encode()).hexdigest()[:16]
    try:
        for folder in itertools.chain([first], (first / f".job-{number}" for number in itertools.count(2))):
            folder.mkdir(parents=True, exist_ok=True)
            known = (folder / INDEX).read_bytes() if (folder / INDEX).exists() else index
            if known != index and not (folder / _CLAIM).exists():
                raise ConfigError(f"{key}.local: {folder} holds other shards than remote; name another folder.")
            if _try_to_lock(folder / _CLAIM):
                break
        then, now = (folder / _CLAIM).read_text(), _time_of_index(source)
        _remove_leftovers(folder, json.loads(known), is_outdated=known != index or then not in ("", now))
        (folder / _CLAIM).write_text(now)
        (folder / f"{INDEX}.tmp").write_bytes(index)
        (folder / f"{INDEX}.tmp").replace(folder / INDEX)
    except OSError as error:
        raise ConfigError(f"{key}.local: cannot write to {first} ({error.strerror}); name another folder.") from None
    return folder.resolve()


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


def _try_to_lock(path: Path) -> bool:
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return False
    except OSError:
        # The file system has no locks.
        pass
    _claims.append(file)
    return True


def _remove_leftovers(folder: Path, index: dict[str, Any], is_outdated: bool) -> None:
    """Of a killed download, or of the dataset as it was before it was written anew."""
    files = {file["basename"]: file["bytes"] for shard in index["shards"] for file in shard_files(shard)}
    for parent in {(folder / name).parent for name in files}:
        for path in parent.iterdir() if parent.is_dir() else ():
            name = path.relative_to(folder).as_posix()
            is_partial = name not in files and name.rpartition(".")[0] in files
            if is_partial or (name in files and (is_outdated or path.stat().st_size != files[name])):
                path.unlink()


def shard_files(shard: dict[str, Any]) -> list[dict[str, Any]]:
    return [shard[part] for part in ("raw_data", "zip_data") if shard.get(part)]


@contextlib.contextmanager
def _one_job_at_a_time() -> Iterator[None]:
    """Two that start together would pick the same name for their shared memory."""
    with contextlib.ExitStack() as stack:
        if dist.get_local_rank() == 0:
            with contextlib.suppress(OSError):
                file = stack.enter_context(open(f"/dev/shm/llmft-streaming-{os.getuid()}.lock", "a"))
                fcntl.flock(file, fcntl.LOCK_EX)
        yield
