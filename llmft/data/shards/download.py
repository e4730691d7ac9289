"""Fetches MDS shards into a node's folder and reads their rows. Ranks share it by file locks alone."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

import tenacity
from streaming.base.compression import decompress
from streaming.base.format import reader_from_json
from streaming.base.hashing import get_hash
from streaming.base.storage import CloudDownloader

from llmft.data.shards.local_folder import UNCHECKED
from llmft.runtime.cache import locked
from llmft.runtime.scratch import scratch_folder

_DOWNLOAD_TRIES = 6


def fetch(folder: str, name: str) -> bytes:
    if "://" not in folder:
        return Path(folder, name).read_bytes()
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as target:
        CloudDownloader.direct_download(f"{folder}/{name}", f"{target}/file")
        return Path(target, "file").read_bytes()


class ShardFiles:
    """Without a `source` they are read in place, and never changed."""

    def __init__(self, shards: list[dict[str, Any]], folder: Path, source: str | None, limit: int | None):
        self._shards, self._folder, self._source, self._limit = shards, folder, source, limit
        self._readers = [reader_from_json(str(folder), None, shard) for shard in shards]
        self._paths = [folder / shard["raw_data"]["basename"] for shard in shards]
        self._checked: set[int] = set()

    def row(self, shard: int, row: int) -> dict[str, Any]:
        while True:
            self.prepare(shard)
            try:
                return self._readers[shard].get_item(row)
            except FileNotFoundError:
                # Another rank may have just made room.
                if self._source is None:
                    raise

    def prepare(self, shard: int) -> None:
        """A download has been checked, but perhaps long ago. One that has gone bad since is fetched again."""
        path, expected = self._paths[shard], self._shards[shard]["raw_data"]
        if self._source is None:
            if shard not in self._checked and expected["hashes"] and not _is_whole(path.read_bytes(), expected):
                raise ValueError("it has another checksum than the index says")
        else:
            with contextlib.suppress(FileNotFoundError):
                if shard in self._checked:
                    return os.utime(path)
            with locked(self._folder / f".lock-{shard % 64}"):
                if not (path.exists() and _is_whole(path.read_bytes(), expected)):
                    self._download(shard, self._source)
        self._checked.add(shard)

    def _download(self, shard: int, source: str) -> None:
        entry, path = self._shards[shard], self._paths[shard]
        stored = entry["zip_data"] or entry["raw_data"]
        tries = tenacity.stop_after_attempt(_DOWNLOAD_TRIES if "://" in source else 1)
        content = tenacity.Retrying(stop=tries, wait=tenacity.wait_exponential(), reraise=True)(
            fetch, source, stored["basename"]
        )
        if not _is_whole(content, stored):
            raise ValueError(f"{stored['basename']} has another size or checksum than the index says")
        self._make_room(entry["raw_data"]["bytes"])
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := self._folder / f"{shard}{UNCHECKED}{os.getpid()}").write_bytes(
            decompress(entry["compression"], content)
        )
        draft.replace(path)

    def _make_room(self, size: int) -> None:
        """Those that were used longest ago go."""
        if self._limit is None:
            return
        present = []
        for path in self._paths:
            with contextlib.suppress(FileNotFoundError):
                present.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        for _, own_size, path in sorted(present, reverse=True):
            if (size := size + own_size) > self._limit:
                path.unlink(missing_ok=True)


def _is_whole(content: bytes, expected: dict[str, Any]) -> bool:
    hashes = sorted(expected["hashes"].items())[-1:]
    return len(content) == expected["bytes"] and all(get_hash(kind, content) == value for kind, value in hashes)
