"""Opens MDS shards through Streaming, in a way that neither a crash nor another job can disturb.

This file has every private name of Streaming's, whose version is pinned for that reason.
"""

import atexit
import contextlib
import logging
import secrets
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import streaming
from composer.utils import dist
from streaming.base.hashing import get_hash
from streaming.base.storage import CloudDownloader

from llmft.data.shards.local_folder import UNCHECKED, claim_cache, files_by_name, try_to_lock
from llmft.parallel import ranks
from llmft.runtime.scratch import scratch_folder

_DOWNLOAD_TRIES = 6
_SHARED_MEMORY, _OWNER = Path("/dev/shm"), "_llmft_owner"


class CheckedStream(streaming.Stream):
    failure: Exception | None = None

    def __init__(self, index: bytes, **arguments: Any):
        super().__init__(**arguments)
        self._files = files_by_name(index)

    def prepare_shard(self, shard: Any) -> int:
        """If a download raised, Streaming would take it to be under way for ever, and every reader would wait."""
        try:
            return super().prepare_shard(shard)
        except Exception as error:
            self.failure = error
            return 0

    def _download_file(self, from_basename: str, to_basename: str | None = None) -> str:
        """Streaming would check a shard only when other ranks can read it already, and keep it if it is damaged."""
        path = Path(super()._download_file(from_basename, from_basename + UNCHECKED))
        expected = self._files[from_basename]
        if path.stat().st_size != expected["bytes"] or _fails(path, expected["hashes"]):
            path.unlink()
            raise ValueError(f"{from_basename} has another size or checksum than the index says")
        return str(path.replace(Path(self.local, from_basename)))


def is_damaged(dataset: streaming.StreamingDataset, shard: int) -> bool:
    """Whether its file on this host fails the index's checksum, if it has both."""
    reader: Any = dataset.shards[shard]
    with contextlib.suppress(FileNotFoundError):
        return _fails(Path(reader.dirname, reader.split, reader.raw_data.basename), reader.raw_data.hashes)
    return False


def _fails(path: Path, hashes: dict[str, str]) -> bool:
    return any(get_hash(kind, path.read_bytes()) != value for kind, value in sorted(hashes.items())[-1:])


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
    own = None
    with ranks.together():
        if dist.get_local_rank() == 0:
            own = Path(source).resolve() if reads_in_place else claim_cache(key, index, source, cache), _new_prefix()
    local, prefix = ranks.gather(own)[ranks.rank() - dist.get_local_rank()]  # type: ignore[misc]
    remote = None if reads_in_place else source
    stream = CheckedStream(index, remote=remote, local=str(local), download_retry=_DOWNLOAD_TRIES)
    logging.getLogger("streaming").setLevel(logging.ERROR)
    # Its own search gives jobs that start together one prefix, and refuses a folder that a dead job has used.
    with mock.patch("streaming.base.dataset.get_shm_prefix", return_value=(prefix, None)):
        return streaming.StreamingDataset(streams=[stream], cache_limit=cache_limit, batch_size=1)


def _new_prefix() -> int:
    """For the names of a dataset's shared memory and locks. Those of killed jobs are deleted."""
    for owner in _SHARED_MEMORY.glob(f"*{_OWNER}"):
        with contextlib.suppress(OSError):
            if try_to_lock(owner):
                _remove(int(owner.name.removesuffix(_OWNER)), "*")
    prefix = 10**9 + secrets.randbelow(9 * 10**9)
    # Named only once it is held.
    with contextlib.suppress(OSError):
        try_to_lock(draft := _SHARED_MEMORY / f"{prefix}_draft")
        draft.rename(_SHARED_MEMORY / f"{prefix}{_OWNER}")
    # Each rank deletes the shared memory that it has made.
    atexit.register(_remove, prefix, _OWNER)
    return prefix


def _remove(prefix: int, shared: str) -> None:
    for path in [*Path(tempfile.gettempdir()).glob(f"{prefix}_*"), *_SHARED_MEMORY.glob(f"{prefix}{shared}")]:
        path.unlink(missing_ok=True)
